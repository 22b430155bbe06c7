"""Predict the crop that the fourth extreme click will select, given the first three."""

from itertools import permutations

import numpy as np

from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import PromptSequence, compute_prompt_box

_SEARCH_EXPANSION = 0.8
# The maximum distance of an extreme click from its side of the box, as a fraction of the longer side.
_CLICK_TOLERANCE = 0.06
# Candidate scale factors of the box, toward the side that has no click yet.
_SCALE_FACTORS = np.geomspace(1, 6, 150)
_DEFAULT_SCALE_FACTOR = 1.5  # expected when the model finds no object
_LOG_SCALE_SPREAD = 0.06  # of the Cauchy kernel around the expected scale factor
_MIN_EXTENT_RATIO = 0.15


def select_search_crop(clicks: PromptSequence, image_size: tuple[int, int]) -> CropRegion:
    """Select a crop that is likely to contain the entire object."""
    return CropRegion.from_box(compute_prompt_box(clicks).expand(_SEARCH_EXPANSION), 0, *image_size)


def rank_candidate_crops(
    clicks: PromptSequence, predicted_box: Box | None, image_size: tuple[int, int]
) -> list[CropRegion]:
    """Return candidate crops by descending likelihood.

    Args:
        clicks: Three extreme clicks, in image coordinates.
        predicted_box: The bounding box of the mask predicted from those clicks, or None if the mask is empty.
        image_size: (width, height).
    """
    box = compute_prompt_box(clicks)
    longer_side = max(box.width, box.height)
    edges = np.ravel(box.points)  # left, top, right, bottom
    edge_distances = np.abs(np.tile([click.points[0] for click in clicks], 2) - edges) / longer_side  # (3, 4)
    likelihoods: dict[CropRegion, float] = {}
    for open_side in range(4):
        clicked_sides = [side for side in range(4) if side != open_side]
        assignment_error = min(edge_distances[range(3), sides].max() for sides in permutations(clicked_sides))
        relative_error = assignment_error / _CLICK_TOLERANCE
        if relative_error > 1:
            continue
        opposite_edge = edges[open_side - 2]
        direction = 1 if open_side > 1 else -1
        extent = max(abs(edges[open_side] - opposite_edge), _MIN_EXTENT_RATIO * longer_side)
        expected_scale = _DEFAULT_SCALE_FACTOR
        if predicted_box:
            expected_scale = max(1, direction * (np.ravel(predicted_box.points)[open_side] - opposite_edge) / extent)
        # A side beyond which the predicted mask extends is more likely to be the open one.
        side_weight = (1 - 0.8 * relative_error) * (0.1 + min(expected_scale - 1, 0.3))
        for scale in _SCALE_FACTORS:
            candidate_edges = edges.copy()
            open_edge = opposite_edge + direction * extent * scale
            candidate_edges[open_side] = np.clip(open_edge, -0.5, image_size[open_side % 2] + 0.5)
            crop = CropRegion.from_box_snapped(Box(*candidate_edges.tolist()), *image_size)
            likelihood = side_weight / (1 + (np.log(scale / expected_scale) / _LOG_SCALE_SPREAD) ** 2)
            likelihoods[crop] = likelihoods.get(crop, 0) + likelihood
    return sorted(likelihoods, key=lambda crop: -likelihoods[crop])
