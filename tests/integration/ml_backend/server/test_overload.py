import threading
from concurrent.futures import ThreadPoolExecutor

from ml_backend.server.app import MAX_CONCURRENT_REQUESTS, create_app
from ml_backend.settings import read_settings
from tests.support.predict_requests import build_extreme_clicks, build_predict_request
from tests.support.synthetic_image import CIRCLE
from tests.support.waiting import wait_until


def test_predict_returns_503_when_overloaded_while_health_responds(pipeline, image_server, monkeypatch):
    app = create_app(read_settings(), pipeline)
    body = build_predict_request(f"{image_server.url}/scene.png", build_extreme_clicks(CIRCLE))
    segment, blocked_calls, release_event = pipeline.segment, [], threading.Event()

    def segment_after_release(*arguments):
        blocked_calls.append(arguments)
        assert release_event.wait(60)
        return segment(*arguments)

    monkeypatch.setattr(pipeline, "segment", segment_after_release)
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
        futures = [
            executor.submit(app.test_client().post, "/predict", json=body) for _ in range(MAX_CONCURRENT_REQUESTS)
        ]
        wait_until(lambda: len(blocked_calls) == MAX_CONCURRENT_REQUESTS, 60)
        rejected_response = app.test_client().post("/predict", json=body)
        health_response = app.test_client().get("/health")
        release_event.set()
    assert rejected_response.status_code == 503
    assert "busy" in rejected_response.json["error"]
    assert health_response.status_code == 200
    assert {future.result().status_code for future in futures} == {200}
