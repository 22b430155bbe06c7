"""Label Studio and the backend as child processes that listen on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx

from fourclick.demo.environment import get_executable_path
from fourclick.label_studio.connect import build_ssrf_settings
from fourclick.label_studio.script_installer import PYTHONPATH_STARTUP_FILENAME, install_script
from ml_backend.errors import InputError, UpstreamError
from ml_backend.utils.http_client import create_http_client

LOOPBACK = "127.0.0.1"
_STARTUP_TIMEOUT_SECONDS = 900
_SHUTDOWN_TIMEOUT_SECONDS = 15
_HEALTH_REQUEST_TIMEOUT_SECONDS = 2
_HEALTH_POLL_INTERVAL_SECONDS = 0.1
_LOG_TAIL_LINE_COUNT = 8
_SCRIPT_DIRECTORY_NAME = "editor-script"
# Label Studio reads unprefixed variables such as HOST and DJANGO_DB, so it inherits only these from the user's shell.
_INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "TMPDIR")


@dataclass(frozen=True)
class Account:
    """A Label Studio user. `token` is a legacy API token."""

    email: str
    password: str
    token: str


class ChildProcess:
    """An HTTP server in a subprocess, which is terminated when the context exits.

    It runs in the directory of `log_path`, and its stdout and stderr go to that file.
    """

    def __init__(self, name: str, command: list[str], environment: dict[str, str], port: int, log_path: Path) -> None:
        self.name = name
        self.url = f"http://{LOOPBACK}:{port}"
        self.log_path = log_path
        with log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                cwd=log_path.parent,
                process_group=0,  # Ctrl-C reaches only the parent, which then terminates its children in order.
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()

    def check_running(self) -> None:
        """Raise UpstreamError with the end of the log if the process has exited."""
        if (exit_code := self.process.poll()) is not None:
            log_tail = "\n".join(self.log_path.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINE_COUNT:])
            raise UpstreamError(f"{self.name} exited with code {exit_code}. The end of {self.log_path}:\n{log_tail}")

    def wait_until_healthy(self) -> None:
        """Block until `GET /health` succeeds."""
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        with create_http_client(timeout=_HEALTH_REQUEST_TIMEOUT_SECONDS) as client:
            while time.monotonic() < deadline:
                self.check_running()
                with suppress(httpx.TransportError):
                    if client.get(f"{self.url}/health").is_success:
                        return
                time.sleep(_HEALTH_POLL_INTERVAL_SECONDS)
        raise UpstreamError(f"{self.name} did not start within {_STARTUP_TIMEOUT_SECONDS} s. See {self.log_path}.")


def find_free_port(preferred_port: int = 0) -> int:
    """Return `preferred_port` if it is free on loopback, or else any free port."""
    try:
        with socket.create_server((LOOPBACK, preferred_port)) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        if preferred_port:
            return find_free_port()
        raise InputError(f"No port is free on {LOOPBACK}: {error.strerror}.") from error


def build_label_studio_environment(data_directory: Path) -> dict[str, str]:
    """Return the variables of a Label Studio that sends no telemetry and may call a backend on 127.0.0.1.

    Its database and uploads are in `data_directory`/label-studio.
    """
    return {
        **{name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
        **build_ssrf_settings(LOOPBACK),
        "LABEL_STUDIO_BASE_DATA_DIR": str(data_directory / "label-studio"),
        "LABEL_STUDIO_DISABLE_SIGNUP_WITHOUT_LINK": "true",
        "COLLECT_ANALYTICS": "false",
        "LATEST_VERSION_CHECK": "false",
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
    }


def start_label_studio(data_directory: Path, port: int, account: Account, with_script: bool) -> ChildProcess:
    """Start the demo's installation of Label Studio, which creates `account` if it does not exist."""
    environment = build_label_studio_environment(data_directory) | {
        "LABEL_STUDIO_USERNAME": account.email,
        "LABEL_STUDIO_PASSWORD": account.password,
        "LABEL_STUDIO_USER_TOKEN": account.token,
    }
    if with_script:
        install_script(data_directory / _SCRIPT_DIRECTORY_NAME, PYTHONPATH_STARTUP_FILENAME)
        # Relative to the working directory, because PYTHONPATH cannot hold a `data_directory` that contains ":".
        environment["PYTHONPATH"] = _SCRIPT_DIRECTORY_NAME
    command = [str(get_executable_path("label-studio")), "start", "--no-browser", "--enable-legacy-api-token"]
    command += ["--internal-host", LOOPBACK, "--port", str(port)]
    return ChildProcess("Label Studio", command, environment, port, data_directory / "label-studio.log")


def start_backend(data_directory: Path, port: int, extra_environment: dict[str, str], *arguments: str) -> ChildProcess:
    """Start `fourclick serve` with further CLI `arguments`. MODEL_DIR defaults to `data_directory`/models."""
    command = [sys.executable, "-m", "fourclick", "serve", "--port", str(port), *arguments]
    environment = os.environ | {"MODEL_DIR": str(data_directory / "models")} | extra_environment
    return ChildProcess("The backend", command, environment, port, data_directory / "backend.log")
