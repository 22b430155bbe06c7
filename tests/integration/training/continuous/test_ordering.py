"""Active learning against the mock Label Studio. An image's red value selects its synthetic regions."""

import pytest
from PIL import Image

from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import TaskQuery
from ml_backend.label_studio.converters.predictions import DEQUEUED_VERSION, QUEUED_VERSION
from ml_backend.label_studio.schemas import UNCERTAINTY_SAMPLING
from ml_backend.label_studio.task_queue import fetch_queued_tasks
from ml_backend.preannotation.detector_router import DetectorRouter
from ml_backend.projects.schemas import ProjectOptions
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from ml_backend.utils.progress import ignore_progress
from tests.support import scattered_shapes
from tests.support.image_regions import build_regions
from tests.support.synthetic_image import encode_image
from training.continuous import candidates, ordering


@pytest.fixture
def project(mock_label_studio, monkeypatch):
    monkeypatch.setattr(ordering, "get_feature_extractor", lambda _: None)
    monkeypatch.setattr(ordering, "extract_regions", lambda _, image: build_regions(int(image.pixels[0, 0, 0])))
    mock_label_studio.project |= {
        "label_config": scattered_shapes.build_config(["disc"]),
        "sampling": UNCERTAINTY_SAMPLING,
    }
    for appearance in range(5):
        mock_label_studio.files[f"{appearance}.png"] = encode_image(Image.new("RGB", (8, 8), (appearance, 0, 0)))
    project = ProjectStore(read_settings().store_directory, 1)
    with project.edit_record() as record:
        record.options = ProjectOptions(active_learning=True)
    return project


@pytest.fixture
def add_tasks(mock_label_studio):
    return lambda *appearances: [mock_label_studio.add_task(f"/data/{index}.png") for index in appearances]


@pytest.fixture
def update_order(project, pipeline):
    """Return a function that updates the order, and returns the ids of the queue."""

    def run_orderer(should_stop=False):
        settings = read_settings()
        router = DetectorRouter(pipeline)
        ordering.TaskOrderer(settings, project, router, lambda: should_stop, ignore_progress).update_order()
        return [task.id for task in fetch_queued_tasks(TaskQuery(LabelStudioClient(settings), 1))]

    return run_orderer


def test_update_order_queues_diverse_tasks_without_labels(mock_label_studio, add_tasks, update_order):
    add_tasks(0, 0, 0, 0, 0, 0, 1, 1, 2)
    first_images = [mock_label_studio.tasks[task_id]["data"]["image"] for task_id in update_order()[:3]]
    assert first_images == ["/data/0.png", "/data/1.png", "/data/2.png"]
    assert mock_label_studio.project["model_version"] == QUEUED_VERSION


def test_update_order_keeps_open_task_and_dequeues_skipped_task(mock_label_studio, add_tasks, update_order):
    add_tasks(0, 0, 1, 1, 2, 3, 4)
    skipped_id, open_id, *_ = update_order()
    mock_label_studio.add_result_set(skipped_id, "annotations", {"result": [], "was_cancelled": True})
    assert update_order()[0] == open_id
    assert [item["model_version"] for item in mock_label_studio.tasks[skipped_id]["predictions"]] == [DEQUEUED_VERSION]


def test_update_order_copies_preannotation_and_its_score(mock_label_studio, add_tasks, update_order):
    (task_id,) = add_tasks(0)
    fields = {"result": [{"id": "a", "type": "polygonlabels"}], "score": 0.83}
    mock_label_studio.add_result_set(task_id, "predictions", fields | {"model_version": "fourclick-00000000"})
    update_order()
    _, entry = mock_label_studio.tasks[task_id]["predictions"]
    assert {name: entry[name] for name in fields} == fields


def test_update_order_queues_more_tasks_than_members(mock_label_studio, add_tasks, update_order):
    add_tasks(*[0] * 33)
    mock_label_studio.member_count = 10
    assert len(update_order()) == 15 + ordering.RESERVE_TASK_COUNT


def test_update_order_queues_tasks_although_another_update_waits(add_tasks, update_order):
    task_ids = add_tasks(0, 1)
    assert sorted(update_order(should_stop=True)) == task_ids


def test_update_order_skips_unreadable_image(add_tasks, update_order, caplog):
    readable_id, missing_id = add_tasks(0, 9)
    assert update_order() == [readable_id]
    assert f"Task {missing_id} is not ordered" in caplog.text


def test_update_order_encodes_corrupt_cache_file_again(project, add_tasks, update_order):
    task_ids = add_tasks(0)
    update_order()
    (path,) = (project.detector_directory / "regions").iterdir()
    path.write_bytes(b"corrupt")
    assert update_order() == task_ids


def test_update_order_cost_is_bounded_at_10000_tasks(mock_label_studio, project, add_tasks, update_order, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_CANDIDATES", 12)
    monkeypatch.setattr(ordering, "RESERVE_TASK_COUNT", 2)
    add_tasks(*[0] * 10_000)
    update_order()
    mock_label_studio.seen.clear()
    mock_label_studio.fetch_counts.clear()
    update_order()
    assert len(list((project.detector_directory / "regions").iterdir())) == 12
    assert len(mock_label_studio.fetch_counts) <= 12 + candidates.REPLACED_CANDIDATE_COUNT
    assert len(mock_label_studio.seen) < 60
