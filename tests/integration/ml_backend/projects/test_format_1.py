"""Compatibility with a MODEL_DIR that fourclick 0.3.2 wrote. Do not regenerate `format_1_model_directory`.

The fixture omits each version's `model.safetensors`, so the tests supply one and substitute its hash.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from ml_backend.projects.job_queue import JobProgress, JobQueue, JobRequest
from ml_backend.projects.job_runner import merge_requests
from ml_backend.projects.model_registry import load_active_model
from ml_backend.projects.schemas import GateResult, ProjectOptions, RefreshState
from ml_backend.projects.store import list_projects
from ml_backend.settings import read_settings
from tests.support.format1_checkpoints import serialize_format1_segmenter
from tests.support.predict_requests import build_extreme_clicks, build_predict_request
from tests.support.synthetic_image import ELLIPSE, parse_polygon, polygon_iou

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1_model_directory")
STORED_SHA256 = "d6f484a6488801f6277e877bb982f76b34d6ea204e31c5058b37dfd92f48cca9"
SHA256 = hashlib.sha256(serialize_format1_segmenter()).hexdigest()
ACTIVE_VERSION = f"fourclick-{SHA256[:8]}"
REJECTED_VERSION = f"{ACTIVE_VERSION}-730f9ab3"


def substitute_hash(text):
    return text.replace(STORED_SHA256, SHA256).replace(STORED_SHA256[:8], SHA256[:8])


@pytest.fixture
def project():
    store_directory = read_settings().store_directory
    shutil.copytree(FIXTURE_DIRECTORY, store_directory, dirs_exist_ok=True)
    for path in (*store_directory.rglob("project.json"), *store_directory.rglob("model.json")):
        path.write_bytes(substitute_hash(path.read_bytes().decode()).encode())
    for version_directory in list(store_directory.glob("projects/*/versions/*")):
        (version_directory / "model.safetensors").write_bytes(serialize_format1_segmenter())
        version_directory.rename(version_directory.with_name(substitute_hash(version_directory.name)))
    (project,) = list_projects(store_directory)
    return project


def test_read_record_reads_project_state(project):
    record = project.read_record()
    assert (record.title, record.created_at) == ("Straße <cars>", "2026-12-01T09:30:00.000000Z")
    assert record.options == ProjectOptions(
        train_every=50, group_field="video", preannotate=True, active_learning=True, threshold=0.35
    )
    assert record.history == ["base", ACTIVE_VERSION]
    assert record.consumed_task_count == 40
    assert record.refresh_state == RefreshState(
        version=ACTIVE_VERSION, classes=["Car"], newest_task_id=310, finished_task_count=42, active_learning=True
    )


def test_read_record_reads_training_runs(project):
    runs = project.read_record().runs
    assert [(run.task_count, run.version, run.was_promoted) for run in runs] == [
        (20, ACTIVE_VERSION, True),
        (40, REJECTED_VERSION, False),
    ]
    assert runs[0].input_fingerprint == f"3f9a-0-None-10-{ACTIVE_VERSION}"
    assert runs[0].gate_results[0] == GateResult(
        component="model", passed=True, reason="IoU 91.0, against 89.5.", active_score=0.895, candidate_score=0.91
    )


def test_edit_record_writes_same_keys_and_values(project):
    record_path = project.directory / "project.json"
    original_document = json.loads(record_path.read_bytes())
    with project.edit_record() as record:
        record.title = "Renamed"
    assert json.loads(record_path.read_bytes()) == original_document | {"title": "Renamed"}


def test_load_version_keeps_version_names(project):
    versions = [project.load_version(version).version for version in project.list_versions()]
    assert versions == [ACTIVE_VERSION, REJECTED_VERSION]
    assert load_active_model(project, None).directory == project.get_version_directory(ACTIVE_VERSION)


@pytest.mark.parametrize(
    ("job_type", "expected_request"),
    [("train", JobRequest()), ("preannotate", JobRequest(task_ids=[5, 12], refresh=True, after_task_id=300))],
)
def test_merge_requests_reads_queued_requests(project, job_type, expected_request):
    assert merge_requests(JobQueue(project, job_type).list_requests()) == expected_request


@pytest.mark.parametrize("job_type", ["train", "preannotate"])
def test_enqueue_writes_identical_request(project, job_type):
    queue = JobQueue(project, job_type)
    original_paths = queue.list_requests()
    original_contents = [path.read_bytes() for path in original_paths]
    for content in original_contents:
        queue.enqueue(JobRequest.model_validate_json(content))
    assert [path.read_bytes() for path in queue.list_requests() if path not in original_paths] == original_contents


def test_progress_file_round_trips(project):
    queue = JobQueue(project, "train")
    original_content = (queue.directory / "progress").read_bytes()
    assert queue.read_progress() == JobProgress(stage="Training the detector", fraction=0.25)
    queue.write_progress("Training the detector", 0.25)
    assert (queue.directory / "progress").read_bytes() == original_content


def test_predict_serves_promoted_version(project, make_client, image_server):
    project.promote_version(REJECTED_VERSION)
    body = build_predict_request(f"{image_server.url}/scene.png", build_extreme_clicks(ELLIPSE)) | {"project": "7.1"}
    (prediction,) = make_client().post("/predict", json=body).json["results"]
    assert prediction["model_version"] == REJECTED_VERSION
    assert polygon_iou(parse_polygon(prediction["result"][0]), ELLIPSE) > 0.97


@pytest.mark.parametrize(
    "expected_text",
    ["Straße &lt;cars&gt;", "IoU 91.0, against 89.5.", "Training the detector", "Pre-annotation is queued"],
)
def test_status_page_shows_stored_state(project, make_client, expected_text):
    assert expected_text in make_client().get("/status").text
