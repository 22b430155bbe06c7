"""Installation of the editor script into a self-hosted Label Studio.

An installation is three files in one directory: the script, a copy of `script_hook.py`, and a startup file that makes
Python import that copy: a .pth file in site-packages, or sitecustomize.py in a directory on PYTHONPATH.
"""

import hashlib
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from platformdirs import user_data_path

from fourclick.label_studio import script_hook
from ml_backend.errors import InputError
from ml_backend.label_studio.editor_script import build_editor_script
from ml_backend.utils.files import write_atomic

logger = logging.getLogger(__name__)

_MODULE_NAME = "fourclick_editor_script"
SITE_PACKAGES_STARTUP_FILENAME = f"{_MODULE_NAME}.pth"
PYTHONPATH_STARTUP_FILENAME = "sitecustomize.py"
_HOOK_FILENAME = f"{_MODULE_NAME}.py"
_SCRIPT_FILENAME = f"{_MODULE_NAME}.js"
_STARTUP_CODE = f"import {_MODULE_NAME}; {_MODULE_NAME}.register_import_hook()\n".encode()
# Label Studio may run as another user.
_FILE_MODE = 0o644
_DIRECTORY_MODE = 0o755
# The URL appears only in the user script header, which a browser ignores in a <script> tag.
_PLACEHOLDER_URL = "http://localhost:8080"
_PRINT_SITE_PACKAGES_CODE = "import importlib.metadata as m; print(m.distribution('label-studio').locate_file(''))"
_MAX_SHEBANG_BYTES = 4096
_EXPECTED_PATH = "the `label-studio` executable, its Python interpreter or its virtual environment"


def find_site_packages(label_studio_path: Path | None) -> Path:
    """Return the site-packages directory that contains Label Studio.

    Args:
        label_studio_path: The `label-studio` executable, its Python interpreter or its virtual environment.
            Default: `label-studio` on PATH.
    """
    if label_studio_path is None:
        executable_path = shutil.which("label-studio")
        if executable_path is None:
            raise InputError(f"`label-studio` is not on PATH. Pass {_EXPECTED_PATH}, or --directory for Docker.")
        label_studio_path = Path(executable_path)
    interpreter_path = _find_interpreter(label_studio_path.absolute())
    # -E and cwd keep PYTHONPATH and the working directory, where Python reads no .pth file, out of the search.
    command = [str(interpreter_path), "-E", "-c", _PRINT_SITE_PACKAGES_CODE]
    process = subprocess.run(command, cwd=os.sep, capture_output=True, text=True, check=False)
    if process.returncode:
        raise InputError(f"Label Studio is not installed for {interpreter_path}. Pass {_EXPECTED_PATH}.")
    return Path(process.stdout.splitlines()[-1])


def _find_interpreter(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} does not exist. Pass {_EXPECTED_PATH}.")
    if path.is_dir():
        bin_directory = path if path.name == "bin" else path / "bin"
    elif path.name.startswith("python"):
        return path  # Resolving this symlink would leave the virtual environment.
    else:
        with path.open("rb") as file:
            first_line = os.fsdecode(file.readline(_MAX_SHEBANG_BYTES))
        if shebang_match := re.match(r"#!(\S*/python[\d.]*)\s", first_line):
            return Path(shebang_match[1])
        # pyenv's shims, and pip's launchers for paths with spaces, are shell scripts beside the interpreter.
        bin_directory = path.resolve().parent
    if not (bin_directory / "python").exists():
        raise InputError(f"Expected {_EXPECTED_PATH}, got {path}: there is no {bin_directory / 'python'}.")
    return bin_directory / "python"


def install_script(directory: Path, startup_filename: str) -> bool:
    """Write or update an installation. Return whether Label Studio must restart to load it."""
    startup_path = directory / startup_filename
    if startup_path.exists() and not _is_own_startup_file(startup_path):
        raise InputError(f"{startup_path} exists and was not written by fourclick. Choose another --directory.")
    if not directory.is_dir():
        directory.mkdir(parents=True)
        directory.chmod(_DIRECTORY_MODE)
    _update_file(directory / _SCRIPT_FILENAME, build_editor_script(_PLACEHOLDER_URL).encode())
    is_hook_changed = _update_file(directory / _HOOK_FILENAME, Path(script_hook.__file__).read_bytes())
    # Written last, so that an interrupted installation never imports a missing module.
    is_startup_file_changed = _update_file(startup_path, _STARTUP_CODE)
    return is_hook_changed or is_startup_file_changed


def uninstall_script(directory: Path) -> bool:
    """Remove the installation in `directory`. Return whether there was one."""
    paths = [*_list_startup_files(directory), directory / _HOOK_FILENAME, directory / _SCRIPT_FILENAME]
    paths = [path for path in paths if path.exists()]
    bytecode_paths = [
        bytecode_path for path in paths for bytecode_path in directory.glob(f"__pycache__/{path.stem}.*.pyc")
    ]
    for path in (*paths, *bytecode_paths, _get_record_path(directory)):
        path.unlink(missing_ok=True)
    return bool(paths)


def record_installation(directory: Path) -> None:
    """Register `directory` for `refresh_installations`."""
    record_path = _get_record_path(directory)
    try:
        record_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(record_path, os.fsencode(directory.resolve()))
    except OSError as error:
        logger.warning("Repeat this command after each upgrade, because it could not be recorded: %s", error)


def refresh_installations() -> None:
    """Update the installations that this Python environment recorded, so that the script matches the backend."""
    for record_path in _get_record_directory().glob("*.path"):
        try:
            directory = Path(os.fsdecode(record_path.read_bytes()))
            for startup_path in _list_startup_files(directory):
                install_script(directory, startup_path.name)
        except OSError as error:
            logger.warning("The installed editor script was not updated: %s. Run `fourclick script install`.", error)


def _get_record_directory() -> Path:
    """Records are separate for each `sys.prefix`, so that a second copy of fourclick does not replace the script."""
    return user_data_path("fourclick") / "script-installations" / "v1" / _hash_path(Path(sys.prefix))


def _get_record_path(directory: Path) -> Path:
    return _get_record_directory() / f"{_hash_path(directory)}.path"


def _hash_path(path: Path) -> str:
    return hashlib.blake2s(os.fsencode(path.resolve()), digest_size=8).hexdigest()


def _list_startup_files(directory: Path) -> list[Path]:
    paths = [directory / SITE_PACKAGES_STARTUP_FILENAME, directory / PYTHONPATH_STARTUP_FILENAME]
    return [path for path in paths if path.exists() and _is_own_startup_file(path)]


def _is_own_startup_file(path: Path) -> bool:
    return path.read_bytes() == _STARTUP_CODE


def _update_file(path: Path, content: bytes) -> bool:
    """Write `content` unless `path` already has it. Return whether it was written."""
    if path.exists() and path.read_bytes() == content:
        return False
    write_atomic(path, content)
    path.chmod(_FILE_MODE)
    return True
