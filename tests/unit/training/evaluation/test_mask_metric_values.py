import numpy as np
import pytest

from training.evaluation.mask_metrics import compute_iou, compute_noc, compute_rank_correlation, iou_to_dice


def test_compute_iou_counts_only_valid_pixels():
    pred_mask, gt_mask, valid_mask = np.array([[[1, 1, 0, 0]], [[0, 1, 1, 0]], [[0, 1, 1, 1]]], bool)
    assert compute_iou(pred_mask, gt_mask) == 1 / 3
    assert compute_iou(pred_mask, gt_mask, valid_mask) == 1 / 2


def test_iou_to_dice_converts_one_third_to_one_half():
    assert iou_to_dice(1 / 3) == pytest.approx(1 / 2)


@pytest.mark.parametrize(("target_iou", "expected_clicks"), [(0.85, 2), (0.9, 20)])
def test_compute_noc_counts_clicks_to_target_iou(target_iou, expected_clicks):
    assert compute_noc([0.5, 0.86, 0.8], target_iou) == expected_clicks


def test_compute_rank_correlation_of_decreasing_values():
    assert compute_rank_correlation(np.array([1, 2, 3]), np.array([9, 4, 1])) == pytest.approx(-1)
