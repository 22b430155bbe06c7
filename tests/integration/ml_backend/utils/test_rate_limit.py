import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from flask import request

from ml_backend.errors import TransientUpstreamError
from ml_backend.label_studio.client.image_loader import ImageLoader
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.settings import read_settings
from ml_backend.utils import rate_limit
from ml_backend.utils.download import MAX_CONSECUTIVE_TIMEOUTS
from ml_backend.utils.rate_limit import BATCH_RETRY_SECONDS, RateLimitError, parse_retry_after
from tests.support import servers
from tests.support.predict_requests import build_click, build_predict_request


@pytest.fixture
def delays(monkeypatch):
    """The list of retry delays, which are recorded instead of slept."""
    recorded_delays = []
    monkeypatch.setattr(rate_limit, "time", SimpleNamespace(sleep=recorded_delays.append, time=time.time))
    return recorded_delays


def create_limiter(retry_after_values):
    """Return a request hook that responds with HTTP 429 once for each value. None omits the header."""
    responses = (("", 429, {} if value is None else {"Retry-After": value}) for value in retry_after_values)
    return lambda: next(responses, None)


def request_project():
    return LabelStudioClient(read_settings()).request_json("GET", "api/projects/1/")


@pytest.mark.parametrize(("value", "expected_seconds"), [("7", 7), ("0.5", 0.5), ("-1", 0), ("nan", 0), ("soon", 0)])
def test_parse_retry_after_reads_seconds(value, expected_seconds):
    assert parse_retry_after(value) == expected_seconds


def test_parse_retry_after_reads_http_date():
    assert parse_retry_after(formatdate(time.time() + 60, usegmt=True)) == pytest.approx(60, abs=5)


def test_request_json_waits_for_retry_after_or_backoff(mock_label_studio, delays):
    mock_label_studio.inject_fault = create_limiter([None, "0", "20", None])
    assert request_project() == mock_label_studio.project
    assert delays == [0.25, 0.5, 20, 2]


def test_request_json_limits_total_delay(mock_label_studio, delays):
    mock_label_studio.inject_fault = create_limiter(["100"] * 9)
    with pytest.raises(RateLimitError, match=r"HTTP 429 .* 100 s"):
        request_project()
    assert sum(delays) == BATCH_RETRY_SECONDS


def test_download_image_retries_token_refresh_and_redirect_target(image_server, delays):
    image_server.before_request(create_limiter(["9"]))
    with servers.serve_label_studio_under_subpath(image_server) as label_studio:
        limit_refresh = create_limiter(["8"])
        label_studio.before_request(lambda: limit_refresh() if request.endpoint == "refresh_token" else None)
        settings = read_settings(
            label_studio_url=f"{label_studio.url}/labeling", label_studio_api_key=servers.PERSONAL_TOKEN
        )
        content = ImageLoader(settings, batch_mode=True).download_image("s3://bucket/a b.png", 7)
    assert content == image_server.files["scene.png"]
    assert delays == [8, 9]


def test_download_image_skips_host_whose_limit_outlasts_retries(image_server):
    image_server.before_request(create_limiter(["3600"] * 9))
    image_loader = ImageLoader(read_settings(), batch_mode=True)
    for _ in range(MAX_CONSECUTIVE_TIMEOUTS + 2):
        with pytest.raises(TransientUpstreamError, match="HTTP 429"):
            image_loader.download_image(f"{image_server.url}/scene.png", 1)
    assert len(image_server.seen) == MAX_CONSECUTIVE_TIMEOUTS


@pytest.mark.parametrize(("retry_after", "expected_status", "expected_delays"), [("1", 200, [1]), ("30", 502, [])])
def test_predict_waits_only_for_short_rate_limit(
    make_client, image_server, delays, retry_after, expected_status, expected_delays
):
    image_server.before_request(create_limiter([retry_after]))
    body = build_predict_request(f"{image_server.url}/scene.png", [build_click((180, 170))])
    assert make_client().post("/predict", json=body).status_code == expected_status
    assert delays == expected_delays
