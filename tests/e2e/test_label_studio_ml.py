"""Compatibility with the `label-studio-ml` package, whose PyPI release is installed in a separate environment."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from uv import find_uv_bin

import ml_backend
from fourclick.processes import ChildProcess, find_free_port, start_backend
from ml_backend.projects.job_queue import JobQueue
from ml_backend.projects.store import ProjectStore
from tests.support.backend_checks import assert_segments_ellipse
from tests.support.in_process_cli import invoke_cli
from tests.support.predict_requests import CONFIG
from tests.support.waiting import wait_until

ADAPTER_SERVER_CODE = """
import sys
from label_studio_ml.api import init_app
from fourclick_adapter import FourclickModel
init_app(model_class=FourclickModel, model_dir=".").run("127.0.0.1", int(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def label_studio_ml_bin_directory(tmp_path_factory):
    environment_directory = tmp_path_factory.mktemp("label-studio-ml")
    requirements = ["label-studio-ml==1.0.9", "rq", "redis"]  # It imports rq and redis without declaring them.
    uv_command = [find_uv_bin(), "--quiet"]
    subprocess.run([*uv_command, "venv", "--python", sys.executable, environment_directory], check=True)
    subprocess.run([*uv_command, "pip", "install", "--python", environment_directory, *requirements], check=True)
    return environment_directory / "bin"


def test_adapter_forwards_predictions_and_training(label_studio_ml_bin_directory, image_server, tmp_path):
    _, adapter_source = invoke_cli("adapter")
    (tmp_path / "fourclick_adapter.py").write_text(adapter_source)
    credentials = {"BASIC_AUTH_USER": "team", "BASIC_AUTH_PASS": "pässword"}
    port = find_free_port()
    command = [label_studio_ml_bin_directory / "python", "-c", ADAPTER_SERVER_CODE, str(port)]
    with (
        start_backend(tmp_path, find_free_port(), credentials | {"LABEL_STUDIO_URL": image_server.url}) as backend,
        ChildProcess(
            "The adapter", command, credentials | {"FOURCLICK_URL": backend.url}, port, tmp_path / "adapter.log"
        ) as adapter,
    ):
        backend.wait_until_healthy()
        adapter.wait_until_healthy()
        assert httpx.post(f"{adapter.url}/setup", json={"project": "1.17", "schema": "<View/>"}).is_success
        assert_segments_ellipse(adapter.url, image_server)
        event = {"action": "START_TRAINING", "project": {"id": 1, "label_config": CONFIG}}
        httpx.post(f"{adapter.url}/webhook", json=event)
        assert wait_until(JobQueue(ProjectStore(tmp_path / "models", 1), "train").directory.exists, 30)


def test_label_studio_ml_start_runs_backend_on_loopback(label_studio_ml_bin_directory, image_server, tmp_path):
    port = find_free_port()
    search_directories = [label_studio_ml_bin_directory, Path(sys.executable).parent, os.environ["PATH"]]
    environment = os.environ | {"PATH": os.pathsep.join(map(str, search_directories))}
    package_directory = Path(ml_backend.__file__).parent
    command = [label_studio_ml_bin_directory / "label-studio-ml", "start", package_directory, "-p", str(port)]
    with ChildProcess("label-studio-ml", command, environment, port, tmp_path / "server.log") as server:
        try:
            server.wait_until_healthy()
            assert_segments_ellipse(server.url, image_server)
            assert f"127.0.0.1:{port}" in server.log_path.read_text()
        finally:
            os.killpg(server.process.pid, signal.SIGTERM)  # label-studio-ml starts the backend through a shell.
