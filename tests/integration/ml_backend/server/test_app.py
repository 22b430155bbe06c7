import io
import json

import pytest

USER, PASSWORD = "team", "pässword"


@pytest.mark.parametrize(
    ("method", "path", "body", "requires_credentials"),
    [
        ("GET", "/health", None, False),
        ("POST", "/webhook", {"action": "ANNOTATION_CREATED"}, False),
        ("POST", "/webhook", {"action": "START_TRAINING"}, True),
        ("POST", "/setup", {}, True),
        ("POST", "/predict", {"tasks": []}, True),
        ("GET", "/versions", None, True),
        ("GET", "/metrics", None, True),
        ("GET", "/status", None, True),
        ("POST", "/train", {}, True),
        ("POST", "/cvat/points", {}, True),
    ],
)
def test_authentication_exempts_only_health_and_events(make_client, method, path, body, requires_credentials):
    client = make_client(basic_auth_user=USER, basic_auth_pass=PASSWORD)
    is_rejected = [
        client.open(path, method=method, json=body, auth=credentials).status_code == 401
        for credentials in (None, (USER, "wrong"), (USER, PASSWORD))
    ]
    assert is_rejected == [requires_credentials, requires_credentials, False]


def test_app_rejects_request_with_origin_header(make_client):
    assert make_client().post("/setup", json={}, headers={"Origin": "https://page.example"}).status_code == 403


def test_app_limits_chunked_body(make_client):
    response = make_client(fourclick_max_body_mb=1).post(
        "/predict",
        input_stream=io.BytesIO(json.dumps({"tasks": [], "padding": "x" * 2**20}).encode()),
        headers={"Transfer-Encoding": "chunked"},
        environ_overrides={"wsgi.input_terminated": True},
    )
    assert response.status_code == 413
    assert "FOURCLICK_MAX_BODY_MB" in response.json["error"]


@pytest.mark.parametrize(("route", "expected_status"), [("/setup", 200), ("/cvat/points", 400)])
def test_metrics_count_requests_by_route_and_status(make_client, route, expected_status):
    client = make_client()
    client.post(route, json={})
    expected_line = f'fourclick_request_seconds_count{{route="{route}",status="{expected_status}"}} 1.0'
    assert expected_line in client.get("/metrics").text
