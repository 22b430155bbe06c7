import json

import pytest

from ml_backend.projects.job_queue import JobQueue
from ml_backend.projects.job_runner import merge_requests
from ml_backend.projects.store import ProjectStore
from ml_backend.server import batch_request
from ml_backend.settings import MEGABYTE, read_settings

BODY_LIMIT_MB = 0.1
TASK_IDS = list(range(1, 301))


def build_task(task_id):
    """Return a task of about 1 kB, in which other objects have ids too."""
    result = [{"id": "region", "value": {"points": [[1.5, 2.5]] * 80}}]
    return {"predictions": [{"id": -1, "result": result}], "id": task_id, "data": {"id": -2, "hash": 2**70}}


def encode_body(**overrides):
    body = {"tasks": list(map(build_task, TASK_IDS)), "project": "1.17", "params": {"context": None}}
    return json.dumps(body | overrides)


def read_queued_task_ids():
    queue = JobQueue(ProjectStore(read_settings().store_directory, 1), "preannotate")
    return merge_requests(queue.list_requests()).task_ids


@pytest.fixture
def post_body(mock_label_studio, make_client):
    client = make_client(fourclick_max_body_mb=BODY_LIMIT_MB)
    return lambda body, **options: client.post("/predict", data=body, content_type="application/json", **options)


def test_predict_enqueues_every_task_of_oversized_batch(post_body):
    body = encode_body()
    assert len(body) > 2 * BODY_LIMIT_MB * MEGABYTE
    assert post_body(body).json == {"results": [[]] * len(TASK_IDS)}
    assert read_queued_task_ids() == TASK_IDS


@pytest.mark.parametrize(
    "build_body",
    [
        lambda: encode_body(params={"context": {"result": []}}),
        lambda: encode_body(tasks=[build_task(1), {"id": 2, "data": {"image": "x" * MEGABYTE}}]),
        lambda: encode_body(tasks=[{"id": 1, "data": {"image": "x" * (MEGABYTE // 8)}}]),
        lambda: encode_body()[:-20],
        lambda: "[" * MEGABYTE,
        lambda: " " * (13 * MEGABYTE),
    ],
    ids=["interactive", "oversized task", "one task", "truncated", "nested", "above batch limit"],
)
def test_predict_rejects_other_oversized_body(post_body, build_body):
    response = post_body(build_body())
    assert response.status_code == 413
    assert "FOURCLICK_MAX_BODY_MB" in response.json["error"]
    assert read_queued_task_ids() == []


def test_predict_names_timeout_setting_for_aborted_upload(post_body):
    environ = {"CONTENT_LENGTH": str(MEGABYTE), "wsgi.input_terminated": True}  # as under gunicorn
    assert "ML_CONNECTION_TIMEOUT" in post_body(encode_body(), environ_overrides=environ).json["error"]


def test_predict_limits_task_count_of_oversized_batch(post_body, monkeypatch):
    monkeypatch.setattr(batch_request, "MAX_BATCH_TASKS", 299)
    assert "at most 299 tasks" in post_body(encode_body()).json["error"]
