"""Segmentation metrics. Masks are bool arrays of shape (H, W), all in the same coordinate frame."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

MAX_CLICKS = 20
_BOUNDARY_WIDTH_RATIO = 0.02


def compute_iou(pred_mask: np.ndarray, gt_mask: np.ndarray, valid_mask: np.ndarray | None = None) -> float:
    """Compute the IoU over the valid pixels, or over all pixels by default. Two empty masks have IoU 1."""
    if valid_mask is not None:
        pred_mask, gt_mask = pred_mask & valid_mask, gt_mask & valid_mask
    union = np.count_nonzero(pred_mask | gt_mask)
    return float(np.count_nonzero(pred_mask & gt_mask) / union) if union else 1.0


def iou_to_dice(iou: float) -> float:
    return 2 * iou / (1 + iou)


def compute_boundary_iou(pred_mask: np.ndarray, gt_mask: np.ndarray, valid_mask: np.ndarray | None = None) -> float:
    """Compute the IoU of the masks' inner boundary bands, whose width is 2% of the ground-truth box's diagonal."""
    _, _, box_width, box_height = cv2.boundingRect(gt_mask.view(np.uint8))
    band_width = max(1.0, _BOUNDARY_WIDTH_RATIO * math.hypot(box_width, box_height))
    pred_band, gt_band = (mask & (compute_distance_transform(mask) <= band_width) for mask in (pred_mask, gt_mask))
    return compute_iou(pred_band, gt_band, valid_mask)


def compute_distance_transform(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's distance to the nearest pixel outside the mask or the array, as float32 (H, W)."""
    distances = np.zeros(mask.shape, np.float32)
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    if width:
        box_slices = np.s_[y : y + height, x : x + width]
        padded = cv2.copyMakeBorder(mask[box_slices].view(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT)
        distances[box_slices] = cv2.distanceTransform(padded, cv2.DIST_L2, 5)[1:-1, 1:-1]
    return distances


def compute_noc(ious: Sequence[float], target_iou: float) -> int:
    """Return the number of clicks to reach `target_iou`, given the IoU after each click, or MAX_CLICKS on failure."""
    return next((click_count for click_count, iou in enumerate(ious, 1) if iou >= target_iou), MAX_CLICKS)


def count_manual_vertices(gt_mask: np.ndarray) -> int:
    """Estimate the clicks needed to draw `gt_mask` manually: the vertices of polygons within 1 px of its contours."""
    contours, _ = cv2.findContours(gt_mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    return sum(max(3, len(cv2.approxPolyDP(contour, 1, closed=True))) for contour in contours)


def compute_rank_correlation(values_a: np.ndarray, values_b: np.ndarray) -> float | None:
    """Return Spearman's correlation of two arrays of shape (N,), or None if either is constant."""
    from scipy.stats import spearmanr  # slow to import, and most users of this module do not need it

    if np.ptp(values_a) == 0 or np.ptp(values_b) == 0:
        return None
    return float(spearmanr(values_a, values_b).statistic)
