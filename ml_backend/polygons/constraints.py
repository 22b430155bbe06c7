"""Geometric edits that make a shape satisfy the clicks and strokes that the predicted mask violates.

All coordinates and distances are in image pixels. An object's size is the square root of its area.
"""

import numpy as np
import shapely
from shapely import Geometry, Point, Polygon

from ml_backend.polygons.geometry import extract_polygons, to_multipolygon
from ml_backend.structures.prompts import Click, ClickType, PromptSequence, Stroke

_SCREEN_TOLERANCE_PIXELS = 2
_MAX_UNSCALED_IMAGE_SIZE = 1500  # the editor is assumed to downscale larger images
# An edit for one prompt can violate another, so the prompts are enforced in passes until nothing changes. Two wide
# edits can undo each other indefinitely, so the later passes narrow them.
_BASE_SCALE_BY_PASS = (1, 1, 1, 0.5, 0.25, 0.1)
_MAX_REMOVED_AREA_RATIO = 0.005  # of the shape, for one contour click
_MIN_VIOLATION_AREA = 1e-6
_SEAM_OVERLAP = 1e-4  # covers the sliver that rounding would leave between a patch and the shape


def compute_click_tolerance(width: int, height: int) -> float:
    """Return the maximum distance of an extreme or contour click from the boundary: 2 image or screen pixels."""
    return _SCREEN_TOLERANCE_PIXELS * max(1, max(width, height) / _MAX_UNSCALED_IMAGE_SIZE)


def enforce_prompt_constraints(
    shape: Geometry, prompts: PromptSequence, tolerance: float, edit_zone: Geometry | None = None
) -> Geometry:
    """Edit `shape` to contain positive prompts, exclude negative ones, and pass within `tolerance` of other clicks.

    If prompts conflict, the newest takes precedence. Boxes impose no constraint. If `edit_zone` is given, it must
    surround every prompt, and `shape` changes only inside it.
    """
    points = {prompt: shapely.points(prompt.x, prompt.y) for prompt in prompts if isinstance(prompt, Click)}
    for base_scale in _BASE_SCALE_BY_PASS:
        previous_shape = shape
        for prompt in prompts:
            if isinstance(prompt, Stroke):
                shape = _enforce_stroke(shape, prompt)
            elif isinstance(prompt, Click):
                shape = _enforce_click(shape, prompt.click_type, points[prompt], tolerance, base_scale, edit_zone)
        if shape is previous_shape:
            break
    return shape


def _enforce_stroke(shape: Geometry, stroke: Stroke) -> Geometry:
    core = stroke.to_core_polygon()
    is_positive = stroke.click_type == ClickType.POSITIVE
    violation = core.difference(shape) if is_positive else core.intersection(shape)
    return shape if violation.area < _MIN_VIOLATION_AREA else _apply_patch(shape, core, add=is_positive)


def _enforce_click(
    shape: Geometry,
    click_type: ClickType,
    point: Point,
    tolerance: float,
    base_scale: float,
    edit_zone: Geometry | None,
) -> Geometry:
    if shape.is_empty:
        return shape if click_type == ClickType.NEGATIVE else _build_diamond(point, 0.75 * tolerance)
    is_inside, distance = shape.contains(point), shape.boundary.distance(point)

    if click_type in (ClickType.EXTREME, ClickType.CONTOUR):
        # A click is no more precise than the model, so the boundary moves only until it is within `tolerance`.
        if distance <= 0.95 * tolerance:
            return shape
        deformed = _deform_boundary(shape, point, is_inside, -0.8 * tolerance, base_scale, edit_zone)
        max_removed_area = max(_MAX_REMOVED_AREA_RATIO * shape.area, (2 * tolerance) ** 2)
        if click_type == ClickType.CONTOUR and shape.area - deformed.area > max_removed_area:
            # A contour click deep inside the mask usually marks a hole or a gap, and rarely the nearest boundary.
            return _apply_patch(shape, _build_diamond(point, tolerance), add=False)
        return deformed

    is_positive = click_type == ClickType.POSITIVE
    margin = 0.2 * tolerance  # keeps the clicked pixel on the correct side after rasterization
    if is_inside == is_positive and distance > margin / 2:
        return shape
    object_size = shape.area**0.5
    if is_inside != is_positive and margin < distance < tolerance + 0.03 * object_size:
        return _deform_boundary(shape, point, is_inside, 2 * margin, base_scale, edit_zone)
    # The click is on the boundary or far from it: add a small part, or cut a small hole.
    radius = 2 * margin if distance <= margin else min(distance / 2, tolerance / 2 + 0.01 * object_size)
    return _apply_patch(shape, _build_diamond(point, radius), add=is_positive)


def _deform_boundary(
    shape: Geometry, point: Point, is_inside: bool, overshoot: float, base_scale: float, edit_zone: Geometry | None
) -> Geometry:
    """Move the nearest boundary section to `overshoot` pixels past `point`, with a base too wide to form a spike."""
    rings = shapely.get_rings(extract_polygons(shape))
    ring = rings[shapely.distance(rings, point).argmin()]
    nearest_position = ring.project(point)
    nearest_point, target_point = shapely.get_coordinates([ring.interpolate(nearest_position), point])
    distance = float(np.linalg.norm(target_point - nearest_point))
    height = distance + overshoot
    apex = nearest_point + (target_point - nearest_point) * height / distance
    half_base = base_scale * min(max(1.5 * height, min(6 * height, 0.03 * shape.area**0.5)), ring.length / 4)

    # Positions are arc lengths along the ring, and offsets are signed arc lengths from `nearest_position`.
    vertices = shapely.get_coordinates(ring)
    vertex_positions = np.concatenate([[0], np.cumsum(np.linalg.norm(np.diff(vertices, axis=0), axis=1))])
    offsets = (vertex_positions - nearest_position + ring.length / 2) % ring.length - ring.length / 2
    patch_points = [apex[None], nearest_point[None], vertices[np.abs(offsets) <= half_base]]
    for direction in (1, -1):
        # Anchor each end of the base at an existing vertex if one is near, to avoid adding a vertex.
        candidates = np.flatnonzero((direction * offsets > half_base) & (direction * offsets < 2 * half_base))
        if len(candidates):
            anchor_vertex = vertices[candidates[np.abs(offsets[candidates]).argmin()], None]
        else:
            anchor_position = (nearest_position + direction * half_base) % ring.length
            anchor_vertex = shapely.get_coordinates(ring.interpolate(anchor_position))
        patch_points.append(anchor_vertex)
    patch = shapely.multipoints(np.concatenate(patch_points)).convex_hull.buffer(_SEAM_OVERLAP, join_style="mitre")
    if edit_zone is not None:
        # Not simplified, because that would also remove nearly collinear vertices outside `edit_zone`.
        return _apply_patch(shape, patch.intersection(edit_zone), add=not is_inside)
    return _apply_patch(shape, patch, add=not is_inside).simplify(1e-2)


def _build_diamond(center: Point, radius: float) -> Polygon:
    return center.buffer(radius, quad_segs=1)


def _apply_patch(shape: Geometry, patch: Geometry, add: bool) -> Geometry:
    return to_multipolygon(extract_polygons(shape.union(patch) if add else shape.difference(patch)))
