import pytest
from flask import request

from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import TaskQuery
from ml_backend.label_studio.labeling_config import parse_labeling_config
from ml_backend.preannotation.few_shot import fitting
from ml_backend.settings import read_settings
from tests.support.predict_requests import CONFIG
from training.continuous import sync
from training.continuous.examples import ExampleSet


@pytest.fixture
def examples():
    return ExampleSet()


@pytest.fixture
def synchronizer(mock_label_studio, examples, tmp_path):
    settings = read_settings()
    task_query = TaskQuery(LabelStudioClient(settings), 1)
    return sync.ExampleSynchronizer(settings, task_query, parse_labeling_config(CONFIG), examples, tmp_path)


def list_task_ids(examples):
    return [task_id for task_id, _ in examples.list_images()]


def test_sync_tasks_follows_edits_and_deletions(mock_label_studio, synchronizer, examples):
    edited_id, deleted_id, _ = (mock_label_studio.add_notched_disc_task(seed, finished=True) for seed in range(3))
    assert len(synchronizer.sync_tasks().unseen_images) == 3
    mock_label_studio.add_result_set(edited_id, "annotations", {"result": []})
    del mock_label_studio.tasks[deleted_id]
    mock_label_studio.fetch_counts.clear()

    result = synchronizer.sync_tasks()

    assert (result.learned_count, result.unseen_images) == (1, [])
    assert [len(image.objects) for image in synchronizer.list_labeled_images()] == [1, 0]
    assert mock_label_studio.fetch_counts.keys() == {edited_id}


def test_sync_tasks_cost_is_bounded_at_10000_tasks(mock_label_studio, synchronizer):
    newest_id = mock_label_studio.add_notched_disc_task(0, finished=True)
    for _ in range(10_000):
        newest_id = mock_label_studio.add_task("/data/0.png", annotation=[])
    result = synchronizer.sync_tasks()
    assert mock_label_studio.fetch_counts.keys() == set(range(newest_id - sync.MIN_BATCH_SIZE + 1, newest_id + 1))
    assert len(mock_label_studio.seen) == 3 + sync.MIN_BATCH_SIZE
    assert result.remaining_count == fitting.MAX_TRAINING_IMAGES - sync.MIN_BATCH_SIZE


def test_sync_tasks_finds_old_task_of_rare_class_in_bounded_steps(mock_label_studio, synchronizer, monkeypatch):
    monkeypatch.setattr(sync, "MAX_TRAINING_IMAGES", 2)
    monkeypatch.setattr(sync, "MAX_SEARCHED_TASKS", 3)
    for _ in range(3):
        mock_label_studio.add_task("/data/0.png", annotation=[])
    mock_label_studio.add_notched_disc_task(0, finished=True)
    for _ in range(2):
        mock_label_studio.add_task("/data/0.png", annotation=[])
    assert [synchronizer.sync_tasks().remaining_count for _ in range(3)] == [3, 1, 0]
    assert [len(image.objects) for image in synchronizer.list_labeled_images()] == [1, 0, 0]

    mock_label_studio.fetch_counts.clear()
    synchronizer.sync_tasks()
    assert not mock_label_studio.fetch_counts


def test_sync_tasks_keeps_old_image_of_rare_class(mock_label_studio, synchronizer, examples, monkeypatch):
    for module in (sync, fitting):
        monkeypatch.setattr(module, "MAX_TRAINING_IMAGES", 2)
    rare_id = mock_label_studio.add_notched_disc_task(0, finished=True)
    for _ in range(4):
        newest_id = mock_label_studio.add_task("/data/0.png", annotation=[])
        synchronizer.sync_tasks()
    assert list_task_ids(examples) == [rare_id, newest_id]
    assert len(examples.tasks) == 3


def test_sync_tasks_respects_split_and_exhaustive_data_fields(mock_label_studio, synchronizer):
    for seed, fields in enumerate([{"split": "test"}, {"exhaustive": False}]):
        mock_label_studio.tasks[mock_label_studio.add_notched_disc_task(seed, finished=True)]["data"] |= fields
    synchronizer.sync_tasks()
    assert [image.is_exhaustive for image in synchronizer.list_labeled_images()] == [False]


def test_sync_tasks_retries_unavailable_image(mock_label_studio, synchronizer, examples):
    task_ids = [mock_label_studio.add_notched_disc_task(seed, finished=True) for seed in range(2)]
    mock_label_studio.inject_fault = lambda: ("", 503) if request.path == "/data/0.png" else None
    assert synchronizer.sync_tasks().has_transient_failure
    assert list_task_ids(examples) == task_ids[1:]
    mock_label_studio.inject_fault = lambda: None
    synchronizer.sync_tasks()
    assert list_task_ids(examples) == task_ids
