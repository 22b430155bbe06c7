import numpy as np

from ml_backend.preannotation.few_shot.probe import CELL_CENTERS, CELL_COUNT, ProbeOutput, select_prompts

ALL_CELLS = np.ones(CELL_COUNT, bool)


def create_probe_output(scores):
    """Each cell predicts the 4 x 4 square of a grid that contains it."""
    corners = CELL_CENTERS // 4 * 4
    return ProbeOutput(np.ones(CELL_COUNT), np.broadcast_to(scores, CELL_COUNT), np.hstack([corners, corners + 4]))


def test_select_prompts_returns_one_point_and_one_box_per_object():
    scores = np.zeros(CELL_COUNT)
    scores[[0, 1, 10]] = 0.9, 0.8, 0.7
    expected_prompts = [[1, 1, 1, 1], [21, 1, 21, 1], [0, 0, 4, 4], [20, 0, 24, 4]]
    assert np.allclose(select_prompts(create_probe_output(scores), ALL_CELLS), expected_prompts)


def test_select_prompts_limits_weak_seeds_more_than_confident_ones():
    prompt_counts = [len(select_prompts(create_probe_output(score), ALL_CELLS)) for score in (0.01, 0.1, 0.9)]
    assert prompt_counts == [0, 12, 320]
