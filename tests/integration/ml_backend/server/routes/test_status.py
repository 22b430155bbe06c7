import re
from datetime import UTC, datetime

import pytest

from ml_backend.projects.job_history import JobHistory, JobResult
from ml_backend.projects.store import ProjectStore
from ml_backend.server.routes.status import OVERVIEW_JOB_COUNT
from ml_backend.settings import read_settings
from tests.support.model_versions import add_placeholder_version
from tests.support.predict_requests import build_click, build_polygon
from tests.support.synthetic_image import CIRCLE, RECTANGLE


@pytest.fixture
def project(mock_label_studio):
    project = ProjectStore(read_settings().store_directory, 1)
    project.update_identity("Title", mock_label_studio.project["created_at"])
    return project


def add_job(project, job_type, minute, notices=(), **result_fields):
    start_time = datetime(2030, 1, 2, 3, minute, tzinfo=UTC)
    JobHistory(project, job_type).add_attempt(f"{minute:02}", start_time, 75, JobResult(**result_fields), list(notices))


def get_sections(client, path="/status"):
    """Map the first word of each h3 heading to the text below it. The key "" holds the text before the first one."""
    html = client.get(path).text.partition("</style>")[2]
    first_text, *texts = (" ".join(re.sub("<[^>]*>", "", part).split()) for part in html.split("<h3>"))
    return {"": first_text} | dict(text.split(" ", 1) for text in texts)


@pytest.mark.parametrize(("host", "expected_status"), [("localhost", 200), ("page.example", 403)])
def test_status_without_credentials_requires_loopback_host(make_client, host, expected_status):
    assert make_client().get("/status", base_url=f"http://{host}").status_code == expected_status


def test_status_lists_stored_jobs_newest_first(project, make_client):
    add_job(project, "preannotate", 1, outcome="partly_failed", task_counts={"requested": 3, "failed": 1})
    add_job(project, "train", 2, outcome="retrying", message="No connection.")
    add_job(project, "train", 2, task_counts={"exported": 1}, message="Promoted.")
    assert get_sections(make_client(), "/status?project=1")["Jobs"] == (
        "2030-01-02 03:02 Training succeeded (1 min 15 s, attempt 2) 1 task exported. Promoted. "
        "2030-01-02 03:01 Pre-annotation partly failed (1 min 15 s) 3 tasks requested, 1 failed."
    )


@pytest.mark.parametrize(("path", "expected_count"), [("/status", OVERVIEW_JOB_COUNT), ("/status?project=1", 8)])
def test_status_limits_jobs_per_type_in_overview(project, make_client, path, expected_count):
    add_job(project, "train", 0)
    for minute in range(1, 9):
        add_job(project, "preannotate", minute)
    jobs_text = get_sections(make_client(), path)["Jobs"]
    assert jobs_text.count("Pre-annotation succeeded") == expected_count
    assert "Training succeeded" in jobs_text


def test_status_separates_notices_from_errors(project, make_client):
    for minute in (1, 2):
        add_job(project, "preannotate", minute, notices=["Unsupported class <b>."])
    client = make_client()
    client.post("/setup", json={"project": "1.17", "schema": "<View"})
    sections = get_sections(client)
    assert sections["Notices"] == "2030-01-02 03:02 Pre-annotation: Unsupported class &lt;b&gt;. (2 times)"
    assert "/setup" in sections["Errors"]
    assert "Unsupported class" not in sections["Errors"]


def test_status_of_one_project_omits_errors_of_other_projects(project, make_client):
    client = make_client()
    client.post("/setup", json={"project": "2.17", "schema": "<View"})
    assert "/setup" in client.get("/status").text
    assert "/setup" not in client.get("/status?project=1").text


@pytest.mark.parametrize(
    ("task_count", "section", "expected_text"),
    [
        (1, "", "1 finished task."),
        (2, "", "2 finished tasks."),
        (1, "Notices", "1 task was submitted with leftover clicks"),
        (2, "Notices", "2 tasks were submitted with leftover clicks"),
        (1, "Annotation", "(1 recent task) Median time: 12 s per task, 6.0 s per object (1 timed task)."),
        (2, "Annotation", "(2 recent tasks) Median time: 12 s per task, 6.0 s per object (2 timed tasks)."),
    ],
)
def test_status_shows_annotation_stats(project, mock_label_studio, make_client, task_count, section, expected_text):
    result = [build_polygon(RECTANGLE), build_polygon(CIRCLE), build_click((5, 5))]
    for _ in range(task_count):
        task_id = mock_label_studio.add_task("a.png")
        mock_label_studio.add_result_set(task_id, "annotations", {"result": result, "lead_time": 12})
    assert expected_text in get_sections(make_client())[section]


def test_status_shows_jobs_and_gate_results_during_label_studio_outage(project, mock_label_studio, make_client):
    add_job(project, "train", 1)
    add_placeholder_version(project, 1)
    mock_label_studio.inject_fault = lambda: ("<html>", 502)
    sections = get_sections(make_client())
    assert "HTTP 502" in sections[""]
    assert "Training succeeded" in sections["Jobs"]
    assert "20 tasks Segmenter promoted. Test reason." in sections["Gate"]
