"""Fixtures that train a model. Only slow tests use them."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def trained_model(notched_disc_dataset, tmp_path_factory, pytestconfig):
    """A segmenter and a detector for the notched discs, from a run that was killed once and resumed."""
    directory = tmp_path_factory.mktemp("trained")
    command = [sys.executable, "-m", "tests.support.fast_training"]
    arguments = ["train", str(notched_disc_dataset), "--out", str(directory), "--cache-gb", "0.15", "--detector"]
    options = {"cwd": pytestconfig.rootpath, "capture_output": True, "text": True, "timeout": 900}
    killed = subprocess.run([*command, "--kill-after-checkpoint", *arguments], **options)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    cached_bytes = sum(path.stat().st_size for path in directory.rglob("*.safetensors"))
    resumed = subprocess.run([*command, *arguments], **options)
    assert resumed.returncode == 0, resumed.stderr
    return SimpleNamespace(
        directory=directory,
        arguments=arguments,
        killed_log=killed.stderr,
        resumed_log=resumed.stderr,
        cached_bytes=cached_bytes,
    )
