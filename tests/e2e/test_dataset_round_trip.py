"""Import into a real Label Studio, and export again."""

import re

import numpy as np
import pytest

import fourclick
from ml_backend.label_studio.client.tasks import TaskQuery
from ml_backend.structures.boxes import Box
from tests.support.exchange_datasets import compute_min_iou, create_dataset, describe_dataset
from tests.support.in_process_cli import invoke_cli
from training.datasets.structures import BoxInstance


@pytest.fixture
def run_command(running_stack):
    def run(*arguments):
        exit_code, output = invoke_cli(*arguments, **running_stack[0])
        assert exit_code == 0, output
        return output

    return run


def parse_project_id(output):
    return int(re.search(r"Project (\d+) got", output)[1])


@pytest.mark.parametrize("format_name", ["coco", "yolo", "masks"])
def test_import_and_export_keep_objects_classes_and_splits(run_command, tmp_path, format_name):
    dataset = create_dataset(tmp_path / "source")
    fourclick.write_dataset(dataset, tmp_path / "input", format_name)
    import_arguments = ["import", tmp_path / "input", "--title", f"Round trip {format_name}"]
    project_id = parse_project_id(run_command(*import_arguments))
    assert f"Project {project_id} got 0 tasks" in run_command(*import_arguments)
    run_command("export", "--project", project_id, "--out", tmp_path / "output", "--format", format_name)
    exported = fourclick.read_dataset(tmp_path / "output")
    assert describe_dataset(exported) == describe_dataset(dataset)
    assert compute_min_iou(exported, dataset) >= 0.99


def test_import_and_export_keep_boxes_and_attributes(run_command, tmp_path):
    dataset = create_dataset(tmp_path / "source")
    image = dataset.images[1]
    image.attributes = {"weather": ["sun"], "comment": ["$5"]}
    image.instances[0].attributes = {"state": ["ripe"], "weight": 2.5}
    image.box_instances = [BoxInstance("yes", Box(24, 16, 72, 32), {"state": ["green"]})]
    fourclick.write_dataset(dataset, tmp_path / "input")
    project_id = parse_project_id(run_command("import", tmp_path / "input", "--title", "Attributes"))
    run_command("export", "--project", project_id, "--out", tmp_path / "output", "--format", "coco")
    (exported,) = (item for item in fourclick.read_dataset(tmp_path / "output").images if item.split == image.split)
    assert exported.attributes == image.attributes
    assert exported.instances[0].attributes == image.instances[0].attributes
    assert exported.box_instances == image.box_instances


def test_import_as_predictions_stores_polygons_and_boxes(run_command, connector, tmp_path):
    dataset = create_dataset(tmp_path / "source")
    dataset.images[2].box_instances = [BoxInstance("yes", Box(24, 16, 72, 32))]
    dataset.images[1].instances[0].attributes = {"state": ["ripe"]}
    fourclick.write_dataset(dataset, tmp_path / "input")
    project_id = parse_project_id(run_command("import", tmp_path / "input", "--title", "Review", "--as-predictions"))
    tasks = {task.data["split"]: task for task in TaskQuery(connector.client, project_id).iter_tasks()}
    assert [task.annotations for task in tasks.values()] == [[]] * 3
    assert [item["type"] for item in tasks["val"].predictions[0].result] == ["polygonlabels", "choices"]
    box_value = tasks["test"].predictions[0].result[0]["value"]
    np.testing.assert_allclose([box_value[key] for key in ("x", "y", "width", "height")], [25, 25, 50, 25])
