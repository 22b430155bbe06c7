"""Axis-aligned boxes. Box arrays have shape (N, 4), in XYXY format (left, top, right, bottom), in pixels."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import shapely
from shapely import Geometry

MAX_DETECTIONS = 2000
NMS_IOU_THRESHOLD = 0.5
VOTING_IOU_THRESHOLD = 0.7


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_points(cls, points: Iterable[tuple[float, float]], margin: float = 0) -> "Box":
        """Return the bounding box of (x, y) `points`, with `margin` pixels added on each side."""
        xs, ys = zip(*points, strict=True)
        return cls(min(xs) - margin, min(ys) - margin, max(xs) + margin, max(ys) + margin)

    @property
    def points(self) -> tuple[tuple[float, float], ...]:
        """The top-left and bottom-right corners."""
        return ((self.left, self.top), (self.right, self.bottom))

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def expand(self, margin_ratio: float) -> "Box":
        """Add `margin_ratio` times the longer side on each side."""
        margin = margin_ratio * max(self.width, self.height)
        return Box(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def to_polygon(self) -> Geometry:
        return shapely.box(self.left, self.top, self.right, self.bottom)


def boxes_to_array(boxes: list[Box]) -> np.ndarray:
    """Return a float32 XYXY array of shape (N, 4)."""
    return np.array([box.points for box in boxes], np.float32).reshape(-1, 4)


def compute_longer_sides(boxes: np.ndarray) -> np.ndarray:
    """Return max(width, height), of shape (N,), for (N, 4) XYXY boxes."""
    return (boxes[:, 2:] - boxes[:, :2]).max(1)


def pad_boxes(boxes: np.ndarray, margins: np.ndarray | float, image_size: tuple[int, int]) -> np.ndarray:
    """Move the edges of (N, 4) XYXY boxes outward by a scalar or (N,) `margins`, up to the image's border."""
    return (boxes + np.outer(margins, (-1, -1, 1, 1))).clip(0, image_size * 2)


def pairwise_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the (N, M) IoU matrix of (N, 4) and (M, 4) XYXY boxes."""
    overlap_sizes = np.minimum(boxes1[:, None, 2:], boxes2[:, 2:]) - np.maximum(boxes1[:, None, :2], boxes2[:, :2])
    intersections = overlap_sizes.clip(0).prod(-1)
    areas1, areas2 = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (boxes1, boxes2))
    return intersections / (areas1[:, None] + areas2 - intersections + 1e-6)


def box_non_max_merge(
    boxes: np.ndarray, scores: np.ndarray, iou_threshold: float = NMS_IOU_THRESHOLD
) -> tuple[np.ndarray, np.ndarray]:
    """Run class-agnostic non-maximum suppression with box voting.

    Args:
        boxes: (N, 4) boxes in XYXY format, in pixels.
        scores: (N,) confidence scores.
        iou_threshold: A box is suppressed if its IoU with a kept box exceeds this value.

    Returns:
        keep_indices: (K,) indices into `boxes`, by descending score. K <= MAX_DETECTIONS.
        merged_boxes: (K, 4) means of the boxes with IoU > VOTING_IOU_THRESHOLD, weighted by `scores ** 2`.
    """
    remaining_indices = np.argsort(-scores, kind="stable")
    keep_indices: list[int] = []
    merged_boxes = []
    while len(remaining_indices) and len(keep_indices) < MAX_DETECTIONS:
        ious = pairwise_iou(boxes[remaining_indices[:1]], boxes[remaining_indices])[0]
        ious[0] = 1  # a box without area has an IoU of 0 with itself
        voter_indices = remaining_indices[ious > VOTING_IOU_THRESHOLD]
        keep_indices.append(remaining_indices[0])
        merged_boxes.append(np.average(boxes[voter_indices], axis=0, weights=scores[voter_indices] ** 2))
        remaining_indices = remaining_indices[ious <= iou_threshold]
    return np.array(keep_indices, int), np.reshape(merged_boxes, (-1, 4))
