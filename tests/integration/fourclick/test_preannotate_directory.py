"""`fourclick preannotate DIRECTORY`, with a fixed box as the detector's output and the real segmenter."""

import json

import numpy as np
import pytest
import yaml
from PIL import Image
from typer.testing import CliRunner

from fourclick.cli import app
from fourclick.preannotation_cache import open_preannotation_cache
from ml_backend.errors import InputError
from ml_backend.preannotation.detector_router import DetectorRouter
from ml_backend.preannotation.executor import PreannotationWorker
from ml_backend.structures.boxes import Box
from ml_backend.structures.predictions import Detection
from tests.support.notched_discs import generate_notched_disc

PIXELS, GT_SHAPE = generate_notched_disc(0)
FILE_NAMES = ["a.png", "b.png", "nested/c.png"]


@pytest.fixture
def predicted_contents(tmp_path, monkeypatch, shared_pipeline_executor):
    """Create `images` in the working directory. Return the list of the files' contents that reach a worker."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images" / "nested").mkdir(parents=True)
    for index, file_name in enumerate(FILE_NAMES):
        Image.fromarray(PIXELS).save(tmp_path / "images" / file_name, compress_level=3 * index)
    contents, process_requests = [], PreannotationWorker.process_requests

    def record_requests(worker, requests):
        contents.extend(request.content for request in requests)
        return process_requests(worker, requests)

    monkeypatch.setattr(DetectorRouter, "detect", lambda *_: ([Detection(Box(*GT_SHAPE.bounds), "cup", 0.9)], []))
    monkeypatch.setattr(PreannotationWorker, "process_requests", record_requests)
    return contents


def run_preannotate(*options):
    return CliRunner().invoke(app, ["preannotate", "images", "--classes", "cup", *options], catch_exceptions=False)


def interrupt_after_two_images(monkeypatch):
    def raise_after_two_images(writer, *_):
        writer.images.append({})
        if len(writer.images) == 2:
            raise RuntimeError("interrupted")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="interrupted"):
        patch.setattr("ml_backend.formats.coco.CocoWriter.add_image", raise_after_two_images)
        run_preannotate("--out", "out.json")


def test_preannotate_directory_resumes_with_same_output(predicted_contents, tmp_path, monkeypatch):
    run_preannotate("--out", "expected.json")
    interrupt_after_two_images(monkeypatch)
    predicted_contents.clear()
    run_preannotate("--out", "out.json")
    assert predicted_contents == [(tmp_path / "images" / FILE_NAMES[2]).read_bytes()]
    assert (tmp_path / "out.json").read_bytes() == (tmp_path / "expected.json").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["expected.json", "images", "out.json"]


def test_preannotate_directory_ignores_results_of_other_threshold(predicted_contents, monkeypatch):
    interrupt_after_two_images(monkeypatch)
    predicted_contents.clear()
    run_preannotate("--out", "out.json", "--threshold", "0.3")
    assert len(predicted_contents) == len(FILE_NAMES)


def test_preannotate_directory_rejects_concurrent_run(predicted_contents, tmp_path):
    with open_preannotation_cache(tmp_path / "out.json", None), pytest.raises(InputError, match="Another process"):
        run_preannotate("--out", "out.json")


def test_preannotate_directory_writes_yolo(predicted_contents, tmp_path):
    assert run_preannotate("--out", "dataset", "--format", "yolo").stdout == "dataset has 3 objects in 3 images.\n"
    assert yaml.safe_load((tmp_path / "dataset" / "data.yaml").read_text())["names"] == {0: "cup"}
    assert [len(path.read_text().splitlines()) for path in tmp_path.glob("dataset/labels/**/*.txt")] == [1, 1, 1]


def test_preannotate_directory_draws_overlays(predicted_contents, tmp_path):
    run_preannotate("--out", "out.json", "--overlay", "overlays")
    x, y = json.loads((tmp_path / "out.json").read_text())["annotations"][0]["segmentation"][0][:2]
    for file_name in FILE_NAMES:
        overlay = np.asarray(Image.open(tmp_path / "overlays" / f"{file_name}.jpg"), int)
        assert np.abs(overlay - PIXELS)[int(y) - 1 : int(y) + 2, int(x) - 1 : int(x) + 2].max() > 40


@pytest.mark.parametrize(
    ("overlay_directory", "expected_message"), [("images/overlays", "must be outside"), ("user", "is not empty")]
)
def test_preannotate_directory_rejects_overlay_before_predicting(
    predicted_contents, tmp_path, overlay_directory, expected_message
):
    (tmp_path / "user").mkdir()
    (tmp_path / "user" / "a.png.jpg").touch()
    with pytest.raises(InputError, match=expected_message):
        run_preannotate("--out", "out.json", "--overlay", overlay_directory)
    assert not predicted_contents
