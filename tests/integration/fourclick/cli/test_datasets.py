import json

import pytest

import fourclick
from fourclick import dataset_conversion
from tests.support import synthetic_image
from tests.support.exchange_datasets import compute_min_iou, create_dataset, describe_dataset
from tests.support.in_process_cli import invoke_cli
from tests.support.project_export import list_image_requests
from training.datasets import read_dataset


@pytest.fixture
def dataset(tmp_path):
    return create_dataset(tmp_path / "source")


@pytest.fixture
def coco_directory(dataset, tmp_path):
    fourclick.write_dataset(dataset, tmp_path / "coco")
    return tmp_path / "coco"


@pytest.mark.parametrize("format_name", ["coco", "yolo", "masks"])
def test_convert_keeps_objects_classes_and_splits(dataset, coco_directory, tmp_path, format_name):
    exit_code, output = invoke_cli("convert", coco_directory, "--out", tmp_path / "output", "--format", format_name)
    assert exit_code == 0, output
    assert "3 objects in 3 images" in output
    converted = read_dataset(tmp_path / "output")
    assert describe_dataset(converted) == describe_dataset(dataset)
    assert compute_min_iou(converted, dataset) >= 0.99


@pytest.mark.parametrize("splits", [("train", "train", "test"), ("train",) * 3, ("test",) * 3])
def test_read_dataset_keeps_splits_of_yolo_output_without_validation_split(dataset, tmp_path, splits):
    for image, split in zip(dataset.images, splits, strict=True):
        image.split = split
    fourclick.write_dataset(dataset, tmp_path / "output", "yolo")
    assert describe_dataset(read_dataset(tmp_path / "output")) == describe_dataset(dataset)


def test_convert_rejects_source_as_output(coco_directory):
    _, output = invoke_cli("convert", coco_directory, "--out", coco_directory, "--format", "yolo")
    assert "contains the dataset's images" in output


def test_convert_warns_about_stale_ultralytics_cache(dataset, tmp_path, caplog):
    fourclick.write_dataset(dataset, tmp_path / "output", "yolo")
    (tmp_path / "output/labels/train.cache").touch()
    fourclick.write_dataset(dataset, tmp_path / "output", "yolo")
    assert "train.cache" in caplog.text


def test_convert_segments_boxes(pipeline, synthetic_image_path, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_conversion, "SegmentationPipeline", lambda *_: pipeline)
    left, top, right, bottom = synthetic_image.ELLIPSE.bounds
    box = {"bbox": [left, top, right - left, bottom - top], "attributes": {"occluded": False}}
    document = {
        "images": [{"id": 1, "file_name": "scene.png"}],
        "annotations": [box | {"image_id": 1, "category_id": 1}],
        "categories": [{"id": 1, "name": "Ellipse"}],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(document))
    options = ["--images", synthetic_image_path.parent, "--out", tmp_path / "output", "--boxes-to-polygons"]
    exit_code, output = invoke_cli("convert", tmp_path / "boxes.json", *options)
    assert exit_code == 0, output
    (instance,) = read_dataset(tmp_path / "output").images[0].all_instances
    assert synthetic_image.polygon_iou(instance.shape, synthetic_image.ELLIPSE) > 0.95
    assert (instance.label, instance.attributes, instance.model_labelled) == ("Ellipse", {"occluded": False}, True)


def test_export_with_format_updates_earlier_output(mock_label_studio, tmp_path):
    for seed in (1, 2):
        mock_label_studio.add_notched_disc_task(seed, finished=True)
    invoke_cli("export", "--project", 1, "--out", tmp_path, "--format", "coco")
    del mock_label_studio.tasks[2]
    exit_code, output = invoke_cli("export", "--project", 1, "--out", tmp_path, "--format", "yolo")
    assert exit_code == 0, output
    assert sorted(path.name for path in tmp_path.glob("[!.]*/*/*")) == ["1.png", "1.txt"]
    assert not (tmp_path / "annotations").exists()
    assert len(list_image_requests(mock_label_studio)) == 2


def test_export_without_format_rejects_output_with_format(coco_directory):
    assert "was written with --format" in invoke_cli("export", "--project", 1, "--out", coco_directory)[1]


def test_export_with_format_rejects_project_without_finished_task(mock_label_studio, tmp_path):
    assert "no finished task" in invoke_cli("export", "--project", 1, "--out", tmp_path, "--format", "yolo")[1]
