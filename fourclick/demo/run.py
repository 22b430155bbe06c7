"""The demo, which runs Label Studio and the backend with sample projects until it is interrupted."""

import json
import logging
import os
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from platformdirs import user_data_path

from fourclick.demo.environment import install_label_studio
from fourclick.demo.projects import set_up_projects
from fourclick.label_studio.connect import Connector
from fourclick.processes import Account, find_free_port, start_backend, start_label_studio
from ml_backend.errors import InputError
from ml_backend.settings import read_settings
from ml_backend.utils.files import write_atomic
from ml_backend.utils.locks import acquire_lock

logger = logging.getLogger(__name__)
_LOGIN_FORMAT_VERSION = 1
_POLL_INTERVAL_SECONDS = 1
_WELCOME_TEMPLATE = """
Label Studio is at  {project_url}
Email               {account.email}
Password            {account.password}

1. Log in, and press "Label All Tasks".
{editor_steps}

To see it learn, annotate the first two tasks of {coin_project_url}
The later tasks then open with polygons.

The backend's status page is {backend_url}/status
Your work is stored in {data_directory}. Ctrl-C stops the demo."""
_SCRIPT_EDITOR_STEPS = """\
2. Click an object's leftmost, topmost, rightmost and lowest points.
3. Press Enter to accept the polygon, and ? for the other keys."""
_STOCK_EDITOR_STEPS = """\
2. Turn on Auto-Annotation under the image, click an empty part of the page, and press K.
3. Click an object's leftmost, topmost, rightmost and lowest points, and accept the polygon."""


def _set_stop_signal_handler(handler: Callable[..., None]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, handler)


def _interrupt_once(*_arguments: object) -> None:
    """Ignore later signals, such as those that `uv run` forwards, which would abort the child processes' shutdown."""
    _set_stop_signal_handler(lambda *_: None)
    raise KeyboardInterrupt


def run_demo(data_directory: Path | None, label_studio_port: int, backend_port: int, with_script: bool) -> None:
    """Run until SIGINT, SIGTERM or SIGHUP. A port that is in use is replaced by a free one."""
    data_directory = (data_directory or user_data_path("fourclick") / "demo").resolve()
    data_directory.mkdir(parents=True, exist_ok=True)
    os.umask(0o077)  # The directory contains a password and an API token.
    _set_stop_signal_handler(_interrupt_once)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.enter_context(
            acquire_lock(data_directory / "demo.lock", f"A demo is already running in {data_directory}.")
        )
        account = load_or_create_account(data_directory / "login.json")
        install_label_studio()

        logger.info("Starting Label Studio and the backend. The first start takes a minute or two.")
        label_studio = stack.enter_context(
            start_label_studio(data_directory, find_free_port(label_studio_port), account, with_script)
        )
        backend_environment = {"LABEL_STUDIO_URL": label_studio.url, "LABEL_STUDIO_API_KEY": account.token}
        if model_directory := os.environ.get("MODEL_DIR"):
            backend_environment["MODEL_DIR"] = model_directory
        backend = stack.enter_context(start_backend(data_directory, find_free_port(backend_port), backend_environment))
        backend.wait_until_healthy()
        label_studio.wait_until_healthy()

        settings = read_settings(label_studio_url=label_studio.url, label_studio_api_key=account.token)
        project_id, coin_project_id = set_up_projects(Connector(settings, backend.url), strokes=not with_script)
        welcome_message = _WELCOME_TEMPLATE.format(
            project_url=f"{label_studio.url}/projects/{project_id}/data",
            coin_project_url=f"{label_studio.url}/projects/{coin_project_id}/data",
            account=account,
            editor_steps=_SCRIPT_EDITOR_STEPS if with_script else _STOCK_EDITOR_STEPS,
            backend_url=backend.url,
            data_directory=data_directory,
        )
        print(welcome_message, flush=True)
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            label_studio.check_running()
            backend.check_running()


def load_or_create_account(login_path: Path) -> Account:
    """Read the demo's Label Studio account from `login_path`, which is created with random secrets if it is missing."""
    if not login_path.exists():
        account = Account("demo@example.com", secrets.token_urlsafe(12), secrets.token_hex(20))
        write_atomic(login_path, json.dumps({"format": _LOGIN_FORMAT_VERSION} | asdict(account)).encode())
    try:
        fields = json.loads(login_path.read_bytes())
        return Account(fields["email"], fields["password"], fields["token"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{login_path} is corrupt: expected a JSON object with email, password and token. "
            "Restore it, or start a new demo with --folder."
        ) from error
