import os
import shutil
import sys
from unittest.mock import Mock

import pytest

from fourclick.label_studio import script_installer
from fourclick.label_studio.script_installer import refresh_installations
from tests.support.in_process_cli import invoke_cli

UPGRADED_SCRIPT = "// The script of a later version."
EXPECTED_FILENAMES = {"fourclick_editor_script.js", "fourclick_editor_script.py", "sitecustomize.py"}


@pytest.fixture(autouse=True)
def isolated_user_data(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user-data"))


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "editor-script"


@pytest.fixture
def outdated_script_path(directory, monkeypatch):
    """Install the script, and then simulate an upgrade of fourclick."""
    invoke_cli("script", "install", "--directory", directory)
    monkeypatch.setattr(script_installer, "build_editor_script", lambda _url: UPGRADED_SCRIPT)
    return directory / "fourclick_editor_script.js"


def test_install_requires_restart_only_once(directory):
    outputs = [invoke_cli("script", "install", "--directory", directory)[1] for _ in range(2)]
    assert ["Restart Label Studio" in output for output in outputs] == [True, False]
    assert set(os.listdir(directory)) == EXPECTED_FILENAMES


def test_install_is_readable_by_other_users_despite_umask(directory):
    previous_umask = os.umask(0o077)
    try:
        invoke_cli("script", "install", "--directory", directory)
    finally:
        os.umask(previous_umask)
    assert directory.stat().st_mode & 0o777 == 0o755
    assert {path.stat().st_mode & 0o777 for path in directory.iterdir()} == {0o644}


@pytest.mark.parametrize(
    ("subcommand", "expected_message"), [("install", "was not written by fourclick"), ("uninstall", "not installed")]
)
def test_script_command_keeps_foreign_sitecustomize(directory, subcommand, expected_message):
    directory.mkdir()
    (directory / "sitecustomize.py").write_text("import coverage")
    assert expected_message in invoke_cli("script", subcommand, "--directory", directory)[1]
    assert {path.name: path.read_text() for path in directory.iterdir()} == {"sitecustomize.py": "import coverage"}


def test_uninstall_removes_all_files(outdated_script_path, directory):
    assert "Removed" in invoke_cli("script", "uninstall", "--directory", directory)[1]
    refresh_installations()
    assert os.listdir(directory) == []


def test_serve_command_updates_installed_script(outdated_script_path, monkeypatch):
    monkeypatch.setattr("ml_backend.server.gunicorn_app.run_server", Mock())
    monkeypatch.setattr("fourclick.cli.serve.configure_logging", Mock())
    assert invoke_cli("serve") == (0, "")
    assert outdated_script_path.read_text() == UPGRADED_SCRIPT


def test_refresh_installations_skips_those_of_other_environment(outdated_script_path, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "other-environment"))
    refresh_installations()
    assert outdated_script_path.read_text() != UPGRADED_SCRIPT


def test_refresh_installations_does_not_recreate_deleted_directory(outdated_script_path, directory):
    shutil.rmtree(directory)
    refresh_installations()
    assert not directory.exists()


def test_refresh_installations_only_warns_on_file_error(outdated_script_path, caplog):
    outdated_script_path.unlink()
    outdated_script_path.mkdir()
    refresh_installations()
    assert "was not updated" in caplog.text
