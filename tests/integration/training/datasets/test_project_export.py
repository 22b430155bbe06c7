import errno
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from flask import request
from PIL import Image
from typer.testing import CliRunner

from fourclick.cli import app
from ml_backend.errors import InputError, UpstreamError
from ml_backend.label_studio.converters.brush_rle import encode_brush_rle
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from ml_backend.utils.download import MAX_CONSECUTIVE_TIMEOUTS
from tests.support import synthetic_image
from tests.support.dataset_documents import SQUARE_BOX_VALUE, build_item
from tests.support.project_export import list_image_requests, run_export
from training.datasets import read_dataset


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def add_finished_tasks(mock_label_studio, seeds):
    for seed in seeds:
        mock_label_studio.add_notched_disc_task(seed, finished=True)


@pytest.fixture
def teardown_event():
    """An event that is set at teardown, for blocking a request until then."""
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_export_project_resumes_after_signal(mock_label_studio, tmp_path, teardown_event, signal_number):
    add_finished_tasks(mock_label_studio, range(5))
    output_directory = tmp_path / "resumed"
    download_started = threading.Event()

    def block_fourth_download():
        if request.path == "/data/3.png":
            download_started.set()
            teardown_event.wait(60)

    mock_label_studio.inject_fault = block_fourth_download
    command = [sys.executable, "-m", "fourclick", "export", "--project", "1", "--out", output_directory]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert download_started.wait(60)
        process.send_signal(signal_number)
        stderr = process.stderr.read()
    mock_label_studio.inject_fault = lambda: None
    assert not (output_directory / "annotations.json").exists()
    if signal_number == signal.SIGTERM:
        assert process.returncode == 128 + signal.SIGTERM
        assert "SIGTERM" in stderr
        assert not list(output_directory.rglob("*.partial"))

    mock_label_studio.seen.clear()
    assert run_export(mock_label_studio, output_directory).changed_task_count == 2
    assert list_image_requests(mock_label_studio) == ["/data/3.png", "/data/4.png"]
    run_export(mock_label_studio, tmp_path / "uninterrupted")
    assert read_files(output_directory) == read_files(tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (("<html>", 502), "restarting"),
        (("404 page not found", 404), "Is it running"),
        (("<html>Please log in", 200), "response is not JSON"),
        (({"detail": "Invalid token."}, 401), "LABEL_STUDIO_API_KEY"),
        pytest.param(None, "did not respond in time", id="timeout"),
    ],
)
def test_export_project_keeps_previous_file_on_api_failure(mock_label_studio, tmp_path, response, expected_message):
    add_finished_tasks(mock_label_studio, [0])
    run_export(mock_label_studio, tmp_path)
    previous_content = (tmp_path / "annotations.json").read_bytes()
    add_finished_tasks(mock_label_studio, [1, 2])
    export_failed = threading.Event()

    def fail_from_last_download():
        if export_failed.is_set() or "/data/2.png" not in list_image_requests(mock_label_studio):
            return None
        if response is None:
            export_failed.wait(60)
        return response

    mock_label_studio.inject_fault = fail_from_last_download
    with pytest.raises(UpstreamError, match=expected_message):
        run_export(mock_label_studio, tmp_path, fourclick_download_seconds=1)
    export_failed.set()
    assert (tmp_path / "annotations.json").read_bytes() == previous_content
    assert run_export(mock_label_studio, tmp_path).instance_count == 3


def test_export_project_keeps_previous_files_when_disk_is_full(mock_label_studio, tmp_path, monkeypatch):
    add_finished_tasks(mock_label_studio, [0])
    run_export(mock_label_studio, tmp_path)
    previous_files = read_files(tmp_path)
    add_finished_tasks(mock_label_studio, [1])

    def fail_after_second_download(file_descriptor):
        if "/data/1.png" in list_image_requests(mock_label_studio):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_after_second_download)
        with pytest.raises(OSError, match=r"No space.*1\.png"):
            run_export(mock_label_studio, tmp_path)
    assert read_files(tmp_path) == previous_files
    assert run_export(mock_label_studio, tmp_path).instance_count == 2


def test_export_project_stops_requesting_unresponsive_host(mock_label_studio, image_server, tmp_path):
    for index in range(50):
        mock_label_studio.add_task(f"{image_server.url}/silent?{index}", annotation=[])
    with pytest.raises(UpstreamError, match=r"No image could be fetched.*did not respond in time"):
        run_export(mock_label_studio, tmp_path, fourclick_download_seconds=0.3)
    assert len(image_server.seen) <= MAX_CONSECUTIVE_TIMEOUTS
    assert not (tmp_path / "annotations.json").exists()


def test_export_project_retries_corrupt_image_on_next_run(mock_label_studio, tmp_path):
    add_finished_tasks(mock_label_studio, range(2))
    content = mock_label_studio.files["1.png"]
    mock_label_studio.files["1.png"] = content[:999]
    assert run_export(mock_label_studio, tmp_path).notes == {"tasks skipped: image not readable": 1}
    mock_label_studio.files["1.png"] = content
    assert run_export(mock_label_studio, tmp_path).changed_task_count == 1
    assert len(json.loads((tmp_path / "annotations.json").read_text())["images"]) == 2


def test_export_project_does_not_overwrite_foreign_annotation_file(mock_label_studio, tmp_path):
    (tmp_path / "annotations.json").write_text('{"images": []}')
    with pytest.raises(InputError, match="did not write it"):
        run_export(mock_label_studio, tmp_path)
    assert (tmp_path / "annotations.json").read_text() == '{"images": []}'


@pytest.mark.slow
def test_train_command_exports_project_and_records_run(mock_label_studio):
    add_finished_tasks(mock_label_studio, [0])
    result = CliRunner().invoke(app, ["train", "--project", "1"], catch_exceptions=False)
    project = ProjectStore(read_settings().store_directory, 1)
    (run_record,) = project.read_record().runs
    assert result.exit_code == 0
    assert result.stdout.strip() == run_record.summary
    assert "Too few tasks" in result.stdout
    assert run_record.task_count == 1
    assert len(list(project.export_directory.glob("images/*"))) == 1


def test_export_project_includes_regions_of_every_polygon_tag(mock_label_studio, tmp_path):
    mock_label_studio.project["label_config"] = """<View><Image name="image" value="$image"/>
    <PolygonLabels name="vehicles" toName="image"><Label value="Car"/></PolygonLabels>
    <PolygonLabels name="signs" toName="image"><Label value="Stop"/></PolygonLabels></View>"""
    mock_label_studio.files["a.png"] = synthetic_image.encode_image()
    result = [
        build_item("a", labels=["Stop"], from_name="signs"),
        build_item("b", labels=["Car"], from_name="vehicles"),
    ]
    mock_label_studio.add_task("/data/a.png", annotation=result)
    summary = run_export(mock_label_studio, tmp_path)
    (image,) = read_dataset(tmp_path).images
    assert [instance.label for instance in image.instances] == ["Stop", "Car"]
    assert summary.class_conflicts == []


def test_export_project_distinguishes_prompt_strokes_from_masks(mock_label_studio, tmp_path):
    mock_label_studio.project["label_config"] = """<View><Image name="image" value="$image"/>
    <BrushLabels name="mask" toName="image"><Label value="Tissue"/><Label value="Exclude"/></BrushLabels>
    <BrushLabels name="stroke" toName="image"><Label value="Include" alias="plus"/></BrushLabels></View>"""
    mock_label_studio.files["a.png"] = synthetic_image.encode_image()
    value = {"rle": encode_brush_rle(np.ones(synthetic_image.SIZE[::-1], bool))}
    result = [
        build_item(control, "brushlabels", [label], value, from_name=control)
        for control, label in [("mask", "Exclude"), ("stroke", "plus"), ("removed_control", "Include")]
    ]
    mock_label_studio.add_task("/data/a.png", annotation=result)
    run_export(mock_label_studio, tmp_path)
    assert [instance.label for instance in read_dataset(tmp_path).images[0].instances] == ["Exclude"]


def test_export_project_downloads_replaced_image_of_edited_task(mock_label_studio, tmp_path):
    add_finished_tasks(mock_label_studio, range(2))
    run_export(mock_label_studio, tmp_path)
    size = read_dataset(tmp_path).images[0].width, read_dataset(tmp_path).images[0].height
    mock_label_studio.files["0.png"] = synthetic_image.encode_image(Image.new("RGB", size))
    mock_label_studio.add_result_set(1, "annotations", {"result": [build_item("a")]})
    mock_label_studio.seen.clear()
    summary = run_export(mock_label_studio, tmp_path)
    assert list_image_requests(mock_label_studio) == ["/data/0.png"]
    assert summary.notes == {"images replaced: the file at the URL has changed": 1}
    assert read_dataset(tmp_path).images[0].path.read_bytes() == mock_label_studio.files["0.png"]


def test_export_project_keeps_attributes_boxes_and_task_data(mock_label_studio, tmp_path):
    mock_label_studio.files["a.png"] = synthetic_image.encode_image()
    result = [
        build_item("a"),
        build_item("a", "choices", ["occluded"], from_name="state"),
        build_item("b", "choices", ["night"], {"choices": []}, from_name="time"),
        build_item("c", "rectanglelabels", ["Dog"], SQUARE_BOX_VALUE),
    ]
    task_id = mock_label_studio.add_task("/data/a.png", annotation=result)
    mock_label_studio.tasks[task_id]["data"] |= {"split": "valid", "file_name": "day 1/b.png"}
    run_export(mock_label_studio, tmp_path)
    (image,) = read_dataset(tmp_path).images
    assert (image.file_name, image.split, image.attributes) == ("day 1/b.png", "val", {"time": ["night"]})
    assert [instance.attributes for instance in image.instances] == [{"state": ["occluded"]}]
    assert [instance.label for instance in image.box_instances] == ["Dog"]


def test_export_project_skips_rejected_annotation(mock_label_studio, tmp_path):
    add_finished_tasks(mock_label_studio, range(2))
    mock_label_studio.tasks[1]["annotations"][0]["last_action"] = "rejected"
    summary = run_export(mock_label_studio, tmp_path)
    assert summary.image_count == 1
    assert summary.notes == {"tasks skipped: rejected by a reviewer": 1}
