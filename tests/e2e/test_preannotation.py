"""Pre-annotation against a real Label Studio."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image
from skimage import data
from typer.testing import CliRunner

from fourclick.cli import app
from ml_backend.errors import InputError
from ml_backend.modeling.checkpoint import load_model
from ml_backend.projects.job_queue import JobQueue
from ml_backend.projects.store import ProjectStore
from tests.support import notched_discs, predict_requests, synthetic_image
from tests.support.label_studio_project import LabelStudioProject, build_manual_polygon
from tests.support.predict_requests import build_box, build_polygon
from tests.support.synthetic_image import CIRCLE, ELLIPSE, RECTANGLE, parse_polygon, polygon_iou
from tests.support.waiting import wait_until

RECTANGLE_CONFIG = f"""<View>{predict_requests.IMAGE}<RectangleLabels name="box" toName="image">
<Label value="Ellipse"/><Label value="Rectangle"/></RectangleLabels></View>"""
EARLIER_VERSION = "fourclick-00000000"


@pytest.fixture
def invoke_cli(running_stack, shared_pipeline_executor, caplog):
    """Return a function that runs a command in this process, and returns its output and its log."""

    def invoke_command(*arguments):
        caplog.clear()
        result = CliRunner().invoke(app, list(map(str, arguments)), env=running_stack[0], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output + caplog.text

    return invoke_command


def build_labeled_box(shape, label):
    item = build_box(shape)
    return item | {"type": "rectanglelabels", "value": item["value"] | {"rectanglelabels": [label]}}


def create_prediction(project, task_id, result, model_version, **fields):
    prediction = {"task": task_id, "result": result, "model_version": model_version} | fields
    return project.client.request_json("POST", "api/predictions/", json=prediction)["id"]


def assert_coco_instances(path, expected_instances):
    document = json.loads(path.read_text())
    class_names = {category["id"]: category["name"] for category in document["categories"]}
    for annotation, (expected_label, expected_shape) in zip(document["annotations"], expected_instances, strict=True):
        assert class_names[annotation["category_id"]] == expected_label
        assert polygon_iou(shapely.Polygon(np.reshape(annotation["segmentation"][0], (-1, 2))), expected_shape) > 0.95


def test_preannotate_converts_boxes_to_polygons(connector, running_stack, invoke_cli, image_server, tmp_path):
    project = LabelStudioProject(connector, config=RECTANGLE_CONFIG)
    paths = ("scene.png", "scene.png", "missing.png", "scene.png")
    task_ids = project.import_tasks([{"image": f"{image_server.url}/{path}"} for path in paths])
    finished_id, predicted_id, missing_id, _ = task_ids
    for task_id in (finished_id, missing_id):
        boxes = [build_labeled_box(ELLIPSE, "Ellipse"), build_labeled_box(RECTANGLE, "Rectangle")]
        project.create_annotation(task_id, boxes)
    create_prediction(project, predicted_id, [build_labeled_box(CIRCLE, "Ellipse")], "yolo")
    expected_instances = [("Ellipse", ELLIPSE), ("Rectangle", RECTANGLE), ("Ellipse", CIRCLE)]
    command = ("preannotate", "--project", project.id)
    output_path = tmp_path / "output.json"
    original_tasks = project.list_tasks()

    # Without a polygon tool, only the COCO file can be written.
    with pytest.raises(InputError, match="no polygon tool"):
        invoke_cli(*command)
    assert f"Skipping task {missing_id}:" in invoke_cli(*command, "--out", output_path)
    assert_coco_instances(output_path, expected_instances)
    assert project.list_tasks() == original_tasks

    invoke_cli("connect", "--project", project.id, "--backend-url", running_stack[1], "--yes")
    assert "No detector knows 'Ellipse', 'Rectangle'" in invoke_cli(*command)
    for _ in range(2):
        invoke_cli(*command, "--as-annotations", "--out", output_path)
        assert_coco_instances(output_path, expected_instances)
    tasks = project.list_tasks()
    assert [(len(task.annotations), len(task.predictions)) for task in tasks] == [(2, 1), (1, 2), (1, 0), (0, 0)]
    assert original_tasks[0].annotations[0] in tasks[0].annotations
    assert original_tasks[1].predictions[0] in tasks[1].predictions


def test_retrieve_predictions_uses_coco_detector(connector, open_editor):
    config = predict_requests.CONFIG.replace('value="Dog"', 'value="Crew" predicted_values="bird, person"')
    project = LabelStudioProject(connector, config=config.replace('"Cat"', '"CAT"'))
    images = {"cat.jpg": data.chelsea(), "crew.jpg": data.astronaut(), "grass.jpg": data.grass()}
    project.upload_files(
        {name: synthetic_image.encode_image(Image.fromarray(pixels), "JPEG") for name, pixels in images.items()}
    )
    connector.register_backend(project.id)
    action = {"id": "retrieve_tasks_predictions", "project": project.id}
    selection = {"selectedItems": {"all": True, "excluded": []}}
    project.client.request_json("POST", "api/dm/actions", params=action, json=selection)
    wait_until(lambda: all(task.predictions for task in project.list_tasks()))

    predictions = [task.predictions[0] for task in project.list_tasks()]
    labels = [[item["value"]["polygonlabels"] for item in prediction.result] for prediction in predictions]
    assert labels == [[["CAT"]], [["Crew"]], []]
    for prediction in predictions:
        assert 0 < prediction.score <= 1
        assert prediction.model_version == project.backend["model_version"]
    assert len(open_editor(project.id).get_polygons()) == 1


def test_background_job_overwrites_outdated_prediction_and_processes_new_task(
    connector, running_stack, invoke_cli, run_stack_cli, tmp_path
):
    # With more images than the project has finished tasks, the detector is not refitted.
    model_directory = tmp_path / "model"
    invoke_cli("train", notched_discs.write_dataset(tmp_path, range(2), 0), "--out", model_directory, "--detector-only")
    label = notched_discs.LABEL
    project = LabelStudioProject(connector, label)
    finished_id, outdated_id = project.upload_notched_discs([50, 51])
    project.create_annotation(finished_id, [build_manual_polygon(notched_discs.generate_notched_disc(50)[1], label)])
    prediction_id = create_prediction(project, outdated_id, [build_polygon(ELLIPSE, label)], EARLIER_VERSION, score=0.5)
    version = load_model(model_directory).version
    store = ProjectStore(Path(running_stack[0]["MODEL_DIR"]), project.id)
    store.get_version_directory(version).parent.mkdir(parents=True)
    store.get_version_directory(version).symlink_to(model_directory)
    store.promote_version(version)

    connector.register_backend(project.id, preannotate=True)
    wait_until(lambda: project.list_tasks()[1].predictions[0].model_version == version)
    wait_until(lambda: not JobQueue(store, "preannotate").list_requests())
    project.upload_notched_discs([52])
    wait_until(lambda: project.list_tasks()[2].predictions)

    tasks = project.list_tasks()
    assert [len(task.predictions) for task in tasks] == [0, 1, 1]
    assert tasks[1].predictions[0].id == prediction_id
    predicted_shape = parse_polygon(tasks[2].predictions[0].result[0], notched_discs.SIZE)
    assert polygon_iou(predicted_shape, notched_discs.generate_notched_disc(52)[1]) > 0.7
    _, output = run_stack_cli("preannotate", "--project", project.id)
    assert "0 tasks got a prediction" in output


@pytest.mark.parametrize(("version", "expected_versions"), [(EARLIER_VERSION, [EARLIER_VERSION]), ("yolo", [])])
def test_next_task_shows_only_earlier_fourclick_prediction(connector, version, expected_versions):
    project = LabelStudioProject(connector, "Ellipse")
    (task_id,) = project.upload_files({"scene.png": synthetic_image.encode_image()})
    connector.register_backend(project.id)
    create_prediction(project, task_id, [build_polygon(ELLIPSE, "Ellipse")], version)
    predictions = project.client.request_json("GET", f"api/projects/{project.id}/next")["predictions"]
    assert [prediction["model_version"] for prediction in predictions] == expected_versions
