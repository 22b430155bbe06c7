"""Detection metrics: matching, average precision, and the estimated clicks that detections save."""

import numpy as np

from ml_backend.structures.boxes import pairwise_iou

MANUAL_CLICK_COUNT = 4
"""The clicks needed to segment an object without a prediction. Deleting a false positive takes one."""
_MATCH_IOU_THRESHOLD = 0.5
_FULL_SAVINGS_IOU = 0.9


def match_greedily(ious: np.ndarray) -> np.ndarray:
    """Match each prediction to the unmatched ground truth with the highest IoU, if that is at least 0.5.

    Args:
        ious: (N, M) IoUs of N predictions, by descending score, with M ground-truth instances.

    Returns:
        (N,) integer ground-truth indices, or -1 for an unmatched prediction.
    """
    matched_gt_indices = np.full(len(ious), -1)
    is_unmatched = np.ones(ious.shape[1], bool)
    for index, row in enumerate(ious if ious.size else []):
        candidate_ious = row * is_unmatched
        if candidate_ious.max() >= _MATCH_IOU_THRESHOLD:
            matched_gt_indices[index] = candidate_ious.argmax()
            is_unmatched[matched_gt_indices[index]] = False
    return matched_gt_indices


def estimate_clicks_saved(
    boxes: np.ndarray, classes: np.ndarray, gt_boxes: np.ndarray, gt_classes: np.ndarray
) -> np.ndarray:
    """Estimate the clicks that each detection saves.

    A match saves from 0 clicks at IoU 0.5 to MANUAL_CLICK_COUNT at IoU 0.9, less one if its class is wrong.
    A false positive costs one click.

    Args:
        boxes: (N, 4) boxes in XYXY format, by descending score.
        classes: (N,) class labels.
        gt_boxes: (M, 4) boxes in the same format and coordinate frame.
        gt_classes: (M,) class labels.

    Returns:
        (N,) float64 click counts.
    """
    ious = pairwise_iou(boxes, gt_boxes)
    clicks_saved = np.full(len(boxes), -1.0)
    for index, gt_index in enumerate(match_greedily(ious)):
        if gt_index >= 0:
            saving = np.interp(
                ious[index, gt_index], (_MATCH_IOU_THRESHOLD, _FULL_SAVINGS_IOU), (0, MANUAL_CLICK_COUNT)
            )
            clicks_saved[index] = saving - (classes[index] != gt_classes[gt_index])
    return clicks_saved


def compute_average_precision(scores: np.ndarray, is_true_positive: np.ndarray, gt_count: int) -> float:
    """Compute all-point interpolated AP from the scores (N,) and the bool match flags (N,) of the detections."""
    is_true_positive = is_true_positive[np.argsort(-scores, kind="stable")]
    precision = np.cumsum(is_true_positive) / np.arange(1, len(is_true_positive) + 1)
    interpolated_precision = np.maximum.accumulate(precision[::-1])[::-1]
    return float((interpolated_precision * is_true_positive).sum() / max(gt_count, 1))
