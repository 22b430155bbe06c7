import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fourclick.processes import find_free_port, start_backend
from tests.support.backend_checks import post_clicks
from tests.support.cli import run_cli
from tests.support.predict_requests import build_extreme_clicks
from tests.support.synthetic_image import CIRCLE, ELLIPSE, RECTANGLE, RING, parse_polygon, polygon_iou

IDLE_SECONDS = 3.5  # A typical interval between clicks, and above gunicorn's default keep-alive timeout of 2 s.


def get_health_status(connection):
    connection.request("GET", "/health")
    with connection.getresponse() as response:
        response.read()
        return response.status


@pytest.mark.parametrize(
    ("arguments", "environment", "expected_message"),
    [
        (["--host", "0.0.0.0"], {}, "BASIC_AUTH_USER"),
        ([], {"BASIC_AUTH_USER": "team"}, "both"),
        ([], {"LABEL_STUDIO_URL": "localhost:8080"}, "http://"),
        (["--model", "missing"], {}, "model.json cannot be read"),
    ],
)
def test_serve_command_reports_invalid_configuration(arguments, environment, expected_message):
    process = run_cli("serve", "--port", find_free_port(), *arguments, **environment)
    assert process.returncode != 0
    assert expected_message in process.stderr
    assert "Traceback" not in process.stderr


def test_serve_command_reports_missing_encoder(tmp_path):
    environment = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    process = run_cli("serve", "--port", find_free_port(), **environment)
    assert process.returncode != 0
    assert "could not be downloaded" in process.stderr
    assert "Traceback" not in process.stderr


def test_serve_command_handles_concurrent_requests_and_idle_connection(image_server, tmp_path):
    shapes = [ELLIPSE, RECTANGLE, CIRCLE, RING]
    with (
        start_backend(tmp_path, find_free_port(), {}) as backend,
        closing(http.client.HTTPConnection(backend.url.removeprefix("http://"))) as idle_connection,
    ):

        def predict_polygon(shape):
            return parse_polygon(post_clicks(backend.url, image_server, build_extreme_clicks(shape))[0])

        backend.wait_until_healthy()
        get_health_status(idle_connection)
        with ThreadPoolExecutor(2 * len(shapes) + 1) as executor:
            executor.submit(time.sleep, IDLE_SECONDS)
            polygons = list(executor.map(predict_polygon, 2 * shapes))
        assert get_health_status(idle_connection) == 200

    assert polygons[: len(shapes)] == polygons[len(shapes) :]
    assert min(map(polygon_iou, polygons, shapes)) > 0.75
    assert backend.process.returncode == 0
