"""The foreground probe: foreground probability, a rough box and its quality for each cell of a tile, as in FCOS."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from ml_backend.preannotation.few_shot.features import DINOV2_DIM, MASK_SIZE, TOKEN_GRID_SIZE, Tile
from ml_backend.preannotation.few_shot.mlp import Mlp, MlpConfig, compute_standardizing_gains, fit_mlp, sigmoid
from ml_backend.preannotation.few_shot.proposals import Proposals, compute_rings, downsample_masks
from ml_backend.structures.boxes import compute_longer_sides, pairwise_iou

CELL_GRID_SIZE = 2 * TOKEN_GRID_SIZE
CELL_COUNT = CELL_GRID_SIZE**2
CELL_CENTERS = (np.indices((CELL_GRID_SIZE,) * 2, np.float32)[::-1].reshape(2, -1).T + 0.5) * 2
"""(CELL_COUNT, 2) XY in tile coordinates, in row-major order."""
CELL_FEATURE_DIM = DINOV2_DIM + 256 + 64
CELL_TARGET_DIM = 6
"""Foreground, centerness, and the log distances to the left, top, right and bottom edges of the object's box."""

_FIT_CONFIG = MlpConfig(hidden_dim=128, step_count=400, batch_size=192, input_dropout=0.3)
_DINOV2_GAIN = 0.7  # relative to SAM's features, which depend less on appearance
_DISTANCE_UNIT = 6  # in tile coordinates
_LOG_DISTANCE_RANGE = (-4, 3)
_UPSAMPLING_MATRIX = cv2.resize(np.eye(TOKEN_GRID_SIZE, dtype=np.float32), (TOKEN_GRID_SIZE, CELL_GRID_SIZE))
_MIN_CONTRAST_RATIO = 0.05
_SEED_NMS_IOU = 0.45
_SEED_VOTING_IOU = 0.6
# A tile gets up to _MAX_SEED_COUNT seeds of at least _CONFIDENT_SEED_SCORE, and weaker ones up to _MAX_WEAK_SEED_RANK.
_MIN_SEED_SCORE, _MAX_WEAK_SEED_RANK = 0.05, 6
_CONFIDENT_SEED_SCORE, _MAX_SEED_COUNT = 0.2, 160


@dataclass(frozen=True)
class ProbeOutput:
    foreground: np.ndarray
    """(CELL_COUNT,) probabilities."""
    scores: np.ndarray
    """(CELL_COUNT,) foreground probability times box quality: the expected IoU times the root of centerness."""
    boxes: np.ndarray
    """(CELL_COUNT, 4) XYXY in tile coordinates."""


def compute_cell_features(tile: Tile) -> np.ndarray:
    """Return float32 (CELL_COUNT, CELL_FEATURE_DIM): DINOv2's layer 9, SAM's embedding and its stride-8 features."""
    features_stride8 = np.asarray(tile.sam_features[1])
    tokens = _UPSAMPLING_MATRIX @ np.concatenate([tile.intermediate_tokens, tile.sam_embedding], -1)
    upsampled = _UPSAMPLING_MATRIX @ tokens.reshape(TOKEN_GRID_SIZE, -1)
    return np.hstack([upsampled.reshape(CELL_COUNT, -1), features_stride8.reshape(CELL_COUNT, -1)])


def compute_cell_targets(object_indices: np.ndarray, object_boxes: np.ndarray) -> np.ndarray:
    """Return float32 (CELL_COUNT, CELL_TARGET_DIM), which is 0 in background cells.

    Args:
        object_indices: (CELL_COUNT,) each cell's index into `object_boxes`, or -1 for background.
        object_boxes: (N, 4) XYXY in tile coordinates.
    """
    targets, is_foreground = np.zeros((CELL_COUNT, CELL_TARGET_DIM), np.float32), object_indices >= 0
    centers, boxes = CELL_CENTERS[is_foreground], object_boxes[object_indices[is_foreground]]
    before, after = (centers - boxes[:, :2]).clip(0.3), (boxes[:, 2:] - centers).clip(0.3)
    centerness = np.sqrt((np.minimum(before, after) / np.maximum(before, after)).prod(1))
    log_distances = np.log(np.hstack([before, after]) / _DISTANCE_UNIT)
    targets[is_foreground] = np.column_stack([np.ones(len(centers)), centerness, log_distances])
    return targets


def fit_probe(features: np.ndarray, targets: np.ndarray, rng: np.random.Generator, schedule_factor: float = 1) -> Mlp:
    """Fit on rows of `compute_cell_features` and `compute_cell_targets`, of which at least one is foreground."""

    def compute_loss_gradient(outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        foreground, centerness, log_distances = np.split(targets[rows], [1, 2], 1)
        # The quality target includes the IoU of the predicted box, so that accurate boxes win the suppression.
        ious = _compute_distance_ious(np.exp(outputs[:, 2:].clip(*_LOG_DISTANCE_RANGE)), np.exp(log_distances))
        return np.hstack(
            [
                sigmoid(outputs[:, :1]) - foreground,
                2 * foreground * (sigmoid(outputs[:, 1:2]) - ious * np.sqrt(centerness)),
                0.7 * centerness * (3 * (outputs[:, 2:] - log_distances)).clip(-1, 1),  # Huber loss
            ]
        )

    blocks = np.split(features, [DINOV2_DIM, DINOV2_DIM + 256], 1)
    gains = np.concatenate([compute_standardizing_gains(block) for block in blocks])
    gains[:DINOV2_DIM] *= _DINOV2_GAIN
    initial_bias = np.r_[0, 0, targets[targets[:, 0] > 0, 2:].mean(0)]
    hidden_dim = round(_FIT_CONFIG.hidden_dim * schedule_factor**0.5)
    config = replace(_FIT_CONFIG.scale_schedule(schedule_factor), hidden_dim=hidden_dim)
    return fit_mlp(features, gains, initial_bias, compute_loss_gradient, config, rng)


def _compute_distance_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, 1) IoUs of pairs of boxes, each given as (N, 4) distances from a common point to its edges."""
    first_area, second_area, intersection = (
        (distances[:, :2] + distances[:, 2:]).prod(1, keepdims=True)
        for distances in (first, second, np.minimum(first, second))
    )
    return intersection / (first_area + second_area - intersection)


def run_probe(probe: Mlp, tile: Tile) -> ProbeOutput:
    outputs = probe(compute_cell_features(tile))
    foreground, quality = sigmoid(outputs[:, :2]).T
    distances = _DISTANCE_UNIT * np.exp(outputs[:, 2:].clip(*_LOG_DISTANCE_RANGE))
    boxes = np.hstack([CELL_CENTERS - distances[:, :2], CELL_CENTERS + distances[:, 2:]]).clip(0, MASK_SIZE)
    return ProbeOutput(foreground, foreground * quality, boxes)


def select_prompts(output: ProbeOutput, is_candidate: np.ndarray) -> np.ndarray:
    """Select seed cells by non-maximum suppression of their boxes, and return a point and a box prompt for each.

    Args:
        is_candidate: (CELL_COUNT,) bool, the cells that may become seeds.

    Returns:
        (2 K, 4) XYXY in tile coordinates: K points as boxes of width 0, then their K boxes.
    """
    cells = np.flatnonzero(is_candidate & (output.scores > _MIN_SEED_SCORE) & (compute_longer_sides(output.boxes) > 1))
    cells = cells[np.argsort(-output.scores[cells], kind="stable")]
    points: list[np.ndarray] = []
    boxes = []
    while len(cells):
        is_confident = output.scores[cells[0]] >= _CONFIDENT_SEED_SCORE
        if len(points) >= (_MAX_SEED_COUNT if is_confident else _MAX_WEAK_SEED_RANK):
            break
        ious = pairwise_iou(output.boxes[cells[:1]], output.boxes[cells])[0]
        ious[0] = 1
        voters = cells[ious > _SEED_VOTING_IOU]
        points.append(np.tile(CELL_CENTERS[cells[0]], 2))
        boxes.append(np.average(output.boxes[voters], 0, output.scores[voters] ** 2))
        cells = cells[ious < _SEED_NMS_IOU]
    return np.array(points + boxes, np.float32).reshape(-1, 4)


def compute_probe_agreement(output: ProbeOutput, proposals: Proposals) -> np.ndarray:
    """Return (N,) from 0 to 1: high if a mask is more foreground than its ring, and its cells predict its own box."""
    coverage = downsample_masks(proposals.masks, CELL_GRID_SIZE)
    rings = compute_rings(coverage, 2).reshape(-1, CELL_COUNT)
    coverage = coverage.reshape(-1, CELL_COUNT)
    inside_foreground, ring_foreground = (weights @ output.foreground / weights.sum(1) for weights in (coverage, rings))
    contrast = np.maximum(inside_foreground - ring_foreground, _MIN_CONTRAST_RATIO * inside_foreground)
    mean_ious = np.zeros(len(proposals))
    for index, cell_weights in enumerate(coverage * output.scores):
        cells = np.flatnonzero(cell_weights)
        ious = pairwise_iou(proposals.boxes[index, None], output.boxes[cells])[0]
        mean_ious[index] = ious @ cell_weights[cells] / (cell_weights.sum() + 1e-6)
    return np.sqrt(contrast * mean_ious)
