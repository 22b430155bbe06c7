import numpy as np
import pytest

from training.evaluation.box_metrics import compute_average_precision, match_greedily


def test_match_greedily_matches_each_ground_truth_box_once():
    assert match_greedily(np.array([[0.9, 0], [0.8, 0.1], [0, 0.6]])).tolist() == [0, -1, 1]


def test_compute_average_precision_matches_worked_example():
    average_precision = compute_average_precision(np.array([0.9, 0.8, 0.7]), np.array([True, False, True]), 4)
    assert average_precision == pytest.approx((1 + 2 / 3) / 4)
