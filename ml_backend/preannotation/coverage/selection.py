"""MaxHerding (arXiv 2407.12212) over the object regions of images, weighted by class rarity and by uncertainty."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ml_backend.preannotation.coverage.regions import REGION_COUNT, ImageRegions
from ml_backend.preannotation.few_shot.labels import LabeledObject
from ml_backend.structures.boxes import boxes_to_array

_OBJECT_REGION_COUNT = 12  # per image
_COLOR_GAIN = 3  # in the regression only
_RIDGE_PENALTY = 0.002
_BANDWIDTH_RATIO = 0.3  # relative to the mean squared distance between two object regions
_COST_EXPONENT = 0.25
_MIN_COST_RATIO = 0.25  # An image without objects costs this fraction of the mean object count.
_MAX_UNCERTAINTY_EXPONENT = 1
_HALF_UNCERTAINTY_IMAGE_COUNT = 20
_EPSILON = 1e-6


@dataclass(frozen=True)
class LabeledRegions:
    regions: ImageRegions
    objects: Sequence[LabeledObject]


@dataclass(frozen=True)
class _RegionEstimates:
    weights: np.ndarray
    """(N, REGION_COUNT) the value of covering each region."""
    foreground: np.ndarray
    """(N, REGION_COUNT) the fraction of each region that lies in objects."""
    object_counts: np.ndarray
    """(N,) for each image."""


def select_images(
    candidates: Sequence[ImageRegions], labeled: Sequence[LabeledRegions], pending: Sequence[ImageRegions], count: int
) -> list[int]:
    """Greedily select the images that add the most coverage of the candidates' objects, relative to their cost.

    Args:
        candidates: The unlabeled images to select from.
        labeled: They count as covered, and show which regions are objects. Without an object, every region is one.
        pending: Images that count as covered, but have no labels.
        count: The maximum number of images.

    Returns:
        Indices into `candidates`, in the order of selection.
    """
    if not candidates:
        return []
    images, candidate_count = [*candidates, *(item.regions for item in labeled), *pending], len(candidates)
    descriptors = np.array([regions.descriptors for regions in images], np.float32)
    estimates = _estimate_regions(descriptors, np.array([regions.areas for regions in images]), labeled)
    top_indices = np.argsort(-estimates.weights, 1)[:, :_OBJECT_REGION_COUNT]
    weights = np.take_along_axis(estimates.weights, top_indices, 1)[:candidate_count].ravel() + _EPSILON
    similarities = _compute_similarities(
        np.take_along_axis(descriptors, top_indices[..., None], 1),
        np.take_along_axis(2 * estimates.foreground, top_indices, 1).clip(0, 1),
        weights / weights.sum(),
    )
    object_counts = estimates.object_counts[:candidate_count]
    costs = (object_counts + _MIN_COST_RATIO * object_counts.mean() + _EPSILON) ** _COST_EXPONENT
    coverage = similarities[candidate_count:].max(0, initial=0)
    selected: list[int] = []
    for _ in range(min(count, candidate_count)):
        gains = (similarities[:candidate_count] - coverage).clip(0) @ weights / costs
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        coverage = np.maximum(coverage, similarities[selected[-1]])
    return selected


def _estimate_regions(
    descriptors: np.ndarray, areas: np.ndarray, labeled: Sequence[LabeledRegions]
) -> _RegionEstimates:
    """`descriptors` has shape (N, REGION_COUNT, D), and `areas` has shape (N, REGION_COUNT)."""
    class_sizes = Counter(item.label for image in labeled for item in image.objects)
    if not class_sizes:
        return _RegionEstimates(np.sqrt(areas), np.ones(areas.shape), np.ones(len(areas)))
    outputs = _regress_region_targets(descriptors, labeled, list(class_sizes))
    class_fractions, densities = outputs[..., :-1], outputs[..., -1]
    foreground = class_fractions.sum(-1).clip(0, 1)
    probabilities = class_fractions.clip(0) ** 2 + _EPSILON**2
    probabilities /= probabilities.sum(-1, keepdims=True)
    rarity = probabilities @ (class_sizes.total() / (np.array(list(class_sizes.values())) + 2))
    uncertainty = 1 - probabilities.max(-1) * np.maximum(foreground, 1 - foreground) + 0.1
    # Uncertainty is unreliable with few labels, so its exponent rises from 0.
    exponent = _MAX_UNCERTAINTY_EXPONENT * len(labeled) / (len(labeled) + _HALF_UNCERTAINTY_IMAGE_COUNT)
    weights = foreground**2 * np.sqrt(areas) * rarity * uncertainty**exponent
    return _RegionEstimates(weights, foreground, (densities * areas).sum(1).clip(0))


def _regress_region_targets(
    descriptors: np.ndarray, labeled: Sequence[LabeledRegions], classes: list[str]
) -> np.ndarray:
    """Fit a ridge regression to `_compute_region_targets`, and apply it to `descriptors` (N, REGION_COUNT, D)."""
    gains = np.ones(descriptors.shape[-1], np.float32)
    gains[-3:] = _COLOR_GAIN
    inputs = gains * np.concatenate([image.regions.descriptors for image in labeled])
    targets = np.concatenate([_compute_region_targets(image, classes) for image in labeled], dtype=np.float32)
    row_weights = np.sqrt(np.concatenate([image.regions.areas for image in labeled]), dtype=np.float32)
    row_weights /= row_weights.sum()
    input_mean, target_mean = row_weights @ inputs, row_weights @ targets
    inputs -= input_mean
    weighted_inputs = inputs.T * row_weights
    covariance = weighted_inputs @ inputs + _RIDGE_PENALTY * np.eye(len(gains), dtype=np.float32)
    coefficients = np.linalg.solve(covariance, weighted_inputs @ targets)
    return descriptors @ (gains[:, None] * coefficients) + (target_mean - input_mean @ coefficients)


def _compute_region_targets(image: LabeledRegions, classes: list[str]) -> np.ndarray:
    """Return (REGION_COUNT, len(classes) + 1): the fraction inside each class's boxes, then the objects per patch."""
    overlaps = image.regions.compute_box_overlaps(boxes_to_array([item.box for item in image.objects]))
    one_hot = np.eye(len(classes))[[classes.index(item.label) for item in image.objects]]
    object_counts = (overlaps / (overlaps.sum(0) + _EPSILON)).sum(1)
    areas = np.maximum(image.regions.areas, 1).reshape(REGION_COUNT, 1)
    return np.column_stack([(overlaps @ one_hot / areas).clip(0, 1), object_counts[:, None] / areas])


def _compute_similarities(descriptors: np.ndarray, relevance: np.ndarray, target_weights: np.ndarray) -> np.ndarray:
    """Return (N, T): how well each image covers each of the first T regions, by its most similar region.

    Args:
        descriptors: (N, K, D) the object regions of each image.
        relevance: (N, K) from 0 to 1. A region that is mostly background covers little.
        target_weights: (T,) with a sum of 1.
    """
    rows = descriptors.reshape(-1, descriptors.shape[-1])
    target_count = len(target_weights)
    rows = rows - (target_weights @ rows[:target_count]).astype(np.float32)
    squared_norms = (rows**2).sum(1)
    bandwidth = np.float32(_BANDWIDTH_RATIO * 2 * target_weights @ squared_norms[:target_count] + _EPSILON)
    squared_distances = squared_norms[:, None] + squared_norms[:target_count] - 2 * rows @ rows[:target_count].T
    kernel = np.exp(-squared_distances.clip(0) / bandwidth).reshape(*relevance.shape, target_count)
    return (kernel * relevance[..., None].astype(np.float32)).max(1)
