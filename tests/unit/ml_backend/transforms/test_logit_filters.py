import numpy as np
import pytest

from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import Click, ClickType, Stroke
from ml_backend.transforms.logit_filters import is_deep_negative_prompt, localize_correction, remove_distant_components

CROP = CropRegion(100, 100, 40, 40)
LEFT_CLICK, RIGHT_CLICK = Click(ClickType.POSITIVE, 105, 120), Click(ClickType.POSITIVE, 135, 120)


def build_logits(*column_ranges):
    logits = np.full((40, 40), -5, np.float32)
    for start, stop in column_ranges:
        logits[10:30, start:stop] = 5
    return logits


def test_remove_distant_components_removes_only_distant_component():
    filtered_logits = remove_distant_components(build_logits((0, 10), (12, 18), (30, 40)), CROP, (LEFT_CLICK,))
    assert np.array_equal(filtered_logits > 0, build_logits((0, 10), (12, 18)) > 0)


def test_remove_distant_components_keeps_clicked_component():
    logits = build_logits((0, 10), (12, 18), (30, 40))
    assert np.array_equal(remove_distant_components(logits, CROP, (LEFT_CLICK, RIGHT_CLICK)), logits)


@pytest.mark.parametrize(
    ("click", "expected_result"),
    [
        (Click(ClickType.NEGATIVE, 120, 120), True),
        (Click(ClickType.NEGATIVE, 111, 120), False),
        (Click(ClickType.POSITIVE, 120, 120), False),
    ],
)
def test_is_deep_negative_prompt_requires_negative_click_far_from_boundary(click, expected_result):
    assert is_deep_negative_prompt(click, build_logits((10, 30)), CROP) == expected_result


BODY, LIMB, DISTANT_PART = np.s_[60:180, 20:100], np.s_[60:72, 100:210], np.s_[180:205, 20:50]
NOTCH, BOUNDARY_STRIP = np.s_[72:85, 85:100], np.s_[72:180, 100:102]


@pytest.mark.parametrize(
    ("prompt", "region", "expected_foreground"),
    [
        pytest.param(Click(ClickType.POSITIVE, 110, 66), LIMB, True, id="whole clicked part is added"),
        pytest.param(Click(ClickType.CONTOUR, 110, 59), LIMB, True, id="part at a contour click is added"),
        pytest.param(
            Stroke(ClickType.POSITIVE, ((110, 40), (110, 90)), 4), LIMB, True, id="part that a stroke crosses"
        ),
        pytest.param(Click(ClickType.POSITIVE, 110, 66), DISTANT_PART, False, id="distant part is not added"),
        pytest.param(Click(ClickType.POSITIVE, 110, 66), np.s_[130:180, 100:102], False, id="distant boundary stays"),
        pytest.param(Click(ClickType.POSITIVE, 110, 66), NOTCH, True, id="positive click removes nothing"),
        pytest.param(Click(ClickType.NEGATIVE, 92, 78), NOTCH, False, id="clicked notch is removed"),
        pytest.param(Click(ClickType.NEGATIVE, 92, 78), LIMB, False, id="negative click adds nothing"),
    ],
)
def test_localize_correction_changes_only_prompted_region(prompt, region, expected_foreground):
    previous_logits = np.full((224, 224), -5, np.float32)
    previous_logits[BODY] = 5
    logits = previous_logits.copy()
    for changed_region in (LIMB, DISTANT_PART, NOTCH, BOUNDARY_STRIP):
        logits[changed_region] *= -1
    localized_logits = localize_correction(previous_logits, logits, CropRegion(0, 0, 224, 224), prompt, 0)
    assert localized_logits.dtype == np.float32
    assert ((localized_logits[region] > 0) == expected_foreground).all()


@pytest.mark.parametrize(
    ("click_type", "score_change", "new_logit", "expected_foreground"),
    [
        pytest.param(ClickType.CONTOUR, 0.0, -3, False, id="steady score"),
        pytest.param(ClickType.CONTOUR, -0.02, -3, True, id="score drop, uncertain change"),
        pytest.param(ClickType.CONTOUR, -0.02, -8, False, id="score drop, certain change"),
        pytest.param(ClickType.NEGATIVE, -0.02, -3, False, id="score drop, negative click"),
    ],
)
def test_localize_correction_damps_contour_click_after_score_drop(
    click_type, score_change, new_logit, expected_foreground
):
    previous_logits, logits = np.full((40, 40), 5, np.float32), np.full((40, 40), new_logit, np.float32)
    localized_logits = localize_correction(previous_logits, logits, CROP, Click(click_type, 120, 120), score_change)
    assert ((localized_logits > 0) == expected_foreground).all()
