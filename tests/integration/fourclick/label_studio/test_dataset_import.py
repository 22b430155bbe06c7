import json

import pytest
from flask import request

from fourclick.label_studio import dataset_import
from fourclick.label_studio.config_builder import build_labeling_config
from fourclick.label_studio.dataset_import import DatasetImporter
from ml_backend.errors import InputError, UpstreamError
from ml_backend.settings import read_settings
from ml_backend.structures.boxes import Box
from ml_backend.utils.progress import ignore_progress
from tests.support.exchange_datasets import CLASS_NAMES, compute_min_iou, create_dataset
from tests.support.project_export import run_export
from training.datasets import read_dataset
from training.datasets.structures import BoxInstance


@pytest.fixture
def label_studio(mock_label_studio, tmp_path, monkeypatch):
    """The mock, with the upload and task import routes and the dataset's classes."""
    app, stored_names = mock_label_studio, []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    app.project["label_config"] = build_labeling_config(CLASS_NAMES)

    @app.post("/api/projects/1/import")
    def import_files_or_tasks():
        first_upload_id = len(stored_names)
        for file in request.files.values():
            stored_names.append(f"{len(stored_names)}-{file.filename}")
            app.files[stored_names[-1]] = file.read()
        for task in request.json if request.is_json else []:
            app.tasks[app.add_task("")].update(task)
        return {"file_upload_ids": list(range(first_upload_id, len(stored_names)))}, 201

    @app.get("/api/projects/1/file-uploads")
    def list_file_uploads():
        return [{"id": index, "file": stored_names[index]} for index in json.loads(request.args["ids"])]

    return app


@pytest.fixture
def dataset(tmp_path):
    return create_dataset(tmp_path / "source")


def run_import(dataset, as_predictions=False):
    return DatasetImporter(read_settings(), dataset, as_predictions).import_tasks(1, ignore_progress)


def count_result_sets(label_studio, kind):
    return [len(task[kind]) for task in label_studio.tasks.values()]


def test_import_tasks_resumes_without_duplicates(label_studio, dataset, monkeypatch):
    monkeypatch.setattr(dataset_import, "_MAX_BATCH_IMAGES", 2)
    label_studio.inject_fault = lambda: ({}, 500) if request.is_json and label_studio.tasks else None
    with pytest.raises(UpstreamError):
        run_import(dataset)
    label_studio.inject_fault = lambda: None
    summary = run_import(dataset)
    assert (summary.existing_task_count, summary.task_count) == (2, 1)
    expected_names = [image.file_name for image in dataset.images]
    assert [task["data"]["file_name"] for task in label_studio.tasks.values()] == expected_names


def test_import_tasks_does_not_mark_annotations_as_ground_truth(label_studio, dataset):
    run_import(dataset)
    assert [task["annotations"][0]["ground_truth"] for task in label_studio.tasks.values()] == [False] * 3


def test_import_tasks_as_predictions_creates_no_annotation(label_studio, dataset):
    run_import(dataset, as_predictions=True)
    assert count_result_sets(label_studio, "annotations") == [0, 0, 0]
    assert count_result_sets(label_studio, "predictions") == [1, 1, 0]


def test_import_tasks_leaves_unlabeled_image_unfinished(label_studio, dataset):
    dataset.images[2].exhaustive = False
    run_import(dataset)
    assert count_result_sets(label_studio, "annotations") == [1, 1, 0]


@pytest.mark.parametrize("control_tag", ["PolygonLabels", "BrushLabels"])
def test_import_tasks_keeps_shapes_and_provenance(label_studio, dataset, tmp_path, control_tag):
    label_studio.project["label_config"] = label_studio.project["label_config"].replace("PolygonLabels", control_tag)
    dataset.images[1].instances[0].model_labelled = True
    run_import(dataset)
    run_export(label_studio, tmp_path / "export")
    exported = read_dataset(tmp_path / "export")
    assert compute_min_iou(exported, dataset) >= 0.99
    assert [item.model_labelled for image in exported.images for item in image.instances] == [False, False, True]


def test_import_tasks_lists_missing_classes_before_uploading(label_studio, dataset):
    label_studio.project["label_config"] = build_labeling_config(["Cat"])
    with pytest.raises(InputError, match=r"lacks the polygon classes 'Café.*', 'yes'"):
        run_import(dataset)
    assert label_studio.files == {}


def test_import_tasks_rejects_boxes_without_rectangle_control(label_studio, dataset):
    dataset.images[0].box_instances = [BoxInstance("yes", Box(1, 1, 9, 9))]
    with pytest.raises(InputError, match="lacks the RectangleLabels classes 'yes'"):
        run_import(dataset)
