import numpy as np
import pytest

from training.evaluation.mask_metrics import compute_rank_correlation


@pytest.mark.parametrize(
    ("values", "expected_correlation"),
    [
        ([1, 10, 100, 1000], 1),
        ([4, 3, 2, 1], -1),
        ([1, 3, 2, 4], 0.8),
        ([1, 2, 2, 3], 0.9**0.5),  # Ties get their mean rank.
        ([5, 5, 5, 5], None),
    ],
)
def test_compute_rank_correlation_is_spearman(values, expected_correlation):
    assert compute_rank_correlation(np.arange(4), np.array(values)) == pytest.approx(expected_correlation)
