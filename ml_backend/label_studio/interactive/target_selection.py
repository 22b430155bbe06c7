"""Decide from geometry which finished polygon a prompt corrects.

`editor_script/targets.js` applies the same rules in the browser, where it highlights the target before the click.
"""

from dataclasses import replace

from shapely import Geometry

from ml_backend.label_studio.converters.regions import list_region_classes
from ml_backend.label_studio.interactive.objects import Target
from ml_backend.structures.prompts import Click, ClickType, Prompt, is_negative, prompt_to_geometry

# Distances from a polygon, as fractions of the longer side of its bounding box.
MAX_DISTANCE_RATIO = 0.25
_ADJACENT_DISTANCE_RATIO = 0.05


def compute_longer_side(geometry: Geometry) -> float:
    left, top, right, bottom = geometry.bounds
    return float(max(right - left, bottom - top))


def is_near_bounds(shape: Geometry, geometry: Geometry, ratio: float = MAX_DISTANCE_RATIO) -> bool:
    """Whether `geometry` is within `ratio` times the longer side of the bounding box of `shape`."""
    return bool(shape.envelope.dwithin(geometry, ratio * compute_longer_side(shape)))


def select_target(candidates: list[Target], prompt: Prompt, label: str | None) -> Target | None:
    """Return the only candidate that `prompt`, made with the class `label`, can refer to."""
    geometry = prompt_to_geometry(prompt)
    same_class = [target for target in candidates if label is None or label in list_region_classes(target.region)]
    if is_negative(prompt):
        matches = [target for target in candidates if target.shape.intersects(geometry)]
        if len(matches) > 1:
            matches = [target for target in same_class if target.shape.intersects(geometry)]
    elif isinstance(prompt, Click) and prompt.click_type == ClickType.CONTOUR:
        distances = [target.shape.boundary.distance(geometry) for target in candidates]
        matches = [
            target
            for target, distance in zip(candidates, distances, strict=True)
            if distance <= min(2 * min(distances), MAX_DISTANCE_RATIO * compute_longer_side(target.shape))
        ]
    elif any(target.shape.covers(geometry) for target in same_class):
        matches = []  # the prompt adds nothing to that polygon, so it starts an overlapping object
    else:
        matches = [target for target in same_class if target.shape.intersects(geometry)] or [
            replace(target, is_tentative=True)
            for target in same_class
            if target.shape.dwithin(geometry, MAX_DISTANCE_RATIO * compute_longer_side(target.shape))
        ]
    return matches[0] if len(matches) == 1 else None


def is_separate_object(shape: Geometry, prompt: Prompt, standalone_shape: Geometry) -> bool:
    """Whether a positive `prompt` beside the polygon `shape` is on another object.

    Args:
        shape: The finished polygon, in image pixels.
        prompt: A prompt outside `shape`.
        standalone_shape: The prediction for `prompt` alone.
    """
    geometry, margin = prompt_to_geometry(prompt), _ADJACENT_DISTANCE_RATIO * compute_longer_side(shape)
    if shape.dwithin(geometry, margin) and shape.envelope.covers(geometry):
        return False
    if standalone_shape.intersection(shape).area > 0.2 * min(standalone_shape.area, shape.area):
        return False
    # A first click on a new object is unlikely to lie on its boundary with a finished polygon.
    thickness = standalone_shape.area / standalone_shape.length if standalone_shape.area else 0
    if shape.dwithin(geometry, min(margin, 0.5 * thickness)):
        return False
    return bool(standalone_shape.area > 0.3 * shape.area or not standalone_shape.dwithin(shape, margin / 2))
