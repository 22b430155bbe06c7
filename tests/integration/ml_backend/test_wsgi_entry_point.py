"""`gunicorn _wsgi:app`, as other Label Studio backends are started."""

import os
import sys
from pathlib import Path

from werkzeug.test import Client

import ml_backend
from fourclick.processes import ChildProcess, find_free_port
from ml_backend.server.lazy_app import LazyWsgiApp
from tests.support.backend_checks import assert_segments_ellipse


def test_gunicorn_serves_wsgi_module_with_preload(image_server, tmp_path):
    port = find_free_port()
    options = ["--preload", f"--chdir={Path(ml_backend.__file__).parent}", f"--bind=127.0.0.1:{port}"]
    command = [sys.executable, "-m", "gunicorn", *options, "_wsgi:app"]
    with ChildProcess("gunicorn", command, dict(os.environ), port, tmp_path / "gunicorn.log") as server:
        server.wait_until_healthy()
        assert_segments_ellipse(server.url, image_server)


def test_lazy_wsgi_app_rejects_remote_client_without_credentials():
    response = Client(LazyWsgiApp()).get("/health", environ_overrides={"REMOTE_ADDR": "192.0.2.7"})
    assert response.status_code == 403
    assert "BASIC_AUTH_PASS" in response.text
