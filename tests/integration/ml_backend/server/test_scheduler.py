import pytest

from ml_backend.label_studio.preannotation_job import run_preannotation_job
from ml_backend.projects.job_queue import JobQueue, JobRequest
from ml_backend.projects.schemas import ProjectOptions
from ml_backend.server import scheduler
from ml_backend.server.context import AppContext
from ml_backend.server.routes.label_studio import LabelStudioRoutes
from ml_backend.settings import read_settings
from ml_backend.utils.progress import ignore_progress
from tests.support.model_versions import add_placeholder_update


@pytest.fixture
def context(mock_label_studio, pipeline):
    return AppContext.create(read_settings(), pipeline)


@pytest.fixture
def project(context):
    project = context.get_project(1)
    set_options(project)
    return project


@pytest.fixture
def poll_projects(context, project, monkeypatch):
    """A function that polls the project on every call."""
    monkeypatch.setattr(scheduler, "POLL_SECONDS", 0)
    return LabelStudioRoutes(context).scheduler.poll_projects


def set_options(project, **options):
    with project.edit_record() as record:
        record.options = ProjectOptions(**options)


def read_requests(project, job_type):
    return [JobRequest.model_validate_json(path.read_bytes()) for path in JobQueue(project, job_type).list_requests()]


def test_poll_projects_enqueues_one_training_job_after_20_tasks(mock_label_studio, project, poll_projects):
    request_counts = []
    for _ in range(25):
        mock_label_studio.add_task("a.png", annotation=[])
        poll_projects()
        request_counts.append(len(read_requests(project, "train")))
    assert request_counts == [0] * 19 + [1] * 6


def test_poll_projects_enqueues_detector_update_for_each_label_change(mock_label_studio, project, poll_projects):
    set_options(project, preannotate=True)
    task_id = mock_label_studio.add_task("a.png")
    changes = [
        (lambda: None, 1),  # The first update prepares the networks.
        (lambda: mock_label_studio.add_task("b.png"), 1),
        (lambda: mock_label_studio.add_result_set(task_id, "annotations", {"result": []}), 2),
        (lambda: None, 2),
        (lambda: mock_label_studio.add_result_set(task_id, "annotations", {"result": []}), 3),
        (lambda: mock_label_studio.tasks.pop(task_id), 4),
    ]
    for apply_change, expected_request_count in changes:
        apply_change()
        poll_projects()
        assert len(read_requests(project, "detector")) == expected_request_count


def test_poll_projects_enqueues_no_detector_update_without_preannotation(mock_label_studio, project, poll_projects):
    mock_label_studio.add_task("a.png", annotation=[])
    poll_projects()
    assert not read_requests(project, "detector")


def test_poll_projects_refreshes_all_tasks_when_finished_count_doubles(mock_label_studio, project, poll_projects):
    set_options(project, preannotate=True)
    refresh_counts = []
    task_ids = [mock_label_studio.add_task("a.png") for _ in range(8)]
    for task_id in task_ids:
        mock_label_studio.add_result_set(task_id, "annotations", {"result": []})
        add_placeholder_update(project, task_id)
        poll_projects()
        refresh_counts.append(len(read_requests(project, "preannotate")))
    assert refresh_counts == [1, 2, 2, 3, 3, 3, 3, 4]


@pytest.mark.parametrize("response", [("404 page not found", 404), ("<html>", 502), ({"detail": "Expired."}, 401)])
def test_poll_projects_resumes_after_outage(mock_label_studio, context, project, poll_projects, response):
    mock_label_studio.inject_fault = lambda: response
    poll_projects()
    assert "Polling for new tasks failed" in context.error_log.list_recent()[0].text
    mock_label_studio.inject_fault = lambda: None
    for _ in range(20):
        mock_label_studio.add_task("a.png", annotation=[])
    poll_projects()
    assert len(read_requests(project, "train")) == 1


def test_polling_and_status_page_cost_is_independent_of_task_count(mock_label_studio, context, project, make_client):
    set_options(project, preannotate=True, train_every=100_000)
    request_and_task_counts = []
    for task_count in (100, 10_000):
        while len(mock_label_studio.tasks) < task_count:
            mock_label_studio.add_task("a.png", annotation=[])
        mock_label_studio.seen.clear()
        mock_label_studio.fetch_counts.clear()
        LabelStudioRoutes(context).scheduler.poll_projects()
        assert mock_label_studio.project["title"] in make_client().get("/status").text
        request_and_task_counts.append((len(mock_label_studio.seen), mock_label_studio.fetch_counts.total()))
    assert request_and_task_counts[0] == request_and_task_counts[1]


@pytest.mark.usefixtures("shared_pipeline_executor")
def test_poll_projects_restricts_refresh_to_new_tasks(mock_label_studio, context, project, poll_projects, pipeline):
    set_options(project, preannotate=True)
    for _ in range(300):
        mock_label_studio.add_task("a.png")
    poll_projects()
    new_task_id = mock_label_studio.add_notched_disc_task(0, finished=False)
    poll_projects()
    poll_projects()
    full_request, incremental_request = read_requests(project, "preannotate")
    run_preannotation_job(context.settings, project, pipeline.model, incremental_request, ignore_progress)
    assert full_request == JobRequest(refresh=True)
    assert mock_label_studio.fetch_counts.keys() == {new_task_id}
    assert mock_label_studio.count_fourclick_predictions()[-1] == 1


def test_poll_projects_updates_task_queue_after_skip(mock_label_studio, project, poll_projects):
    set_options(project, active_learning=True, train_every=0)
    mock_label_studio.project["sampling"] = "Uncertainty sampling"
    task_id = mock_label_studio.add_task("a.png")
    poll_projects()
    poll_projects()
    assert len(read_requests(project, "detector")) == 1
    mock_label_studio.add_result_set(task_id, "annotations", {"result": [], "was_cancelled": True})
    poll_projects()
    assert len(read_requests(project, "detector")) == 2


@pytest.mark.parametrize(
    ("stored_state", "newly_finished_count", "expected_request_count"),
    [
        ({}, 0, 1),
        ({}, 249, 1),
        ({}, 250, 2),
        ({"version": "fourclick-00000000"}, 0, 2),
        ({"classes": ["Other"]}, 0, 2),
        ({"active_learning": True}, 0, 2),
    ],
)
def test_poll_projects_repeats_full_refresh_only_if_state_changed(
    mock_label_studio, project, poll_projects, stored_state, newly_finished_count, expected_request_count
):
    set_options(project, preannotate=True, train_every=0)
    task_ids = [mock_label_studio.add_task("a.png") for _ in range(newly_finished_count)]
    poll_projects()
    with project.edit_record() as record:
        record.refresh_state = record.refresh_state.model_copy(update=stored_state)
    for task_id in task_ids:
        mock_label_studio.add_result_set(task_id, "annotations", {"result": []})
    poll_projects()
    assert read_requests(project, "preannotate") == [JobRequest(refresh=True)] * expected_request_count
