"""Merging a correction into an existing polygon, leaving the rest of that polygon unchanged.

The existing boundary may change only inside the edit zone, which surrounds the prompts. Coordinates and distances are
in image pixels, and an object's size is the square root of its area.
"""

import shapely
from shapely import Geometry, MultiPolygon

from ml_backend.polygons.geometry import extract_polygons
from ml_backend.polygons.single_ring import BRIDGE_WIDTH, find_bridges
from ml_backend.structures.boxes import Box
from ml_backend.structures.prompts import (
    Click,
    ClickType,
    PromptSequence,
    Stroke,
    prompt_to_geometry,
    sample_stroke_points,
)

_MIN_BASE_RADIUS = 8
_BASE_RADIUS_SIZE_RATIO = 0.1
_EXTRA_RADIUS_ERROR_RATIO = 3
_MAX_EXTRA_RADIUS_SIZE_RATIO = 0.35
_MAX_NOTCH_OVERFLOW_RATIO = 1
_STROKE_SAMPLE_COUNT = 32
_ZONE_SIMPLIFICATION_RATIO = 0.02  # of the radius; buffering an unsimplified scribble takes seconds
_SEAM_OVERLAP = 1e-5  # covers the gap that rounding would leave between a patch and the shape


def compute_edit_radius(existing_shape: Geometry, prompt: Click | Stroke) -> float:
    """Return the distance from `prompt` within which it may change the boundary of `existing_shape`.

    The radius grows with the prompt's error, which is how far the boundary must move to satisfy the prompt. It is
    independent of the prediction, so a wrong prediction cannot enlarge it.
    """
    coordinates = sample_stroke_points(prompt, _STROKE_SAMPLE_COUNT) if isinstance(prompt, Stroke) else prompt.points
    points = shapely.points(coordinates)
    errors = shapely.distance(existing_shape.boundary, points)
    if prompt.click_type in (ClickType.POSITIVE, ClickType.NEGATIVE):
        is_satisfied = shapely.contains(existing_shape, points) == (prompt.click_type == ClickType.POSITIVE)
        errors[is_satisfied] = 0
    error, object_size = float(errors.max()), existing_shape.area**0.5
    base_radius = max(_BASE_RADIUS_SIZE_RATIO * object_size, _MIN_BASE_RADIUS)
    return error + base_radius + min(_EXTRA_RADIUS_ERROR_RATIO * error, _MAX_EXTRA_RADIUS_SIZE_RATIO * object_size)


def compute_edit_zone(existing_shape: Geometry, prompts: PromptSequence) -> Geometry:
    """Return the area within the edit radius of any click or stroke."""
    return shapely.union_all(
        [_compute_prompt_zone(existing_shape, prompt) for prompt in prompts if not isinstance(prompt, Box)]
    )


def merge_correction(
    existing_shape: Geometry, predicted_shape: Geometry, prompts: PromptSequence, edit_zone: Geometry, tolerance: float
) -> Geometry:
    """Apply to `existing_shape` those differences from `predicted_shape` that lie at a click or stroke.

    Args:
        existing_shape: The shape to correct.
        predicted_shape: The model's prediction of the whole object.
        prompts: The corrections, oldest first. Boxes are ignored.
        edit_zone: The result of `compute_edit_zone`. The existing boundary outside it is preserved.
        tolerance: The tolerance with which `predicted_shape` was simplified.
    """
    # Two contours of one edge never coincide exactly, and the slivers between them connect all real differences.
    sliver_radius = max(1.5 * tolerance, 0.008 * existing_shape.area**0.5)
    locked_boundary = existing_shape.boundary.difference(edit_zone)

    def select_patch(difference: Geometry, prompt: Click | Stroke) -> Geometry:
        location = prompt_to_geometry(prompt)
        patch = _select_components(_remove_slivers(difference, location, sliver_radius), location, sliver_radius)
        if not patch.intersects(locked_boundary):
            return patch  # it may extend beyond the edit zone, as a missing limb does
        # The prediction also disagrees with the polygon far from the prompt, so its extent is unreliable. Change only
        # the convex hull of the prompt and the nearby boundary, which fills a notch or cuts off a bump.
        prompt_zone = _compute_prompt_zone(existing_shape, prompt)
        hull_parts = [existing_shape.boundary.intersection(prompt_zone), location.buffer(sliver_radius, quad_segs=1)]
        local_hull = shapely.GeometryCollection(hull_parts).convex_hull.intersection(prompt_zone)
        return _select_components(patch.intersection(local_hull), location, sliver_radius)

    shape = existing_shape
    for prompt in prompts:
        if isinstance(prompt, Box):
            continue
        if prompt.click_type != ClickType.NEGATIVE:
            shape = shape.union(_clip_to_notch(select_patch(predicted_shape.difference(shape), prompt), shape, prompt))
        if prompt.click_type != ClickType.POSITIVE:
            shape = _subtract_patch(shape, select_patch(shape.difference(predicted_shape), prompt))
    return shape


def _compute_prompt_zone(existing_shape: Geometry, prompt: Click | Stroke) -> Geometry:
    radius = compute_edit_radius(existing_shape, prompt)
    tolerance = _ZONE_SIMPLIFICATION_RATIO * radius
    return prompt_to_geometry(prompt).simplify(tolerance).buffer(radius - tolerance, quad_segs=4)


def _clip_to_notch(patch: Geometry, shape: Geometry, prompt: Click | Stroke) -> Geometry:
    """Clip the added `patch` to the concavity of `shape` that contains `prompt`, if most of it lies outside."""
    location = prompt_to_geometry(prompt)
    for notch in extract_polygons(shape.convex_hull.difference(shape)):
        if notch.contains(location) and patch.difference(notch).area > _MAX_NOTCH_OVERFLOW_RATIO * notch.area:
            return patch.intersection(notch.buffer(_SEAM_OVERLAP, join_style="mitre"))
    return patch


def _remove_slivers(difference: Geometry, location: Geometry, sliver_radius: float) -> Geometry:
    """Clip `difference` to the surroundings of `location` and of the thick regions near it."""
    difference = MultiPolygon(extract_polygons(difference))
    eroded_regions = extract_polygons(difference.buffer(-sliver_radius))
    nearby_regions = [region for region in eroded_regions if region.dwithin(location, 3 * sliver_radius)]
    surroundings = shapely.union_all([location, *nearby_regions]).buffer(4 * sliver_radius, quad_segs=2)
    return difference.intersection(surroundings.simplify(sliver_radius))


def _select_components(shape: Geometry, location: Geometry, sliver_radius: float) -> Geometry:
    components = [component for component in extract_polygons(shape) if component.dwithin(location, 3 * sliver_radius)]
    return shapely.union_all(components).buffer(_SEAM_OVERLAP, join_style="mitre")


def _subtract_patch(shape: Geometry, patch: Geometry) -> MultiPolygon:
    """Subtract `patch` and the bridges that end at it, which would otherwise remain as spikes."""
    dangling_bridges = [
        bridge.buffer(BRIDGE_WIDTH, join_style="mitre") for bridge in find_bridges(shape) if bridge.dwithin(patch, 1)
    ]
    return MultiPolygon(extract_polygons(shape.difference(shapely.union_all([patch, *dangling_bridges]))))
