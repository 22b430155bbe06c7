import pytest

from ml_backend.label_studio.task_queue import MAX_QUEUE_LENGTH, compute_queue_scores


@pytest.mark.parametrize(
    ("confidences", "expected_scores"),
    [([0.6, 0.8], [0.6, 0.8]), ([0.8, 0.6, None], [0.8, 0.80001, 0.80002]), ([None, None], [0.5, 0.50001])],
)
def test_compute_queue_scores_raises_only_scores_that_are_out_of_order(confidences, expected_scores):
    assert compute_queue_scores(confidences) == expected_scores


def test_compute_queue_scores_stays_below_1():
    assert max(compute_queue_scores([1.0] * MAX_QUEUE_LENGTH)) < 1
