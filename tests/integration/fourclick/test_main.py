"""`python -m fourclick` as a process."""

import os
import subprocess
import sys
from pathlib import Path

import fourclick

PACKAGE_ROOT = Path(fourclick.__file__).parents[1]


def run_module(working_directory, *arguments, python_options=()):
    command = [sys.executable, *python_options, "-m", "fourclick", *arguments]
    environment = os.environ | {"PYTHONPATH": str(PACKAGE_ROOT)}
    return subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)


def test_main_ignores_training_module_in_working_directory(tmp_path):
    (tmp_path / "training.py").write_text("raise SystemExit('The wrong module was imported.')")
    process = run_module(tmp_path, "export", "--project", "1", "--out", "export")
    assert "LABEL_STUDIO_URL" in process.stderr  # The first error after `training` is imported.


def test_help_imports_no_heavy_dependency(tmp_path):
    process = run_module(tmp_path, "train", "--help", python_options=["-X", "importtime"])
    module_names = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert module_names & {"typer", "numpy", "cv2", "torch", "pydantic_settings", "httpx", "flask"} == {"typer"}
