"""`preannotate --as-annotations` on tasks that already have annotations."""

import pytest

from ml_backend.label_studio.batch_preannotation import BatchPreannotator, OutputOptions
from ml_backend.preannotation.executor import WorkerConfig, open_thread_executor
from ml_backend.settings import read_settings
from ml_backend.utils.progress import ignore_progress
from tests.support.predict_requests import build_box, build_polygon, build_result_item
from tests.support.synthetic_image import CIRCLE, ELLIPSE, encode_image, parse_polygon, polygon_iou


@pytest.fixture
def annotate_task(mock_label_studio, pipeline, shared_pipeline_executor):
    """A function that creates a task with one annotation per result, and returns the results that a run adds."""

    def run_on_task(*results):
        mock_label_studio.files["scene.png"] = encode_image()
        task_id = mock_label_studio.add_task("/data/scene.png")
        for result in results:
            mock_label_studio.add_result_set(task_id, "annotations", {"result": result})
        settings = read_settings()
        preannotator = BatchPreannotator(settings, 1, pipeline.model)
        with open_thread_executor(WorkerConfig.from_settings(settings, pipeline.model, None)) as executor:
            options = OutputOptions(create_annotations=True)
            preannotator.run(preannotator.task_query.iter_tasks(), 1, executor, options, ignore_progress)
        return [annotation["result"] for annotation in mock_label_studio.tasks[task_id]["annotations"][len(results) :]]

    return run_on_task


def test_run_adds_no_annotation_over_newer_manual_polygon(annotate_task):
    assert annotate_task([build_box(ELLIPSE)], [build_polygon(ELLIPSE)]) == []


def test_run_does_not_duplicate_object_with_box_and_polygon(annotate_task):
    manual_polygon = build_polygon(ELLIPSE)
    ((copied, generated),) = annotate_task([build_box(ELLIPSE), build_box(CIRCLE), manual_polygon])
    assert copied == manual_polygon
    assert polygon_iou(parse_polygon(generated), CIRCLE) > 0.9


def test_run_copies_region_attributes_and_image_choices(annotate_task):
    box = build_box(ELLIPSE)
    region_choice = box | {"from_name": "state", "type": "choices", "value": box["value"] | {"choices": ["Occluded"]}}
    image_choice = build_result_item("weather", "choices", {"choices": ["Rain"]})
    ((polygon, *copied_items),) = annotate_task([box, region_choice, image_choice])
    assert copied_items == [region_choice | {"id": polygon["id"], "value": {"choices": ["Occluded"]}}, image_choice]
