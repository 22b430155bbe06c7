"""Inputs of the point head: the most uncertain points of a mask, and samples of their neighborhoods."""

from typing import NamedTuple

import numpy as np

MAX_REFINED_POINTS = 4096
_MAX_UNCERTAIN_LOGIT = 5.0
_DIRECTIONS = np.array([(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])
NEIGHBOR_OFFSETS = np.concatenate(
    [[(0, 0)], _DIRECTIONS, 2 * _DIRECTIONS[::2], 3 * _DIRECTIONS[1::2], 6 * _DIRECTIONS[::2]]
)
"""(K, 2) offsets (dx, dy) in pixels. The first is the point itself."""


class PointFeatures(NamedTuple):
    positions: np.ndarray
    """float32 (N, 2): (x, y) from -1 to 1 across the crop."""
    colors: np.ndarray
    """uint8 (N, K, 3): RGB at NEIGHBOR_OFFSETS."""
    logits: np.ndarray
    """float32 (N, K): logits at NEIGHBOR_OFFSETS."""


def select_uncertain_points(logits: np.ndarray, max_points: int = MAX_REFINED_POINTS) -> np.ndarray:
    """Return unordered flat indices of up to `max_points` (S, S) logits nearest 0, within ±_MAX_UNCERTAIN_LOGIT."""
    candidates = np.flatnonzero((logits < _MAX_UNCERTAIN_LOGIT) & (logits > -_MAX_UNCERTAIN_LOGIT))
    if len(candidates) <= max_points:
        return candidates
    return candidates[np.argpartition(np.abs(logits.ravel()[candidates]), max_points)[:max_points]]


def gather_point_features(point_indices: np.ndarray, pixels: np.ndarray, logits: np.ndarray) -> PointFeatures:
    """Sample each point's neighborhood, replicating the border.

    Args:
        point_indices: (N,) flat indices into `logits`.
        pixels: uint8 RGB crop of shape (S, S, 3).
        logits: float32 logits of shape (S, S), covering the same crop.
    """
    size = len(logits)
    ys, xs = np.divmod(point_indices.astype(np.int32), size)
    offsets = NEIGHBOR_OFFSETS.astype(np.int32)
    neighbor_xs = np.clip(xs[:, None] + offsets[:, 0], 0, size - 1)
    neighbor_ys = np.clip(ys[:, None] + offsets[:, 1], 0, size - 1)
    neighbor_indices = neighbor_ys * size + neighbor_xs
    positions = ((np.stack([xs, ys], 1) + 0.5) * (2 / size) - 1).astype(np.float32)
    return PointFeatures(positions, pixels.reshape(-1, 3).take(neighbor_indices, axis=0), logits.take(neighbor_indices))
