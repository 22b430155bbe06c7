"""The tiles that the few-shot detector encodes, for detection and for training."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ml_backend.preannotation.few_shot.labels import LabeledImage
from ml_backend.structures.boxes import boxes_to_array, compute_longer_sides, pad_boxes
from ml_backend.structures.crop import CropRegion
from ml_backend.transforms.tiling import TILE_OVERLAP, build_tile_pyramid

_TILE_SIZES = np.array([288, *(round(384 * 1.5**power) for power in range(10))])
"""Tile sizes are quantized, so that one more labeled image rarely invalidates cached features."""
_TILE_TO_OBJECT_RATIO = 18  # The object at the lower quartile is 25 px long in the encoder's input.
_MAX_TRAINING_TILES = 4
_SMALL_OBJECT_RATIO = 0.08  # of the finest tiles' longer side. Recall falls below this size, which is 36 input pixels.
_MIN_ZOOM_TILE_SIZE = 112
_ZOOM_GRID_DIVISIONS = 4  # per side of a zoom tile. Snapping to a grid lets later detectors reuse cached features.
_ZOOM_MARGIN_RATIO = 0.03
_MIN_ZOOM_WEIGHT = 0.5
_MAX_ZOOM_BOX_COUNT = 300


def select_tile_size(object_boxes: np.ndarray) -> int:
    """Return the side of the finest tiles for objects with these (N, 4) XYXY boxes, in image pixels. N >= 1."""
    ideal_size = _TILE_TO_OBJECT_RATIO * max(1, np.quantile(compute_longer_sides(object_boxes), 0.25))
    return int(_TILE_SIZES[np.abs(np.log(_TILE_SIZES / ideal_size)).argmin()])


def list_tiles(tile_size: int, image_size: tuple[int, int]) -> dict[CropRegion, float]:
    """Map each tile, finest first, to the longer side in pixels below which a finer tile covers an object."""
    min_sides: dict[CropRegion, float] = {}
    min_side = 0.0
    for level in build_tile_pyramid(tile_size, *image_size):
        min_sides |= dict.fromkeys(level, min_side)
        # An object smaller than the overlap lies entirely in some tile of this level, at a higher resolution.
        min_side = 0.6 * TILE_OVERLAP * min(level[0].width, level[0].height)
    return min_sides


def compute_containment(crops: Sequence[CropRegion], boxes: np.ndarray) -> np.ndarray:
    """Return (len(crops), N) bool: whether each crop contains each of the (N, 4) XYXY boxes in image pixels."""
    bounds = np.array([(crop.left, crop.top, crop.left + crop.width, crop.top + crop.height) for crop in crops])
    return ((boxes[:, :2] >= bounds[:, None, :2] - 0.5) & (boxes[:, 2:] <= bounds[:, None, 2:] + 0.5)).all(-1)


def select_zoom_tiles(
    boxes: np.ndarray, weights: np.ndarray, tile_size: int, image_size: tuple[int, int], max_count: int
) -> list[CropRegion]:
    """Greedily select crops of half the finest tiles' size that contain the highest total weight of small boxes.

    Args:
        boxes: (N, 4) XYXY in image pixels.
        weights: (N,) from 0 to 1. Each crop must add a weight of `_MIN_ZOOM_WEIGHT`.
    """
    finest_tile = next(iter(list_tiles(tile_size, image_size)))
    size = np.array([finest_tile.width + 1, finest_tile.height + 1]) // 2
    small_indices = np.flatnonzero(compute_longer_sides(boxes) < _SMALL_OBJECT_RATIO * 2 * size.max())
    small_indices = small_indices[np.argsort(-weights[small_indices], kind="stable")[:_MAX_ZOOM_BOX_COUNT]]
    if size.max() < _MIN_ZOOM_TILE_SIZE or not len(small_indices):
        return []
    boxes, weights = boxes[small_indices], weights[small_indices].astype(np.float32)
    step = np.maximum(size // _ZOOM_GRID_DIVISIONS, 1)
    grid_offsets = np.indices((_ZOOM_GRID_DIVISIONS,) * 2).reshape(2, -1).T
    origins = ((boxes[:, None, :2] // step - grid_offsets) * step).reshape(-1, 2).clip(0, image_size - size)
    candidates = [CropRegion(*origin, *size.tolist()) for origin in np.unique(origins.astype(int), axis=0).tolist()]
    return select_covering_crops(candidates, boxes, weights, image_size, max_count)


def select_covering_crops(
    crops: Sequence[CropRegion], boxes: np.ndarray, weights: np.ndarray, image_size: tuple[int, int], max_count: int
) -> list[CropRegion]:
    """Greedily select among equally sized `crops` those that contain the most weight of the (N, 4) XYXY `boxes`."""
    margin = _ZOOM_MARGIN_RATIO * max(crops[0].width, crops[0].height)
    is_contained = compute_containment(crops, pad_boxes(boxes, margin, image_size))
    gains, is_remaining = np.where(is_contained, weights.astype(np.float32), 0).sum(1), np.ones(len(boxes), bool)
    selected: list[CropRegion] = []
    while len(selected) < max_count and gains.max() >= _MIN_ZOOM_WEIGHT:
        selected.append(crops[index := gains.argmax()])
        is_new = is_contained[index] & is_remaining
        gains -= is_contained[:, is_new] @ weights[is_new]
        is_remaining &= ~is_new
    return selected


def select_training_tiles(labels: LabeledImage, tile_size: int, image_size: tuple[int, int]) -> list[CropRegion]:
    """Select the full image, the tiles that add the most labels, and a zoom tile if any label is small.

    Rare classes are weighted higher.
    """
    min_sides = list_tiles(tile_size, image_size)
    crops = list(min_sides)
    boxes = boxes_to_array([*(labeled.box for labeled in labels.objects), *labels.negatives])
    class_sizes = Counter(labeled.label for labeled in labels.objects)
    weights = np.array([class_sizes[labeled.label] ** -0.5 for labeled in labels.objects] + [1] * len(labels.negatives))
    is_large_enough = compute_longer_sides(boxes) >= np.array(list(min_sides.values()))[:, None]
    is_covered = compute_containment(crops, boxes) & is_large_enough
    tie_breakers = np.random.default_rng(0).uniform(0, 1e-3, len(crops))
    zoom_tiles = select_zoom_tiles(boxes, np.ones(len(boxes)), tile_size, image_size, 1)
    selected = [len(crops) - 1]
    while len(selected) < min(_MAX_TRAINING_TILES - len(zoom_tiles), len(crops)):
        # A label that is already covered still counts a little, because another tile shows it at another scale.
        gains = is_covered @ (weights * 0.2 ** is_covered[selected].sum(0)) + tie_breakers
        gains[selected] = -1
        selected.append(int(gains.argmax()))
    return [crops[index] for index in selected] + zoom_tiles


def sample_augmented_tile(
    labels: LabeledImage, tile_size: int, image_size: tuple[int, int], scale: float, rng: np.random.Generator
) -> CropRegion:
    """Return a crop of `scale` times the size of the finest tiles, centered on a random object of `labels`."""
    finest_tile = next(iter(list_tiles(tile_size, image_size)))
    box = labels.objects[int(rng.integers(len(labels.objects)))].box
    size = np.maximum(scale * np.array([finest_tile.width, finest_tile.height]), (1.2 * box.width, 1.2 * box.height))
    size = size.clip(1, image_size).astype(int)
    origin = np.clip(np.mean(box.points, 0) - size / 2, 0, image_size - size).astype(int)
    return CropRegion(*origin.tolist(), *size.tolist())
