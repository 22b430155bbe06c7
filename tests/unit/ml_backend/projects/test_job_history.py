from datetime import UTC, datetime

import pytest

from ml_backend.projects import job_history
from ml_backend.projects.job_history import JobHistory, JobResult
from ml_backend.projects.store import ProjectStore


@pytest.fixture
def project(tmp_path):
    return ProjectStore(tmp_path, 1)


def add_attempt(history, job_id, outcome="succeeded"):
    history.add_attempt(job_id, datetime.now(UTC), 1.5, JobResult(outcome=outcome, message=job_id), [])


def list_job_ids(history):
    return [record.result.message for record in history.list_records()]


def test_add_attempt_replaces_earlier_attempt_of_same_job(project):
    history = JobHistory(project, "train")
    for outcome in ("retrying", "retrying", "succeeded"):
        add_attempt(history, "1", outcome)
    assert [(record.attempt_count, record.result.outcome) for record in history.list_records()] == [(3, "succeeded")]


def test_add_attempt_prunes_each_job_type_separately(project, monkeypatch):
    monkeypatch.setattr(job_history, "MAX_STORED_JOBS", 2)
    training_history, preannotation_history = JobHistory(project, "train"), JobHistory(project, "preannotate")
    add_attempt(training_history, "1")
    for job_id in "234":
        add_attempt(preannotation_history, job_id)
    assert list_job_ids(training_history) == ["1"]
    assert list_job_ids(preannotation_history) == ["4", "3"]


@pytest.mark.parametrize("content", ["{", '{"format": 2}'])
def test_list_records_skips_invalid_file(project, content):
    history = JobHistory(project, "train")
    add_attempt(history, "1")
    (project.job_history_directory / "train" / "2.json").write_text(content)
    assert list_job_ids(history) == ["1"]


def test_update_identity_archives_history_of_project_with_reused_id(project):
    history = JobHistory(project, "train")
    project.update_identity("Old", "2026")
    add_attempt(history, "1")
    project.update_identity("New", "2027")
    assert history.list_records() == []
    assert list(project.directory.glob("former-*/jobs/train/1.json"))
