import pytest
import shapely

from ml_backend.preannotation.few_shot.labels import LabeledObject
from ml_backend.preannotation.instances import InstancePrediction
from ml_backend.projects.gate_state import GateState
from ml_backend.structures.boxes import Box
from ml_backend.structures.predictions import PolygonPrediction
from training.continuous.gate import DECAY, add_scored_image, select_class_settings

DEFAULT_THRESHOLD = 0.45


def score_image(state, true_scores=(), false_scores=(), missed_count=0, label="Cat", object_label="Cat"):
    """Add an image with one exact prediction per true score, and one false positive per false score."""
    scores = [*true_scores, *false_scores]
    bounds = [(20 * index, 0, 20 * index + 10, 10) for index in range(len(scores) + missed_count)]
    predictions = [
        InstancePrediction(label, PolygonPrediction(shapely.box(*box), 1), score)
        for box, score in zip(bounds, scores, strict=False)
    ]
    objects = [LabeledObject(object_label, Box(*box)) for box in bounds[: len(true_scores)] + bounds[len(scores) :]]
    add_scored_image(state, predictions, objects, dict.fromkeys(["Cat", "Dog"], DEFAULT_THRESHOLD))
    return state


@pytest.mark.parametrize(
    ("image", "expected_fraction"),
    [
        ({"true_scores": [0.9, 0.8]}, 1),
        ({"true_scores": [0.9], "missed_count": 1}, 0.5),
        ({"true_scores": [0.9, 0.3]}, 0.5),
        ({"true_scores": [0.9], "false_scores": [0.8, 0.3]}, 0.75),
        ({"false_scores": [0.8, 0.8], "missed_count": 1}, -0.5),
        ({"missed_count": 1}, 0),
        ({"false_scores": [0.8]}, None),
    ],
)
def test_add_scored_image_estimates_saved_fraction(image, expected_fraction):
    state = score_image(GateState(), **image)
    assert list(state.estimates) == ["Cat"]
    assert state.estimates["Cat"].saved_fraction == pytest.approx(expected_fraction)


def test_add_scored_image_charges_one_click_for_wrong_class():
    assert score_image(GateState(), [0.9], label="Dog").estimates["Dog"].clicks_saved == pytest.approx(3)


def test_add_scored_image_weights_recent_images_more():
    state = score_image(score_image(GateState(), missed_count=1), [0.9])
    assert state.estimates["Cat"].saved_fraction == pytest.approx(1 / (1 + DECAY))


@pytest.mark.parametrize(
    ("image", "expected_threshold"),
    [
        ({"true_scores": [0.9]}, DEFAULT_THRESHOLD),
        ({"true_scores": [0.9], "false_scores": [0.58]}, DEFAULT_THRESHOLD),
        ({"true_scores": [0.9] * 5, "false_scores": [0.58] * 10}, 0.6),
        ({"true_scores": [0.32] * 5, "false_scores": [0.27] * 10}, 0.3),
    ],
)
def test_select_class_settings_moves_threshold_only_with_evidence(image, expected_threshold):
    settings = select_class_settings(score_image(GateState(), **image), DEFAULT_THRESHOLD)
    assert settings == ({"Cat": expected_threshold}, [])


@pytest.mark.parametrize(("false_positive_count", "expected_withheld"), [(1, []), (2, ["Cat"])])
def test_select_class_settings_withholds_class_that_costs_clicks(false_positive_count, expected_withheld):
    state = score_image(GateState(), false_scores=[0.95] * false_positive_count)
    assert select_class_settings(state, DEFAULT_THRESHOLD)[1] == expected_withheld


@pytest.mark.parametrize("later_images", [[[0.9]], [[]] * 10], ids=["correct predictions", "no predictions"])
def test_select_class_settings_serves_recovered_class(later_images):
    state = score_image(GateState(), false_scores=[0.95] * 4)
    for true_scores in later_images:
        score_image(state, true_scores)
    assert select_class_settings(state, DEFAULT_THRESHOLD)[1] == []


def test_select_class_settings_evaluates_fixed_threshold():
    state = score_image(GateState(), [0.9], [0.32] * 10)
    assert select_class_settings(state, DEFAULT_THRESHOLD, fixed_threshold=0.3) == ({"Cat": 0.3}, ["Cat"])
