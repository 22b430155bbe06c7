"""Compatibility with an export directory and region metadata written by commit 06f6bf7."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.project_export import list_image_requests, run_export
from training.datasets import read_dataset
from training.datasets.label_studio import CLASS_CONFLICT_NOTE
from training.datasets.structures import ClassConflict, compute_dataset_fingerprint

FIXTURE_DIRECTORY = Path(__file__).parents[3] / "fixtures" / "released_export"
# The fingerprint and the instances are the output of that commit's `read_dataset` on the fixture.
EXPECTED_FINGERPRINT = "f6f81bbfd99cf2ef"
TASK_WITH_SKIPPED_SHAPES = 6
EXPECTED_INSTANCES = [  # split, label, model_labelled, accepted, area
    ("train", "Cat", True, True, 255),  # accepted
    ("train", "Dog", True, False, 255),  # corrected with a click
    ("test", "Cat", False, False, 260),  # a vertex was moved
    ("test", "Cat", False, False, 255),  # edited manually, then corrected with a click
    ("train", "Cat", True, True, 355),  # a pre-annotation in two parts
    ("test", "Cat", False, False, 384),  # drawn manually, self-intersecting
    ("test", "Dog", False, False, 300),  # a brush mask
    ("train", "Cat", True, True, 255),  # also has a `labels` item with the class Dog
]


@pytest.fixture
def export_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "export", tmp_path / "export")


@pytest.fixture
def released_project(mock_label_studio):
    """The mock Label Studio with the fixture's project and tasks. It has none of their images."""
    document = json.loads((FIXTURE_DIRECTORY / "label_studio.json").read_text())
    mock_label_studio.project = document["project"]
    mock_label_studio.tasks = {task["id"]: task for task in document["tasks"]}
    return mock_label_studio


def list_instances(directory):
    return [
        (image.split, instance.label, instance.model_labelled, instance.accepted, instance.area)
        for image in read_dataset(directory).images
        for instance in image.instances
    ]


def test_read_dataset_reads_released_export(export_directory):
    assert list_instances(export_directory) == EXPECTED_INSTANCES


def test_compute_dataset_fingerprint_matches_released_value(export_directory):
    assert compute_dataset_fingerprint(read_dataset(export_directory).images) == EXPECTED_FINGERPRINT


def test_export_project_upgrades_released_export_without_downloads(released_project, export_directory):
    summary = run_export(released_project, export_directory)
    assert list_image_requests(released_project) == []
    assert summary.changed_task_count == 0
    assert list_instances(export_directory) == EXPECTED_INSTANCES
    assert compute_dataset_fingerprint(read_dataset(export_directory).images) == EXPECTED_FINGERPRINT


def test_export_project_reproduces_released_annotation_file(released_project, export_directory):
    expected_document = json.loads((export_directory / "annotations.json").read_text())
    expected_document["annotations"][-1]["candidate_classes"] = ["Cat", "Dog"]
    for image in expected_document["images"]:
        image["original_file_name"] = image["file_name"].rpartition("-")[2]
        if image["task"] == TASK_WITH_SKIPPED_SHAPES:
            image["has_skipped_shapes"] = True
    run_export(released_project, export_directory)
    assert json.loads((export_directory / "annotations.json").read_text()) == expected_document


def test_export_project_reports_notes_and_conflicts_of_released_export(released_project, export_directory, caplog):
    for _ in range(2):  # the first run reads version 1 records, the second their replacements
        caplog.clear()
        summary = run_export(released_project, export_directory)
        assert summary.notes == {
            "shapes skipped: malformed": 1,
            "shapes repaired: self-intersecting polygon": 1,
            "shapes skipped: empty or degenerate": 1,
            CLASS_CONFLICT_NOTE: 1,
        }
        assert summary.class_conflicts == [ClassConflict(8, "two_classes", ["Cat", "Dog"])]
        assert "1 shapes skipped: malformed" in caplog.messages
        assert "Task 8: region 'two_classes'" in caplog.text


def test_export_project_downloads_only_new_task_into_released_export(released_project, export_directory):
    released_project.add_notched_disc_task(99, finished=True)
    del released_project.tasks[1]
    summary = run_export(released_project, export_directory)
    assert list_image_requests(released_project) == ["/data/99.png"]
    assert summary.changed_task_count == 1
    assert list_instances(export_directory)[:-1] == EXPECTED_INSTANCES[1:]
    assert len(list((export_directory / "images").iterdir())) == 8
