import pytest

from ml_backend.label_studio.converters.predictions import list_task_images, select_reviewed_annotation
from ml_backend.label_studio.labeling_config import parse_labeling_config
from ml_backend.label_studio.schemas import Task
from tests.support.predict_requests import CONFIG, build_box, build_click, build_polygon
from tests.support.synthetic_image import CIRCLE, ELLIPSE
from training.continuous.annotations import convert_annotation

VERSION = "fourclick-00000000"
PREDICTED = build_polygon(ELLIPSE, meta={"fourclick": {"model": VERSION, "clicks": 0, "label": "Cat"}})
RELABELED = PREDICTED | {"type": "labels", "from_name": "label", "value": {"labels": ["Dog"]}}


def build_task(*annotations):
    prediction = {"id": 1, "model_version": VERSION, "result": [PREDICTED]}
    annotations = [fields | {"id": index, "updated_at": str(index)} for index, fields in enumerate(annotations)]
    return Task(id=1, data={"image": "a.png"}, annotations=annotations, predictions=[prediction])


def build_labeled_box(shape, label):
    item = build_box(shape)
    return item | {"type": "rectanglelabels", "value": item["value"] | {"rectanglelabels": [label]}}


@pytest.mark.parametrize(
    ("annotations", "expected_id"),
    [
        ([{"result": [PREDICTED], "lead_time": 2}], 0),
        ([{"result": [PREDICTED], "ground_truth": True}], 0),
        ([{"result": [build_polygon(CIRCLE)]}], 0),
        ([{"result": [PREDICTED]}], None),
        ([{"result": [], "parent_prediction": 1}], None),
        ([{"result": [], "lead_time": 2, "was_cancelled": True}], None),
        ([{"result": [build_box(CIRCLE)]}, {"result": [PREDICTED]}], 0),
    ],
    ids=["submitted", "starred", "imported", "as-annotations", "bulk action", "skipped", "older"],
)
def test_select_reviewed_annotation(annotations, expected_id):
    annotation = select_reviewed_annotation(build_task(*annotations))
    assert (annotation and annotation.id) == expected_id


@pytest.mark.parametrize(
    ("result", "expected_objects", "expected_negative_count", "expected_exhaustive"),
    [
        ([PREDICTED], [("Cat", True)], 0, True),
        ([PREDICTED, build_polygon(CIRCLE, "Dog")], [("Cat", True), ("Dog", True)], 0, True),
        ([PREDICTED, RELABELED], [("Dog", True)], 0, True),
        ([], [], 1, True),
        ([build_polygon(ELLIPSE.buffer(3))], [("Cat", True)], 0, True),
        ([build_labeled_box(CIRCLE, "Dog")], [("Dog", False)], 1, True),
        ([PREDICTED, build_labeled_box(ELLIPSE, "Cat")], [("Cat", True)], 0, True),
        ([build_labeled_box(CIRCLE, "Unknown")], [], 0, False),
        ([build_click((9, 9))], [], 0, False),
    ],
    ids=["accepted", "added", "relabeled", "deleted", "redrawn", "box", "duplicate box", "unknown box", "clicks"],
)
def test_convert_annotation(
    synthetic_image_path, result, expected_objects, expected_negative_count, expected_exhaustive
):
    task = build_task({"result": result, "parent_prediction": 1, "lead_time": 2})
    (task_image,) = list_task_images(task, parse_labeling_config(CONFIG))
    image = convert_annotation(task, task.annotations[0], task_image, 0, synthetic_image_path)
    assert [(labeled.label, labeled.mask is not None) for labeled in image.objects] == expected_objects
    assert len(image.negatives) == expected_negative_count
    assert image.is_exhaustive == expected_exhaustive
