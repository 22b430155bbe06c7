"""Fixtures for a real Label Studio, the backend under gunicorn, and Chromium."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.support.editor_driver import EditorDriver, launch_chromium
from fourclick.demo.environment import LABEL_STUDIO_VERSION, get_executable_path, is_label_studio_installed
from fourclick.label_studio.connect import Connector
from fourclick.processes import build_label_studio_environment, find_free_port, start_backend, start_label_studio
from ml_backend.settings import read_settings
from ml_backend.utils.files import write_atomic
from tests.support import synthetic_image
from tests.support.e2e import ACCOUNT, CREDENTIALS, skip_unless

DATABASE_PATH = Path("label-studio", "label_studio.sqlite3")  # Relative to a data directory.


@pytest.fixture(scope="session")
def make_data_directory(pytestconfig, tmp_path_factory):
    """Return a function that creates a data directory with an empty Label Studio database that is already migrated.

    Migrating takes about a minute, so the database is stored in pytest's cache.
    """
    skip_unless(is_label_studio_installed(), "Label Studio is not installed: run `fourclick demo --install-only`.")
    cached_path = pytestconfig.cache.mkdir("label-studio") / f"{LABEL_STUDIO_VERSION}.sqlite3"
    if not cached_path.exists():
        migration_directory = tmp_path_factory.mktemp("migration")
        environment = build_label_studio_environment(migration_directory)
        # Every subcommand migrates the database before it runs.
        subprocess.run([get_executable_path("label-studio"), "version"], env=environment, check=True)
        write_atomic(cached_path, (migration_directory / DATABASE_PATH).read_bytes())

    def create_data_directory():
        data_directory = tmp_path_factory.mktemp("data")
        (data_directory / DATABASE_PATH).parent.mkdir()
        shutil.copyfile(cached_path, data_directory / DATABASE_PATH)
        return data_directory

    return create_data_directory


@pytest.fixture(scope="session")
def running_stack(make_data_directory):
    """Start Label Studio and the backend. Yield the backend's environment variables and its URL."""
    data_directory = make_data_directory()
    with start_label_studio(data_directory, find_free_port(), ACCOUNT, with_script=True) as label_studio:
        environment = CREDENTIALS | {
            "LABEL_STUDIO_URL": label_studio.url,
            "LABEL_STUDIO_API_KEY": ACCOUNT.token,
            "MODEL_DIR": str(data_directory / "models"),
        }
        with start_backend(data_directory, find_free_port(), environment) as backend:
            label_studio.wait_until_healthy()
            backend.wait_until_healthy()
            yield environment, backend.url


@pytest.fixture(scope="session")
def connector(running_stack):
    environment, backend_url = running_stack
    return Connector(read_settings(**{name.lower(): value for name, value in environment.items()}), backend_url)


@pytest.fixture
def make_project(connector):
    def create_project(config=None, files=None):
        project_id = connector.create_project("Test", "Cat, Dog", strokes=True)
        if config:
            connector.client.request_json("PATCH", f"api/projects/{project_id}/", json={"label_config": config})
        files = files or {"scene.png": synthetic_image.encode_image()}
        uploads = {filename: (filename, content) for filename, content in files.items()}
        connector.client.request_json("POST", f"api/projects/{project_id}/import", files=uploads)
        connector.register_backend(project_id)
        return project_id

    return create_project


@pytest.fixture(scope="session")
def browser():
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    skip_unless(chromium_path, "Chromium is not on the PATH.")
    with sync_playwright() as playwright:
        yield launch_chromium(playwright, chromium_path)


@pytest.fixture
def open_editor(browser, running_stack, request):
    editors = []

    def create_editor(project_id, script=False, auto_accept=False):
        editors.append(
            EditorDriver(browser, running_stack[0]["LABEL_STUDIO_URL"], ACCOUNT, project_id, script, auto_accept)
        )
        return editors[-1]

    yield create_editor
    for editor in editors:
        if screenshot_directory := os.environ.get("FOURCLICK_SCREENSHOTS"):
            editor.page.screenshot(path=f"{screenshot_directory}/{request.node.name}.png")
        editor.page.context.close()


@pytest.fixture
def run_stack_cli(running_stack):
    def run_command(*arguments, stdin="", **environment_overrides):
        """Run `fourclick` in a subprocess with the stack's environment. Return the exit code and the output."""
        command = [sys.executable, "-m", "fourclick", *map(str, arguments)]
        environment = os.environ | running_stack[0] | environment_overrides
        process = subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True)
        assert "Traceback" not in process.stderr
        return process.returncode, process.stdout + process.stderr

    return run_command
