"""Automatic retraining against a real Label Studio: train, promote, pre-annotate and roll back."""

import hashlib
import os
from pathlib import Path

import pytest
from PIL import Image

from fourclick.processes import find_free_port, start_backend
from ml_backend.label_studio.client.tasks import TaskQuery, fetch_project
from ml_backend.label_studio.converters.predictions import QUEUED_VERSION
from ml_backend.label_studio.task_queue import fetch_queued_tasks
from ml_backend.projects.job_queue import JobQueue
from ml_backend.projects.schemas import split_version
from ml_backend.projects.store import ProjectStore
from tests.support import notched_discs
from tests.support.e2e import CREDENTIALS
from tests.support.label_studio_project import LabelStudioProject, build_manual_polygon
from tests.support.predict_requests import build_click
from tests.support.synthetic_image import encode_image, parse_polygon, polygon_iou
from tests.support.waiting import wait_until
from training.datasets.splits import is_holdout_group

PROJECT_TITLE = "<script>document.title='x'</script>"
HOLDOUT_TASK_COUNT = 5
TRAIN_EVERY = 14
PROBE_SEED = 28


@pytest.fixture
def training_backend(running_stack, tmp_path, pytestconfig):
    """The environment and URL of a second backend, whose jobs use the schedule of tests/support/fast_training.py."""
    python_path = [pytestconfig.rootpath / "tests" / "support" / "fast_training_site", pytestconfig.rootpath]
    environment = running_stack[0] | {
        "MODEL_DIR": str(tmp_path / "models"),
        "FOURCLICK_TRAIN_MINUTES": "30",  # never reached: the step count ends the run
        "PYTHONPATH": os.pathsep.join(map(str, python_path)),
    }
    with start_backend(tmp_path, find_free_port(), environment) as backend:
        backend.wait_until_healthy()
        yield environment, backend.url


def get_disc_polygon(seed):
    return notched_discs.generate_notched_disc(seed)[1]


def select_annotated_seeds():
    """Return TRAIN_EVERY seeds, of which the export puts the last HOLDOUT_TASK_COUNT into the hold-out."""
    seeds_by_side = {False: [], True: []}
    for seed in range(100, 200):
        content = encode_image(Image.fromarray(notched_discs.generate_notched_disc(seed)[0]))
        seeds_by_side[is_holdout_group(hashlib.sha256(content).hexdigest())].append(seed)
    return seeds_by_side[False][: TRAIN_EVERY - HOLDOUT_TASK_COUNT] + seeds_by_side[True][:HOLDOUT_TASK_COUNT]


def compute_result_iou(result_items, expected_polygon):
    return polygon_iou(parse_polygon(result_items[0], notched_discs.SIZE), expected_polygon)


def test_backend_retrains_promotes_preannotates_and_rolls_back(connector, training_backend, run_stack_cli, browser):
    environment, backend_url = training_backend
    project = LabelStudioProject(connector, notched_discs.LABEL, PROJECT_TITLE)
    store = ProjectStore(Path(environment["MODEL_DIR"]), project.id)
    training_queue = JobQueue(store, "train")

    def run_command(*arguments):
        exit_code, output = run_stack_cli(*arguments, "--project", project.id, **environment)
        assert exit_code == 0, output

    def annotate_manually(index):
        result_item = build_manual_polygon(get_disc_polygon(seeds[index]), notched_discs.LABEL)
        return project.create_annotation(task_ids[index], [result_item])

    def read_status_page(screenshot_name):
        page.goto(f"{backend_url}/status?project={project.id}")
        if screenshot_directory := os.environ.get("FOURCLICK_SCREENSHOTS"):
            page.screenshot(path=f"{screenshot_directory}/status-{screenshot_name}.png")
        return page.locator(f"#project-{project.id}").inner_text()

    credentials = {"username": CREDENTIALS["BASIC_AUTH_USER"], "password": CREDENTIALS["BASIC_AUTH_PASS"]}
    page = browser.new_context(http_credentials=credentials, viewport={"width": 1100, "height": 900}).new_page()
    connect_arguments = ("connect", "--backend-url", backend_url, "--yes", "--train-every", TRAIN_EVERY)
    run_command(*connect_arguments)
    seeds = select_annotated_seeds()
    *task_ids, probe_task_id = project.upload_notched_discs([*seeds, PROBE_SEED])
    project.upload_notched_discs(range(40, 42))
    expected_polygon = get_disc_polygon(PROBE_SEED)
    initial_response = project.predict_notched_disc(probe_task_id, expected_polygon)

    # One task short of TRAIN_EVERY, no training job is enqueued. The first annotation contains a stray click.
    predicted_items = project.predict_notched_disc(task_ids[0], get_disc_polygon(seeds[0]))["result"]
    project.create_annotation(task_ids[0], [*predicted_items, build_click((9, 9), label=None)])
    annotation_ids = [annotate_manually(index) for index in range(1, TRAIN_EVERY - 1)]
    run_command(*connect_arguments, "--active-learning")
    project.client.request_json("PATCH", f"api/annotations/{annotation_ids[-1]}/", json={"lead_time": 1})
    wait_until(lambda: store.read_record().refresh_state)  # set by the poll that this webhook event triggers
    assert not training_queue.list_requests()

    # The next task starts training, during which the default model still serves.
    annotate_manually(TRAIN_EVERY - 1)
    wait_until(training_queue.read_progress)
    assert "Training is running" in read_status_page("running")
    concurrent_response = project.predict_notched_disc(probe_task_id, expected_polygon)
    assert concurrent_response["result"][0]["value"]["points"] == initial_response["result"][0]["value"]["points"]
    (run,) = wait_until(lambda: store.read_record().runs, 600)
    assert run.was_promoted, run.summary

    # Detector updates run independently, and keep the new segmenter.
    wait_until(lambda: not JobQueue(store, "detector").list_requests(), 600)
    version = store.read_record().active_version
    assert split_version(version)[0] == split_version(run.version)[0]
    retrained_response = project.predict_notched_disc(probe_task_id, expected_polygon)
    assert retrained_response["model_version"] == project.backend["model_version"] == version
    initial_iou = compute_result_iou(initial_response["result"], expected_polygon)
    assert compute_result_iou(retrained_response["result"], expected_polygon) > initial_iou + 0.03

    # Active learning queues the open tasks, with their predictions.
    wait_until(lambda: fetch_project(project.client, project.id).model_version == QUEUED_VERSION, 300)
    queued_tasks = fetch_queued_tasks(TaskQuery(project.client, project.id))
    assert len(queued_tasks) == 3
    probe_task = next(task for task in queued_tasks if task.id == probe_task_id)
    (entry,) = (item for item in probe_task.predictions if item.model_version == QUEUED_VERSION)
    assert compute_result_iou(entry.result, expected_polygon) > 0.7
    next_task = project.client.request_json("GET", f"api/projects/{project.id}/next")
    assert next_task["id"] == queued_tasks[0].id
    assert next_task["predictions"][0]["score"] > 0.5

    # A refresh gives every open task a prediction of the new version.
    def list_current_predictions():
        open_tasks = [task for task in project.list_tasks() if not task.annotations]
        return [item for task in open_tasks for item in task.predictions if item.model_version == version]

    wait_until(lambda: len(list_current_predictions()) == 3, 300)
    assert compute_result_iou(list_current_predictions()[0].result, expected_polygon) > 0.7

    status_text = read_status_page("done")
    for expected_text in (PROJECT_TITLE, notched_discs.LABEL, version, "Segmenter promoted", f"task {task_ids[0]}"):
        assert expected_text in status_text
    assert page.title() == "fourclick status"
    assert page.locator("script").count() == 0
    assert page.locator("circle").count() == 2
    page.context.close()

    # Training requests without new annotations add no run.
    run_command(*connect_arguments, "--no-active-learning")
    for _ in range(3):
        project.client.request_json("POST", f"api/ml/{project.backend['id']}/train", json={})
    wait_until(lambda: not training_queue.list_requests())
    assert len(store.read_record().runs) == 1

    run_command("models", "rollback")
    restored_response = project.predict_notched_disc(probe_task_id, expected_polygon)
    assert split_version(restored_response["model_version"])[0] == split_version(initial_response["model_version"])[0]
