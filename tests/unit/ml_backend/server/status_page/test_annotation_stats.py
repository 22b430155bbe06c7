import pytest

from ml_backend.label_studio.converters.regions import compute_shape_fingerprint
from ml_backend.label_studio.labeling_config import parse_labeling_config
from ml_backend.label_studio.schemas import Task
from ml_backend.server.status_page.annotation_stats import AnnotationStats, ClickStats
from tests.support.predict_requests import CONFIG, build_click, build_polygon, build_stroke, build_touch
from tests.support.synthetic_image import CIRCLE, RECTANGLE

VERSION = "fourclick-0123abcd"


def build_suggestion(label="Cat", selector_label=None, shape=RECTANGLE, **provenance):
    """Return the result items of a pre-annotation of RECTANGLE that now has `shape`."""
    fingerprint = compute_shape_fingerprint(build_polygon(RECTANGLE)["value"])
    meta = {"fourclick": {"model": VERSION, "clicks": 0, "shape": fingerprint} | provenance}
    polygon = build_polygon(shape, label, meta=meta)
    selector_item = polygon | {"type": "labels", "from_name": "class", "value": {"labels": [selector_label]}}
    return [polygon, selector_item] if selector_label else [polygon]


def build_prediction(prediction_id, label):
    return {"id": prediction_id, "model_version": VERSION, "result": build_suggestion(label)}


def compute_stats(annotations, predictions=()):
    """Return the statistics of one task per annotation."""
    stats = AnnotationStats()
    for task_id, annotation in enumerate(annotations, 1):
        task = Task(id=task_id, data={}, annotations=[annotation], predictions=list(predictions))
        stats.add_task(task, parse_labeling_config(CONFIG))
    return stats


@pytest.mark.parametrize(
    ("result", "expected_accepted_count", "expected_relabeled_count"),
    [
        pytest.param(build_suggestion(), 1, 0, id="unchanged"),
        pytest.param(build_suggestion("Dog"), 0, 1, id="relabeled"),
        pytest.param(build_suggestion(selector_label="Dog"), 0, 1, id="second class from Labels tag"),
        pytest.param(build_suggestion(selector_label="Cat"), 1, 0, id="same class from Labels tag"),
        pytest.param(build_suggestion(selector_label="Occluded"), 1, 0, id="attribute from Labels tag"),
        pytest.param(build_suggestion(shape=CIRCLE), 0, 0, id="edited"),
        pytest.param(build_suggestion(clicks=1, corrections=1), 0, 0, id="corrected"),
        pytest.param(build_suggestion("Dog", clicks=4), 1, 0, id="interactive"),
    ],
)
def test_add_task_counts_accepted_objects(result, expected_accepted_count, expected_relabeled_count):
    stats = compute_stats([{"result": result, "parent_prediction": 1}], [build_prediction(1, "Cat")])
    assert stats.by_version[VERSION].accepted_count == expected_accepted_count
    assert stats.relabeled_count == expected_relabeled_count


@pytest.mark.parametrize(
    ("parent_prediction", "predicted_labels", "expected_accepted_count"),
    [(0, ["Cat", "Dog"], 0), (1, ["Cat", "Dog"], 1), (None, ["Cat"], 0), (None, ["Cat", "Dog"], 1), (None, [], 1)],
)
def test_add_task_compares_with_parent_prediction(parent_prediction, predicted_labels, expected_accepted_count):
    predictions = [build_prediction(index, label) for index, label in enumerate(predicted_labels)]
    stats = compute_stats([{"result": build_suggestion("Dog"), "parent_prediction": parent_prediction}], predictions)
    assert stats.by_class == {"Dog": ClickStats(object_count=1, click_count=0, accepted_count=expected_accepted_count)}


def test_add_task_computes_median_times():
    two_objects = [
        *build_suggestion(),
        build_polygon(CIRCLE),
        build_polygon(CIRCLE, parentID="parent"),
        build_stroke("Include", build_touch([(5, 5), (9, 9)])),
    ]
    lead_times = [10, 30, 7200, None, 0]
    annotations = [{"result": two_objects, "lead_time": lead_time} for lead_time in lead_times]
    stats = compute_stats([*annotations, {"result": [], "lead_time": 2}])
    assert stats.recent_task_count == 6
    assert stats.median_task_seconds == 20
    assert stats.median_object_seconds == 15


def test_add_task_lists_tasks_with_leftover_clicks():
    stats = compute_stats([{"result": build_suggestion()}, {"result": [build_click((5, 5))]}])
    assert stats.leftover_click_task_ids == [2]


@pytest.mark.parametrize("item_type", ["polygonlabels", "labels"])
@pytest.mark.parametrize("value", [None, {"points": 1, "labels": 1}])
def test_add_task_tolerates_malformed_result_item(item_type, value):
    result = [item | {"value": value} if item["type"] == item_type else item for item in build_suggestion("Cat", "Cat")]
    prediction = build_prediction(1, "Cat") | {"result": result}
    assert compute_stats([{"result": result, "lead_time": 3}], [prediction]).median_task_seconds == 3
