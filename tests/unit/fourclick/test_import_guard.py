import sys
from pathlib import Path

import pytest

import training
from fourclick.import_guard import check_training_package
from tests.support.in_process_cli import invoke_cli

TRAINING_DIRECTORY = Path(training.__file__).resolve().parent
# The children of SAM 2's `training` package. pip would merge both packages into one directory.
SAM2_MODULE_NAMES = {"train", "trainer", "optimizer", "loss_fns", "dataset", "model", "scripts", "utils"}


@pytest.fixture
def shadowing_path(tmp_path, monkeypatch):
    path = tmp_path / "training" / "__init__.py"
    path.parent.mkdir()
    path.write_text("raise AssertionError('The guard must not import this package.')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "training")
    return path


def test_check_training_package_accepts_own_package(monkeypatch):
    monkeypatch.delitem(sys.modules, "training")
    check_training_package()
    assert "training" not in sys.modules


@pytest.mark.parametrize(
    "arguments", [["train", "dataset"], ["evaluate", "dataset"], ["export", "--project", 1, "--out", "export"]]
)
def test_training_command_reports_both_paths_when_shadowed(shadowing_path, arguments):
    exit_code, output = invoke_cli(*arguments)
    assert exit_code == 1
    assert f"must resolve to {TRAINING_DIRECTORY / '__init__.py'}, got {shadowing_path}" in output


def test_training_package_shares_no_module_name_with_sam2():
    assert {path.stem for path in TRAINING_DIRECTORY.iterdir()} & SAM2_MODULE_NAMES == set()
