import sys
from types import SimpleNamespace

import pytest

from fourclick.demo import environment
from fourclick.demo.environment import is_label_studio_installed, select_python


@pytest.mark.parametrize(
    ("version", "expected_python"), [((3, 13), sys.executable), ((3, 14), ">=3.11,<3.14"), ((3, 15), ">=3.11,<3.14")]
)
def test_select_python_avoids_versions_that_label_studio_fails_on(monkeypatch, version, expected_python):
    monkeypatch.setattr(environment, "sys", SimpleNamespace(version_info=version, executable=sys.executable))
    assert select_python() == expected_python


@pytest.mark.parametrize(("interpreter_name", "expected_installed"), [("python3.12", True), ("python3.14", False)])
def test_is_label_studio_installed_needs_supported_python(tmp_path, monkeypatch, interpreter_name, expected_installed):
    monkeypatch.setattr(environment, "get_environment_directory", lambda: tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("complete", "bin/python", f"bin/{interpreter_name}"):
        (tmp_path / name).touch()
    assert is_label_studio_installed() == expected_installed
