"""The demo's virtual environment for Label Studio, whose pinned dependencies conflict with fourclick's."""

import logging
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from ml_backend.errors import UpstreamError
from ml_backend.utils.files import get_cache_directory

logger = logging.getLogger(__name__)
LABEL_STUDIO_VERSION = "1.23.2"
_COMPLETION_MARKER = "complete"
_SUPPORTED_PYTHON_MINOR_VERSIONS = range(11, 14)  # Label Studio installs on Python 3.14, but fails on import.


def get_environment_directory() -> Path:
    return get_cache_directory("label-studio") / LABEL_STUDIO_VERSION


def get_executable_path(name: str) -> Path:
    return get_environment_directory() / "bin" / name


def get_sample_image_path(filename: str) -> Path:
    return next(get_environment_directory().glob(f"lib/*/site-packages/skimage/data/{filename}"))


def is_label_studio_installed() -> bool:
    interpreter_paths = (get_executable_path(f"python3.{minor}") for minor in _SUPPORTED_PYTHON_MINOR_VERSIONS)
    return (get_environment_directory() / _COMPLETION_MARKER).exists() and any(map(Path.exists, interpreter_paths))


def select_python() -> str:
    """Return uv's `--python` value: this interpreter if Label Studio supports it, and otherwise a version range."""
    versions = _SUPPORTED_PYTHON_MINOR_VERSIONS
    return sys.executable if sys.version_info[1] in versions else f">=3.{versions.start},<3.{versions.stop}"


def install_label_studio() -> None:
    """Create the environment with Label Studio and scikit-image (for its sample images), unless it is complete."""
    environment_directory = get_environment_directory()
    with FileLock(environment_directory.with_name("install.lock")):
        if is_label_studio_installed():
            return
        logger.info("Installing Label Studio %s in %s. This happens once.", LABEL_STUDIO_VERSION, environment_directory)
        requirements = [f"label-studio=={LABEL_STUDIO_VERSION}", "scikit-image"]
        _run_uv("venv", "--clear", "--python", select_python(), environment_directory)
        _run_uv("pip", "install", "--compile-bytecode", "--python", get_executable_path("python"), *requirements)
        (environment_directory / _COMPLETION_MARKER).touch()


def _run_uv(*arguments: str | Path) -> None:
    command = [find_uv_bin(), "--quiet", *arguments]
    if exit_code := subprocess.run(command, cwd=get_environment_directory().parent, check=False).returncode:
        raise UpstreamError(f"Installing Label Studio failed: uv exited with code {exit_code}. Its output is above.")
