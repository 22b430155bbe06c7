import itertools
from unittest.mock import patch

import pytest
from hypothesis import given, settings

from ml_backend.projects.job_queue import JobQueue
from ml_backend.projects.store import ProjectStore
from ml_backend.server.routes import label_studio
from ml_backend.settings import read_settings
from tests.support.json_mutation import mutated_json
from tests.support.predict_requests import (
    IMAGE,
    build_click,
    build_extreme_clicks,
    build_polygon,
    build_predict_request,
    build_stroke,
    build_touch,
)
from tests.support.synthetic_image import ELLIPSE, RECTANGLE
from tests.support.waiting import wait_until

START_TRAINING = {"action": "START_TRAINING", "project": {"id": 1}}
PROJECT_UPDATED = {"action": "PROJECT_UPDATED", "project": {"id": 1}}


def count_requests(job_type):
    return len(JobQueue(ProjectStore(read_settings().store_directory, 1), job_type).list_requests())


def test_setup_accepts_config_without_tools(make_client, pipeline):
    response = make_client().post("/setup", json={"schema": "<View></View>"})
    assert response.json == {"model_version": pipeline.model.version}


def test_versions_lists_base_model(make_client, pipeline):
    assert make_client().get("/versions").json == {"versions": [pipeline.model.version]}


@pytest.mark.parametrize(
    ("path", "body", "expected_request_count"),
    [("/webhook", START_TRAINING, 1), ("/webhook", PROJECT_UPDATED, 0), ("/train", {"project": "1.17"}, 1)],
)
def test_training_routes_enqueue_without_api_call(mock_label_studio, make_client, path, body, expected_request_count):
    assert make_client().post(path, json=body).status_code == 200
    assert count_requests("train") == expected_request_count
    assert not mock_label_studio.seen


@pytest.mark.parametrize("body", [START_TRAINING, PROJECT_UPDATED])
def test_webhook_parses_body_once(mock_label_studio, make_client, body):
    with patch.object(label_studio, "parse_request_body", wraps=label_studio.parse_request_body) as parse_request_body:
        assert make_client().post("/webhook", json=body).status_code == 200
    assert parse_request_body.call_count == 1


def test_webhook_requires_label_studio_url_for_training(make_client):
    assert "LABEL_STUDIO_URL" in make_client().post("/webhook", json=START_TRAINING).json["error"]


def test_predict_enqueues_one_request_for_many_tasks(mock_label_studio, make_client):
    tasks = [{"id": task_id, "data": {}} for task_id in range(2000)]
    response = make_client().post("/predict", json=build_predict_request("a.png", None) | {"tasks": tasks})
    assert response.json == {"results": [[]] * 2000}
    assert count_requests("preannotate") == 1


def test_predict_without_context_returns_no_prediction_and_prefetches_image(make_client, image_server):
    client, image_url = make_client(), f"{image_server.url}/scene.png"
    response = client.post("/predict", json=build_predict_request(f"{image_server.url}/slow", None))
    assert response.json == {"results": [[]]}
    client.post("/predict", json=build_predict_request(image_url, None))
    wait_until(lambda: ("/scene.png", None) in image_server.seen, timeout_seconds=30)
    response = client.post("/predict", json=build_predict_request(image_url, build_extreme_clicks(ELLIPSE)))
    assert response.json["results"][0]["result"]
    assert image_server.seen.count(("/scene.png", None)) == 1


@pytest.mark.parametrize(
    ("overrides", "expected_status", "expected_message"),
    [
        ({"clicks": [build_click((2000, 10))]}, 400, "outside the image"),
        ({"clicks": [build_click((10, 10)) for _ in range(257)]}, 413, "at most 256"),
        ({"clicks": [build_click((180, 170), label="Fish")]}, 400, "'Fish' is not among"),
        ({"clicks": [build_click((10, 10), original_width=600, original_height=900)]}, 400, "EXIF"),
        ({"config": "<View"}, 400, "not well-formed"),
        ({"config": '<!DOCTYPE a [<!ENTITY b "c">]><View/>'}, 400, "not well-formed"),
        ({"config": f"<View>{IMAGE}</View>"}, 400, "no PolygonLabels"),
        ({"data": {}}, 400, "no image URL under 'image'"),
        ({"data": {"image": "/data/upload/1/a.png"}}, 400, "LABEL_STUDIO_URL"),
        ({"padding": "x" * 2**20}, 413, "FOURCLICK_MAX_BODY_MB"),
    ],
)
def test_predict_rejects_invalid_input(make_client, image_server, overrides, expected_status, expected_message):
    arguments = {"clicks": [build_click((180, 170))]} | overrides
    body = build_predict_request(f"{image_server.url}/scene.png", **arguments)
    response = make_client(fourclick_max_body_mb=1).post("/predict", json=body)
    assert response.status_code == expected_status
    assert expected_message in response.json["error"]


def test_predict_never_returns_server_error_for_mutated_request(make_client, image_server):
    provenance = {"model": "m", "clicks": 4, "window": [580, 30, 300, 220]}
    draft = [
        build_polygon(RECTANGLE, meta={"fourclick": provenance}),
        build_stroke("Exclude", build_touch([(630, 70), (640, 80)])),
    ]
    clicks = [build_click((700, 100), positive=False)]
    valid_body = build_predict_request(f"{image_server.url}/scene.png", clicks, draft=draft)
    client, project_ids = make_client(), itertools.count(2)

    @settings(max_examples=250)
    @given(mutated_json(valid_body))
    def check_response(body):
        if body["project"] == valid_body["project"]:
            body["project"] = next(project_ids)  # The response history is per project, so examples are independent.
        assert client.post("/predict", json=body).status_code in (200, 400, 413)

    check_response()
