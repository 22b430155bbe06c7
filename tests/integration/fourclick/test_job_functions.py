from types import SimpleNamespace
from typing import get_args

import pytest

from fourclick.job_functions import JOB_FUNCTIONS, run_job
from fourclick.label_studio.config_builder import build_labeling_config
from fourclick.processes import find_free_port
from ml_backend.errors import WeightsError
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY
from ml_backend.preannotation import detector_router
from ml_backend.projects.job_queue import JOB_NAMES, JobQueue, JobRequest, JobType
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from tests.support.model_versions import add_placeholder_update
from tests.support.synthetic_image import encode_image


def run_queued_job(job_type, project_id=1, **request_fields):
    request = JobRequest(**request_fields)
    JobQueue(ProjectStore(read_settings().store_directory, project_id), job_type).enqueue(request)
    return run_job(job_type, project_id, DEFAULT_MODEL_DIRECTORY, request.model_dump_json())


def add_task(mock_label_studio, image_state):
    host = f"http://127.0.0.1:{find_free_port()}" if image_state == "unreachable" else ""
    seed = len(mock_label_studio.tasks)
    task_id = mock_label_studio.add_notched_disc_task(seed, finished=False, host=host)
    if image_state == "missing":
        del mock_label_studio.files[f"{seed}.png"]
    return task_id


def test_every_job_type_has_name_and_function():
    assert JOB_FUNCTIONS.keys() == JOB_NAMES.keys() == set(get_args(JobType))


@pytest.mark.usefixtures("shared_pipeline_executor")
@pytest.mark.parametrize(
    ("image_states", "expected_outcome", "expected_counts"),
    [
        (["valid"], "succeeded", {"requested": 1, "pre-annotated": 1}),
        (["valid", "missing"], "partly_failed", {"requested": 2, "pre-annotated": 1, "failed": 1}),
        (["valid", "unreachable"], "retrying", {"requested": 2, "pre-annotated": 1, "failed": 1}),
        (["missing"], "failed", {"requested": 1, "failed": 1}),
        ([], "skipped", {}),
    ],
)
def test_run_job_reports_preannotation_counts(mock_label_studio, image_states, expected_outcome, expected_counts):
    result = run_queued_job("preannotate", task_ids=[add_task(mock_label_studio, state) for state in image_states])
    assert (result.outcome, result.task_counts) == (expected_outcome, expected_counts)


@pytest.mark.usefixtures("shared_pipeline_executor")
def test_run_job_counts_tasks_with_current_prediction(mock_label_studio):
    task_ids = [add_task(mock_label_studio, "valid")]
    run_queued_job("preannotate", task_ids=task_ids)
    result = run_queued_job("preannotate", task_ids=task_ids)
    assert (result.outcome, result.task_counts) == ("skipped", {"requested": 1, "already up to date": 1})


@pytest.mark.usefixtures("shared_pipeline_executor")
def test_run_job_does_not_mark_prediction_as_current_after_failed_download(mock_label_studio, pipeline, monkeypatch):
    def fail_download(*_):
        raise WeightsError("The download failed.")

    project = ProjectStore(read_settings().store_directory, 1)
    project.directory.mkdir(parents=True)
    version = add_placeholder_update(project, 0)
    empty_detector = SimpleNamespace(detect=lambda _: [], list_tiles=lambda _: [], threshold=0.5)
    monkeypatch.setattr(pipeline, "model", project.load_version(version))
    monkeypatch.setattr(detector_router, "DenseDetector", lambda *_: empty_detector)
    monkeypatch.setattr(detector_router.CocoDetector, "detect", fail_download)
    mock_label_studio.project["label_config"] = build_labeling_config(["Placeholder", "person"])
    mock_label_studio.files["scene.png"] = encode_image()
    task_id = mock_label_studio.add_task("/data/scene.png")
    predictions = mock_label_studio.tasks[task_id]["predictions"]
    for _ in range(2):
        assert run_queued_job("preannotate", task_ids=[task_id]).outcome == "retrying"
    assert [prediction["model_version"] for prediction in predictions] == [f"{version}-incomplete"]

    monkeypatch.setattr(detector_router.CocoDetector, "detect", lambda *_: [])
    assert run_queued_job("preannotate", task_ids=[task_id]).outcome == "succeeded"
    assert [prediction["model_version"] for prediction in predictions] == [version]


def test_run_job_reports_training_without_promotion(mock_label_studio):
    mock_label_studio.add_notched_disc_task(0, finished=True)
    result = run_queued_job("train")
    assert (result.outcome, result.task_counts) == ("succeeded", {"exported": 1})
    assert result.message.startswith("No new version was promoted")
    assert run_queued_job("train").outcome == "skipped"
    assert JobQueue(ProjectStore(read_settings().store_directory, 1), "detector").list_requests()


def test_run_job_does_not_retry_for_deleted_project(mock_label_studio):
    result = run_queued_job("preannotate", project_id=2)
    assert result.outcome == "failed"
    assert "no project 2" in result.message
