from functools import partial

import pytest
from flask import request

from ml_backend.label_studio.batch_preannotation import BatchStats
from ml_backend.label_studio.preannotation_job import run_preannotation_job
from ml_backend.projects.job_queue import JobQueue, JobRequest
from ml_backend.projects.job_runner import merge_requests
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from ml_backend.utils.progress import ignore_progress
from tests.support.model_versions import add_placeholder_update


@pytest.fixture
def run_refresh_job(mock_label_studio, pipeline, shared_pipeline_executor):
    """Return a function that runs the job on three tasks, the last of which has no image file."""
    for seed in range(3):
        mock_label_studio.add_notched_disc_task(seed, finished=False)
    del mock_label_studio.files["2.png"]
    settings = read_settings()
    project = ProjectStore(settings.store_directory, 1)
    return partial(run_preannotation_job, settings, project, pipeline.model, JobRequest(refresh=True), ignore_progress)


def test_run_preannotation_job_counts_transient_failures(mock_label_studio, run_refresh_job):
    mock_label_studio.inject_fault = lambda: ("", 503) if request.path == "/data/0.png" else None
    assert run_refresh_job() == BatchStats(written_count=1, failed_count=2, transient_failure_count=1)
    assert mock_label_studio.count_fourclick_predictions() == [0, 1, 0]

    mock_label_studio.inject_fault = lambda: None
    assert run_refresh_job() == BatchStats(written_count=1, failed_count=1)
    assert mock_label_studio.count_fourclick_predictions() == [1, 1, 0]


def test_run_preannotation_job_reports_rejected_prediction(mock_label_studio, run_refresh_job, caplog):
    def reject_first_task():
        if request.path == "/api/predictions/" and request.json["task"] == 1:
            return {"detail": "Validation error", "validation_errors": {"result": ["Unknown label"]}}, 400
        return None

    mock_label_studio.inject_fault = reject_first_task
    assert run_refresh_job() == BatchStats(written_count=1, failed_count=2)
    assert "Skipping task 1: Label Studio rejected the prediction: {'result': ['Unknown label']}" in caplog.text


def test_run_preannotation_job_queues_remaining_tasks_if_version_changes(mock_label_studio, run_refresh_job):
    project = ProjectStore(read_settings().store_directory, 1)

    def update_during_first_download():
        if request.path == "/data/0.png":
            add_placeholder_update(project, 1)

    project.directory.mkdir(parents=True)
    mock_label_studio.inject_fault = update_during_first_download
    assert run_refresh_job() == BatchStats(written_count=1)
    assert merge_requests(JobQueue(project, "preannotate").list_requests()) == JobRequest(task_ids=[2, 3])


def test_run_preannotation_job_keeps_prediction_written_during_inference(mock_label_studio, run_refresh_job):
    def predict_during_download():
        if request.path == "/data/0.png":
            mock_label_studio.add_result_set(1, "predictions", {"result": [], "model_version": "fourclick-00000000"})

    mock_label_studio.inject_fault = predict_during_download
    run_refresh_job()
    assert [item["model_version"] for item in mock_label_studio.tasks[1]["predictions"]] == [
        "other",
        "fourclick-00000000",
    ]
