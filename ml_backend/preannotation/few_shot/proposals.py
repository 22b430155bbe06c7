"""Class-agnostic mask proposals in one tile, and their descriptors."""

from dataclasses import dataclass
from itertools import accumulate

import cv2
import numpy as np

from ml_backend.preannotation.few_shot.features import DINOV2_DIM, MASK_SIZE, TOKEN_GRID_SIZE, FeatureExtractor, Tile

_HUE_BIN_COUNT = 24
_BLOCK_DIMS = {
    "final_inside": DINOV2_DIM,  # the mean of DINOv2's layer 12 inside the mask
    "intermediate_inside": DINOV2_DIM,  # the mean of layer 9 inside the mask
    "sam_inside": 256,  # the mean of SAM's image embedding inside the mask
    "final_ring": DINOV2_DIM,  # the mean of layer 12 in a ring of one patch around the mask
    "mask_token": 256,
    "geometry": 8,  # see `_compute_geometry_features`
    "color": 9,  # see `_compute_color_features`
    "hue": _HUE_BIN_COUNT,  # see `_compute_hue_histograms`
}
DESCRIPTOR_DIM = sum(_BLOCK_DIMS.values())
DESCRIPTOR_BLOCKS = {
    name: slice(end - dim, end)
    for (name, dim), end in zip(_BLOCK_DIMS.items(), accumulate(_BLOCK_DIMS.values()), strict=True)
}
"""The columns of a descriptor by name."""
STANDARDIZED_BLOCKS = ("geometry", "color", "hue")
"""The blocks whose columns have a standard deviation of about 1 across objects."""

_GEOMETRY_SCALES = np.array([0.2, 0.15, 0.2, 1.2, 1.2, 0.5, 0.15, 0.5])
_COLOR_SCALES = np.array([32, 13, 13, 13, 6, 6, 32, 13, 13])
_HUE_SCALE = 0.25
_HUE_CONCENTRATION = 20  # of the von Mises kernel of each bin
_HALF_WEIGHT_CHROMA = 8  # The hue of a nearly gray pixel is noise.
_TILE_BOX = np.array([0, 0, MASK_SIZE, MASK_SIZE])
_MIN_MASK_AREA = 2  # in cells
_MIN_COMPONENT_AREA_RATIO = 0.25  # relative to the mask's largest component


@dataclass(frozen=True)
class Proposals:
    masks: np.ndarray
    """bool of shape (N, MASK_SIZE, MASK_SIZE), covering the tile."""
    boxes: np.ndarray
    """(N, 4) XYXY bounding boxes of the masks, in tile coordinates."""
    iou_predictions: np.ndarray
    """(N,) SAM's estimates of mask quality."""
    descriptors: np.ndarray
    """float32 of shape (N, DESCRIPTOR_DIM)."""
    prompt_indices: np.ndarray
    """(N,) the index of the prompt that produced each mask."""

    def __len__(self) -> int:
        return len(self.masks)


def generate_proposals(extractor: FeatureExtractor, tile: Tile, prompts: np.ndarray) -> Proposals:
    """Decode `prompts`, and describe each mask that is not empty or truncated by an interior edge of the tile.

    Args:
        prompts: (N, 4) XYXY boxes in tile coordinates, with N >= 1. A box of width 0 is a positive point.
    """
    return describe_masks(tile, *extractor.decode_prompts(tile, prompts))


def describe_masks(
    tile: Tile, logits: np.ndarray, iou_predictions: np.ndarray, mask_tokens: np.ndarray, prompt_indices: np.ndarray
) -> Proposals:
    """Like `generate_proposals`, for arrays in the format that `FeatureExtractor.decode_prompts` returns."""
    for mask_logits in logits:
        _remove_minor_components(mask_logits)
    masks = logits > 0
    boxes = _masks_to_boxes(masks)
    is_valid = (masks.sum((1, 2)) >= _MIN_MASK_AREA) & ~((boxes == _TILE_BOX) & tile.interior_edges).any(1)
    logits, masks, boxes, iou_predictions = (array[is_valid] for array in (logits, masks, boxes, iou_predictions))

    coverage = downsample_masks(masks, TOKEN_GRID_SIZE)
    # Squaring reduces the weight of boundary patches, whose tokens are partly background.
    inside_weights, ring_weights = _normalize_weights(coverage**2), _normalize_weights(compute_rings(coverage, 1))
    mask_weights = _normalize_weights(masks.astype(np.float32))
    pixels = cv2.resize(tile.pixels, (MASK_SIZE, MASK_SIZE), interpolation=cv2.INTER_AREA)
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB).astype(np.float32) - 128
    blocks = {
        "final_inside": _pool_features(inside_weights, tile.final_tokens),
        "intermediate_inside": _pool_features(inside_weights, tile.intermediate_tokens),
        "sam_inside": _pool_features(inside_weights, tile.sam_embedding),
        "final_ring": _pool_features(ring_weights, tile.final_tokens),
        "mask_token": mask_tokens[is_valid],
        "geometry": _compute_geometry_features(tile, logits, boxes, iou_predictions) / _GEOMETRY_SCALES,
        "color": _compute_color_features(lab, mask_weights, ring_weights) / _COLOR_SCALES,
        "hue": _compute_hue_histograms(lab, mask_weights) / _HUE_SCALE,
    }
    descriptors = np.hstack([blocks[name] for name in DESCRIPTOR_BLOCKS], dtype=np.float32)
    return Proposals(masks, boxes, iou_predictions, descriptors, prompt_indices[is_valid])


def downsample_masks(masks: np.ndarray, size: int) -> np.ndarray:
    """Average-pool masks (N, H, W) to float32 (N, size, size)."""
    resized = [cv2.resize(mask.astype(np.float32), (size, size), interpolation=cv2.INTER_AREA) for mask in masks]
    return np.array(resized, np.float32).reshape(-1, size, size)


def compute_rings(coverage: np.ndarray, ring_width: int) -> np.ndarray:
    """Return positive weights (N, S, S) that concentrate within `ring_width` cells around soft masks (N, S, S)."""
    kernel = np.ones((2 * ring_width + 1,) * 2, np.uint8)
    dilated = np.array([cv2.dilate(grid, kernel) for grid in coverage], np.float32).reshape(coverage.shape)
    return dilated - coverage + 1e-6


def _remove_minor_components(logits: np.ndarray) -> None:
    """Make the logits of small connected components negative, in place. They would enlarge the bounding box."""
    label_count, labels, statistics, _ = cv2.connectedComponentsWithStats((logits > 0).view(np.uint8))
    if label_count > 2:
        areas = statistics[:, cv2.CC_STAT_AREA]
        is_minor = areas < _MIN_COMPONENT_AREA_RATIO * areas[1:].max()
        logits[is_minor[np.asarray(labels, np.intp)] & (logits > 0)] = -2


def _masks_to_boxes(masks: np.ndarray) -> np.ndarray:
    columns, rows = masks.max(1), masks.max(2)
    ends = [MASK_SIZE - occupied[:, ::-1].argmax(1) for occupied in (columns, rows)]
    return np.stack([columns.argmax(1), rows.argmax(1), *ends], 1).astype(np.float32)


def _normalize_weights(weights: np.ndarray) -> np.ndarray:
    """Flatten (N, S, S) to (N, S * S) rows that sum to 1."""
    return (weights / weights.sum((1, 2), keepdims=True)).reshape(len(weights), weights.shape[1] ** 2)


def _pool_features(weights: np.ndarray, feature_map: np.ndarray) -> np.ndarray:
    return weights @ feature_map.reshape(-1, feature_map.shape[-1])


def _compute_geometry_features(
    tile: Tile, logits: np.ndarray, boxes: np.ndarray, iou_predictions: np.ndarray
) -> np.ndarray:
    """Return (N, 8): predicted IoU, 2 stability scores, log areas in cells and pixels, log aspect, fill, edge count."""
    areas, box_sizes = (logits > 0).sum((1, 2)), boxes[:, 2:] - boxes[:, :2]
    log_width, log_height = np.log(box_sizes * (tile.crop.width, tile.crop.height) / MASK_SIZE).T
    stability_scores = [(logits > offset).sum((1, 2)) / (logits > -offset).sum((1, 2)) for offset in (1, 2.5)]
    sizes = [np.log(areas), log_width + log_height, log_width - log_height, areas / box_sizes.prod(1)]
    return np.column_stack([iou_predictions, *stability_scores, *sizes, (boxes == _TILE_BOX).sum(1)])


def _compute_color_features(lab: np.ndarray, mask_weights: np.ndarray, ring_weights: np.ndarray) -> np.ndarray:
    """Return (N, 9): the mean and standard deviation of CIELAB inside each mask, and the contrast to its ring."""
    means, mean_squares = _pool_features(mask_weights, lab), _pool_features(mask_weights, lab**2)
    patch_colors = cv2.resize(lab, (TOKEN_GRID_SIZE, TOKEN_GRID_SIZE), interpolation=cv2.INTER_AREA)
    deviations = np.sqrt((mean_squares - means**2).clip(0))
    return np.hstack([means, deviations, means - _pool_features(ring_weights, patch_colors)])


def _compute_hue_histograms(lab: np.ndarray, mask_weights: np.ndarray) -> np.ndarray:
    """Return (N, _HUE_BIN_COUNT): the square root of a soft, chroma-weighted histogram of CIELAB hue in each mask."""
    angles = np.linspace(0, 2 * np.pi, _HUE_BIN_COUNT, endpoint=False, dtype=np.float32)
    chroma = np.linalg.norm(lab[..., 1:], axis=-1, keepdims=True)
    cosines = lab[..., 1:] / (chroma + 1e-6) @ np.stack([np.cos(angles), np.sin(angles)])
    memberships = np.exp(_HUE_CONCENTRATION * (cosines - 1)) * chroma / (chroma + _HALF_WEIGHT_CHROMA)
    return np.sqrt(_pool_features(mask_weights, memberships))
