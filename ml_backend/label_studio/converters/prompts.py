"""Convert keypoint, rectangle and brush regions, in percent of the image, to prompts in pixels."""

import cmath
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from ml_backend.errors import InputError, TooLargeError
from ml_backend.label_studio.converters.brush_rle import decode_brush_rle
from ml_backend.label_studio.labeling_config import STROKE_CLICK_TYPES, ImageTag
from ml_backend.label_studio.schemas import BrushTouch, Region
from ml_backend.structures.boxes import Box
from ml_backend.structures.prompts import MAX_PROMPTS, MAX_STROKE_POINTS, Click, ClickType, Prompt, Stroke

ImageSize = tuple[int, int]
"""(width, height) in pixels."""
_MAX_OVERSHOOT_PERCENT = 1.0  # the editor can place a click slightly outside the image
_STROKE_LIMIT_MESSAGE = f"A brush prompt may have at most {MAX_PROMPTS} strokes and {MAX_STROKE_POINTS:,} points."


@dataclass(frozen=True)
class RegionPrompt:
    """A prompt and its source region. One brush region can yield several prompts."""

    prompt: Prompt
    region: Region
    key: str
    """Identifies the gesture across requests."""


def parse_click(region: Region, click_type: ClickType, size: ImageSize) -> RegionPrompt:
    x, y = region.value.x, region.value.y
    if x is None or y is None:
        raise InputError("A keypoint needs x and y.")
    if min(x, y) < -_MAX_OVERSHOOT_PERCENT or max(x, y) > 100 + _MAX_OVERSHOOT_PERCENT:
        raise InputError(f"The click at ({x:g}%, {y:g}%) is outside the image.")
    position = _to_pixels([x, y], size).clip(0, size)[0].tolist()
    return RegionPrompt(Click(click_type, *position), region, region.id or f"{x},{y}")


def parse_box(region: Region, size: ImageSize) -> RegionPrompt:
    """Return the axis-aligned bounding box of a possibly rotated rectangle, clipped to the image."""
    value = region.value
    if value.x is None or value.y is None or not value.width or not value.height:
        raise InputError("A rectangle needs x, y, and a width and a height above 0.")
    origin, sides = (complex(*point) for point in _to_pixels([value.x, value.y, value.width, value.height], size))
    rotation = cmath.rect(1, math.radians(value.rotation or 0))
    corners = np.array([origin + rotation * offset for offset in (0, sides.real, 1j * sides.imag, sides)])
    box = Box.from_points(np.column_stack([corners.real, corners.imag]).clip(0, size).tolist())
    return RegionPrompt(box, region, region.id or repr(box))


def get_stroke_type(region: Region, image_tag: ImageTag | None = None) -> ClickType | None:
    """Return POSITIVE or NEGATIVE if `region` is a prompt stroke, and None if it is an annotation.

    Without `image_tag`, as in an export, the region's label alone decides.
    """
    label = region.value.label
    if region.tool != "brush" or label is None:
        return None
    if image_tag is not None:
        control = image_tag.get_control(region.from_name)
        if control is None or not control.is_prompt_brush:
            return None
        label = control.get_display_value(label)
    return STROKE_CLICK_TYPES.get(label.casefold())


def validate_stroke_count(regions: Collection[Region]) -> None:
    """Enforce the stroke limits before any decoding. An RLE mask counts as one stroke."""
    touches = [touch for region in regions for touch in region.value.touches]
    stroke_count = len(touches) + sum(bool(region.value.rle) for region in regions)
    if stroke_count > MAX_PROMPTS or sum(len(touch.points) for touch in touches) > 2 * MAX_STROKE_POINTS:
        raise TooLargeError(_STROKE_LIMIT_MESSAGE)


def parse_strokes(region: Region, click_type: ClickType, size: ImageSize) -> list[RegionPrompt]:
    """Return the strokes of a brush region, without erased parts, clipped to the image."""
    validate_stroke_count([region])
    lines = []
    if region.value.rle:
        mask = decode_brush_rle(region.value.rle, *size)
        lines += [(f"rle {len(region.value.rle)}", line, width) for line, width in _trace_center_lines(mask)]
    for index, touch in enumerate(region.value.touches):
        if len(touch.points) < 2:
            continue
        touch_line, touch_width = _touch_to_line(touch, size), touch.width * size[0] / 100
        if touch.type == "eraser":
            erased = touch_line.buffer(touch_width / 2)
            lines = [(name, part, width) for name, line, width in lines for part in _subtract_area(line, erased)]
        else:
            lines.append((str(index), touch_line, touch_width))
    return [
        RegionPrompt(
            Stroke(click_type, tuple(map(tuple, shapely.get_coordinates(part).tolist())), width),
            region,
            f"{region.id}/{name}",
        )
        for name, line, width in lines
        for part in shapely.get_parts(shapely.clip_by_rect(line, 0, 0, *size))
        if not part.is_empty
    ]


def _subtract_area(line: shapely.Geometry, area: shapely.Geometry) -> list[shapely.Geometry]:
    """Subtract per segment, because `shapely.difference` splits a whole line at each self-intersection."""
    if not line.intersects(area):
        return [line]
    points = shapely.get_coordinates(line)
    segments = shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1))
    polylines: list[list[tuple[float, ...]]] = []
    for part in shapely.get_parts(shapely.difference(segments, area)):
        if coordinates := list(part.coords):
            if polylines and polylines[-1][-1] == coordinates[0]:
                polylines[-1] += coordinates[1:]
            else:
                polylines.append(coordinates)
    return [shapely.LineString(polyline) for polyline in polylines]


def _to_pixels(percentages: Sequence[float], size: ImageSize) -> np.ndarray:
    """Convert a flat list x0, y0, x1, y1, ... in percent to float64 pixel coordinates of shape (N, 2)."""
    return np.reshape(percentages[: len(percentages) // 2 * 2], (-1, 2)) * size / 100


def _touch_to_line(touch: BrushTouch, size: ImageSize) -> shapely.Geometry:
    points = _to_pixels(touch.points, size)
    return shapely.LineString(points) if np.ptp(points, axis=0).any() else shapely.Point(points[0])


def _trace_center_lines(mask: np.ndarray) -> list[tuple[shapely.Geometry, float]]:
    """Approximate a painted mask by the contours of its distance transform at the 60th percentile.

    Args:
        mask: bool array of shape (H, W).

    Returns:
        Closed lines in pixels, each with the largest stroke width that stays inside `mask`.
    """
    if not mask.any():
        return []
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    distances = cv2.distanceTransform(np.pad(mask[y : y + height, x : x + width], 1).view(np.uint8), cv2.DIST_L2, 5)
    threshold = float(np.percentile(distances[distances > 0], 60))
    contours, _ = cv2.findContours((distances >= threshold).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    if len(contours) > MAX_PROMPTS:
        raise TooLargeError(_STROKE_LIMIT_MESSAGE)
    rings = (np.concatenate([contour[:, 0], contour[0]]) + np.array([x, y]) - 0.5 for contour in contours)
    return [(shapely.LineString(ring), 2 * threshold) for ring in rings]
