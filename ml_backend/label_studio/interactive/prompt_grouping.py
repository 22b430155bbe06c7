"""Split the clicks on the canvas into objects. The stock editor sends all of them, whichever object they are for."""

import shapely

from ml_backend.label_studio.converters.prompts import ImageSize, RegionPrompt, parse_click
from ml_backend.label_studio.interactive.target_selection import is_near_bounds
from ml_backend.label_studio.schemas import Region
from ml_backend.structures.prompts import ClickType, defines_bounding_box, prompt_to_geometry


def group_clicks(
    clicks: list[Region], extreme_control_name: str | None, contour_ids: list[str], size: ImageSize
) -> list[list[RegionPrompt]]:
    """Assign a type to each click and group the clicks by object, oldest first.

    The first four clicks of the control `extreme_control_name` are extreme clicks. A later one is a contour click if it
    is near their bounding box, and otherwise starts the next object.

    Args:
        clicks: Keypoint regions, oldest first.
        extreme_control_name: None if all controls make positive clicks.
        contour_ids: The ids of clicks that are contour clicks in any case.
        size: The image size.
    """
    groups: list[list[RegionPrompt]] = [[]]
    for click in clicks:
        if not click.is_positive:
            click_type = ClickType.NEGATIVE
        elif click.id in contour_ids:
            click_type = ClickType.CONTOUR
        elif click.from_name != extreme_control_name:
            click_type = ClickType.POSITIVE
        elif len(_get_extreme_clicks(groups[-1])) < 4:
            click_type = ClickType.EXTREME
        elif _is_near_extreme_clicks(groups[-1], parse_click(click, ClickType.CONTOUR, size)):
            click_type = ClickType.CONTOUR
        else:
            click_type = ClickType.EXTREME
            groups.append([])
        groups[-1].append(parse_click(click, click_type, size))
    return [*_split_leading_clicks(groups[0]), *groups[1:]]


def _split_leading_clicks(group: list[RegionPrompt]) -> list[list[RegionPrompt]]:
    """Separate distant clicks that precede the extreme clicks: they are rejected or pending corrections."""
    extreme_clicks = _get_extreme_clicks(group)
    if len(extreme_clicks) < 4:
        return [group]
    bounds = _to_multipoint(extreme_clicks).envelope
    leading_clicks = group[: group.index(extreme_clicks[0])]
    distant_clicks = [click for click in leading_clicks if not bounds.intersects(prompt_to_geometry(click.prompt))]
    own_clicks = [click for click in group if click not in distant_clicks]
    return [distant_clicks, own_clicks] if distant_clicks else [own_clicks]


def _get_extreme_clicks(group: list[RegionPrompt]) -> list[RegionPrompt]:
    return [click for click in group if defines_bounding_box(click.prompt)]


def _is_near_extreme_clicks(group: list[RegionPrompt], click: RegionPrompt) -> bool:
    return is_near_bounds(_to_multipoint(_get_extreme_clicks(group)), prompt_to_geometry(click.prompt))


def _to_multipoint(clicks: list[RegionPrompt]) -> shapely.MultiPoint:
    return shapely.multipoints([click.prompt.points[0] for click in clicks])
