import cv2
import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from ml_backend.structures.prompts import ClickType, validate_prompts
from training.evaluation.mask_metrics import compute_distance_transform
from training.simulation.annotator import POLICIES, SimulatedAnnotator

MASK_SIZE = 96
SEEDS = st.integers(0, 10**6)


def generate_blob_mask(seed):
    noise = np.random.default_rng(seed).normal(size=(6, 6))
    return cv2.resize(noise, (MASK_SIZE, MASK_SIZE), interpolation=cv2.INTER_CUBIC) > 0.3


def create_annotator(gt_mask, seed=0):
    return SimulatedAnnotator(gt_mask, np.ones_like(gt_mask), np.random.default_rng(seed))


@given(SEEDS)
def test_sample_extreme_clicks_touches_bounding_box(seed):
    gt_mask = generate_blob_mask(seed)
    assume(gt_mask.any())
    left, right, top, bottom = create_annotator(gt_mask, seed).sample_extreme_clicks()
    rows, columns = np.nonzero(gt_mask)
    expected_bounds = [columns.min(), columns.max(), rows.min(), rows.max()]
    assert [int(left.x), int(right.x), int(top.y), int(bottom.y)] == expected_bounds


@given(SEEDS, st.sampled_from(sorted(POLICIES)))
def test_policy_returns_prompt_consistent_with_ground_truth(seed, policy_name):
    gt_mask, pred_mask = generate_blob_mask(seed), generate_blob_mask(seed + 1)
    assume(gt_mask.any())
    annotator = create_annotator(gt_mask, seed)
    extreme_clicks = annotator.sample_extreme_clicks()
    prompt = POLICIES[policy_name](annotator, pred_mask, extreme_clicks)
    assume(prompt)
    validate_prompts((*extreme_clicks, prompt), MASK_SIZE, MASK_SIZE)
    for x, y in np.array(prompt.points, int):
        assert gt_mask[y, x] == (prompt.click_type != ClickType.NEGATIVE)
        if prompt.click_type == ClickType.CONTOUR:
            assert compute_distance_transform(gt_mask)[y, x] == 1


def test_sample_deepest_click_selects_center_of_largest_error():
    gt_mask = np.zeros((9, 9), bool)
    gt_mask[0, 0] = gt_mask[3:8, 2:7] = True
    click = create_annotator(gt_mask).sample_deepest_click(np.zeros_like(gt_mask), ())
    assert (click.click_type, click.x, click.y) == (ClickType.POSITIVE, 4.5, 5.5)
