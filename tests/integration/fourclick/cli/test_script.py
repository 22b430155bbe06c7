"""`fourclick script`, with a virtual environment that has a stub of Label Studio's settings."""

import subprocess
import sys
import venv

import pytest

from ml_backend.label_studio.editor_script import build_editor_script
from tests.support.in_process_cli import invoke_cli

SITE_PACKAGES = "lib/python{}.{}/site-packages".format(*sys.version_info)
EXPECTED_MIDDLEWARE = ["fourclick_editor_script.EditorScriptMiddleware"]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def read_middleware(environment_directory, project_name="label_studio"):
    """Return the MIDDLEWARE setting of a Django project, as a new interpreter of the environment imports it."""
    code = "from core.settings.base import MIDDLEWARE; print(*MIDDLEWARE)"
    project_directory = environment_directory / SITE_PACKAGES / project_name
    command = [environment_directory / "bin/python", "-c", code]
    return subprocess.check_output(command, cwd=project_directory, stderr=subprocess.STDOUT, text=True).split()


@pytest.fixture
def environment_directory(tmp_path, monkeypatch):
    directory = tmp_path / "environment"
    venv.create(directory, symlinks=True)
    write_file(directory / SITE_PACKAGES / "label_studio-1.0.dist-info/METADATA", "Name: label-studio")
    for project_name in ("label_studio", "other_project"):
        write_file(directory / SITE_PACKAGES / project_name / "core/settings/base.py", "MIDDLEWARE = []")
    write_file(tmp_path / "user-bin/label-studio", f"#!{directory}/bin/python\n").chmod(0o755)
    (tmp_path / "symlink").symlink_to(write_file(directory / "bin/label-studio", "#!/bin/sh\n"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user-data"))
    monkeypatch.setenv("PATH", str(tmp_path / "user-bin"))
    monkeypatch.chdir(tmp_path)
    return directory


def test_script_command_prints_user_script():
    assert invoke_cli("script", "--url", "https://example.com") == (0, build_editor_script("https://example.com"))


@pytest.mark.parametrize(
    "arguments",
    [[], ["environment"], ["environment/bin"], ["environment/bin/python"], ["user-bin/label-studio"], ["symlink"]],
    ids=str,
)
def test_install_command_adds_middleware(environment_directory, arguments):
    exit_code, output = invoke_cli("script", "install", *arguments)
    assert exit_code == 0, output
    assert read_middleware(environment_directory) == EXPECTED_MIDDLEWARE


def test_install_command_leaves_other_django_project_unchanged(environment_directory):
    assert invoke_cli("script", "install")[0] == 0
    assert read_middleware(environment_directory, "other_project") == []


def test_middleware_is_added_once_with_both_installation_types(environment_directory, tmp_path, monkeypatch):
    invoke_cli("script", "install")
    invoke_cli("script", "install", "--directory", "editor-script")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "editor-script"))
    assert read_middleware(environment_directory) == EXPECTED_MIDDLEWARE


def test_uninstall_command_leaves_no_file(environment_directory):
    invoke_cli("script", "install")
    read_middleware(environment_directory)  # Writes the hook's bytecode.
    assert invoke_cli("script", "uninstall")[0] == 0
    assert list(environment_directory.rglob("fourclick*")) == []
    assert read_middleware(environment_directory) == []


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "`label-studio` is not on PATH"),
        (["missing"], "missing does not exist"),
        (["."], "there is no"),
        (["environment/pyvenv.cfg"], "there is no"),
        (["environment"], "Label Studio is not installed for"),
        (["environment", "--directory", "editor-script"], "not both"),
    ],
)
def test_install_command_rejects_path_without_label_studio(tmp_path, monkeypatch, arguments, expected_message):
    venv.create(tmp_path / "environment", symlinks=True)
    monkeypatch.chdir(tmp_path)
    exit_code, output = invoke_cli("script", "install", *arguments, PATH=str(tmp_path))
    assert exit_code != 0
    assert expected_message in output
    assert list(tmp_path.rglob("fourclick*")) == []
