"""Post-processing from a dense contour to an editable polygon. All coordinates are in image pixels."""

from dataclasses import dataclass

import numpy as np
import shapely
from shapely import Geometry, MultiPolygon, Polygon

from ml_backend.polygons.constraints import compute_click_tolerance, enforce_prompt_constraints
from ml_backend.polygons.contours import remove_small_regions
from ml_backend.polygons.geometry import extract_polygons, filter_holes, to_multipolygon
from ml_backend.polygons.local_update import compute_edit_zone, merge_correction
from ml_backend.polygons.simplify import compute_simplification_tolerance, simplify_shape
from ml_backend.polygons.single_ring import to_single_ring
from ml_backend.structures.boxes import Box
from ml_backend.structures.prompts import PromptSequence, is_negative

_MIN_RING_AREA = 0.05  # square pixels
_SNAP_TOLERANCE = 5e-3  # pixels


@dataclass(frozen=True)
class PolygonOptions:
    detail: float = 1.0
    """Higher values follow the mask more closely, with more vertices."""
    single_ring: bool = True
    """Join parts with bridges, and open holes with keyholes."""


MASK_OUTPUT_OPTIONS = PolygonOptions(detail=3, single_ring=False)
"""For a shape that will be rasterized, where the vertex count does not matter."""


def postprocess_polygon(
    contours: Geometry,
    image_size: tuple[int, int],
    prompts: PromptSequence,
    options: PolygonOptions,
    existing_shape: Geometry | None,
) -> Polygon | MultiPolygon:
    """Simplify a predicted shape, and make it satisfy the prompts.

    Args:
        contours: The dense shape from `extract_contours`.
        image_size: (width, height).
        prompts: The prompts that produced `contours`.
        options: Level of detail and output topology.
        existing_shape: A shape to correct. Its boundary changes only within `compute_edit_zone`.

    Returns:
        A valid shape within the image, which may be empty.
    """
    shape = remove_small_regions(
        contours, _collect_points(prompts, negative=False), _collect_points(prompts, negative=True)
    )
    tolerance = compute_simplification_tolerance(shape if existing_shape is None else existing_shape, options.detail)
    image_bounds = shapely.box(0, 0, *image_size)
    shape = _clip_to_image(simplify_shape(shape, tolerance), image_bounds)
    edit_zone = None
    if existing_shape is not None:
        edit_zone = compute_edit_zone(existing_shape, prompts)
        shape = merge_correction(existing_shape, shape, prompts, edit_zone, tolerance)
    shape = enforce_prompt_constraints(shape, prompts, compute_click_tolerance(*image_size), edit_zone)
    shape = _clip_to_image(shape, image_bounds)
    if existing_shape is not None:
        shape = _restore_vertices(shape, existing_shape)
    if options.single_ring:
        return to_single_ring(shape, image_bounds)
    return shape.geoms[0] if len(shape.geoms) == 1 else shape


def _collect_points(prompts: PromptSequence, negative: bool) -> np.ndarray:
    """Return the (N, 2) points of either the negative or the non-negative clicks and strokes."""
    selected_prompts = [prompt for prompt in prompts if not isinstance(prompt, Box) and is_negative(prompt) == negative]
    return np.array([point for prompt in selected_prompts for point in prompt.points]).reshape(-1, 2)


def _clip_to_image(shape: Geometry, image_bounds: Polygon) -> MultiPolygon:
    """Clip `shape`, and remove the degenerate parts and holes that set operations leave."""
    parts = extract_polygons(shape if image_bounds.covers(shape) else shape.intersection(image_bounds))
    return to_multipolygon(
        [filter_holes(part, lambda hole: hole.area > _MIN_RING_AREA) for part in parts if part.area > _MIN_RING_AREA]
    )


def _restore_vertices(shape: MultiPolygon, existing_shape: Geometry) -> MultiPolygon:
    """Remove near-duplicate vertices at seams, and restore those of `existing_shape` that lie on the boundary."""
    restored = shapely.snap(shape.simplify(_SNAP_TOLERANCE), existing_shape, _SNAP_TOLERANCE)
    return MultiPolygon(extract_polygons(restored)) if restored.is_valid else shape
