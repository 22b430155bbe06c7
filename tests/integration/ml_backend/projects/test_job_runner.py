import threading

import psutil
import pytest

from fourclick.processes import find_free_port
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY
from ml_backend.projects.error_log import ErrorLog
from ml_backend.projects.job_history import JobHistory
from ml_backend.projects.job_queue import JobQueue, JobRequest
from ml_backend.projects.job_runner import JobRunner
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from tests.support.predict_requests import IMAGE
from tests.support.waiting import wait_until


@pytest.fixture
def project():
    return ProjectStore(read_settings().store_directory, 1)


def find_job_process():
    (process,) = (
        child
        for child in psutil.Process().children()
        if child.status() != psutil.STATUS_ZOMBIE and "fourclick.job" in child.cmdline()
    )
    return process


def test_run_next_job_backs_off_while_label_studio_is_unreachable(project):
    settings = read_settings(label_studio_url=f"http://127.0.0.1:{find_free_port()}")
    queue, error_log = JobQueue(project, "preannotate"), ErrorLog()
    queue.enqueue(JobRequest(task_ids=[1]))
    runner = JobRunner(settings, "preannotate", DEFAULT_MODEL_DIRECTORY, error_log)
    runner.run_next_job()
    runner.run_next_job()
    (error,) = error_log.list_recent()
    assert error.count == 1
    assert "will be retried" in error.text
    assert "LABEL_STUDIO_URL" in error.text
    assert len(queue.list_requests()) == 1
    assert queue.read_progress() is None
    (record,) = JobHistory(project, "preannotate").list_records()
    assert (record.result.outcome, record.attempt_count) == ("retrying", 1)


def test_run_next_job_keeps_request_of_killed_job(project, mock_label_studio):
    queue, error_log = JobQueue(project, "train"), ErrorLog()
    queue.enqueue(JobRequest())
    runner = JobRunner(read_settings(), "train", DEFAULT_MODEL_DIRECTORY, error_log)
    runner_thread = threading.Thread(target=runner.run_next_job)
    with project.get_lock("train"):  # The job blocks on this lock.
        runner_thread.start()
        wait_until(queue.read_progress)
        find_job_process().kill()
        runner_thread.join()
    assert "will be retried. The process was killed by signal 9" in error_log.list_recent()[0].text
    assert len(queue.list_requests()) == 1
    assert queue.read_progress() is None
    (record,) = JobHistory(project, "train").list_records()
    assert "killed by signal 9" in record.result.message


@pytest.fixture
def preannotation_queue(project, mock_label_studio):
    """A queued job that logs a warning and needs no inference."""
    mock_label_studio.project["label_config"] = f"<View>{IMAGE}</View>"
    queue = JobQueue(project, "preannotate")
    queue.enqueue(JobRequest(task_ids=[1]))
    return queue


def test_run_next_job_stores_warning_as_notice(project, preannotation_queue):
    error_log = ErrorLog()
    JobRunner(read_settings(), "preannotate", DEFAULT_MODEL_DIRECTORY, error_log).run_next_job()
    (record,) = JobHistory(project, "preannotate").list_records()
    assert record.result.outcome == "skipped"
    assert record.duration_seconds > 0
    assert "PolygonLabels" in record.notices[0]
    assert error_log.list_recent() == []
    assert preannotation_queue.list_requests() == []


def test_run_next_job_dequeues_request_if_history_is_not_writable(project, preannotation_queue):
    project.job_history_directory.touch()
    error_log = ErrorLog()
    JobRunner(read_settings(), "preannotate", DEFAULT_MODEL_DIRECTORY, error_log).run_next_job()
    assert "job history cannot be written" in error_log.list_recent()[0].text
    assert preannotation_queue.list_requests() == []
