"""An output directory whose generated files are replaced as a set, and whose other files are never modified.

`.fourclick/manifest` lists the SHA-256 of each generated file. A file that is not listed, or that has another hash,
belongs to the user.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ml_backend.errors import InputError
from ml_backend.utils.files import write_atomic
from ml_backend.utils.locks import acquire_lock

_STATE_DIRECTORY_NAME = ".fourclick"


class _Manifest(BaseModel):
    format: Literal[1] = 1
    files: dict[str, list[str]] = {}
    """The hashes of each relative path. During a commit these are the old and the new hash."""


def has_manifest(directory: Path) -> bool:
    return (directory / _STATE_DIRECTORY_NAME / "manifest").exists()


class OutputDirectory:
    """Writers create files in `staging_directory`. They are moved to `path` when `open_output_directory` exits."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_directory = path / _STATE_DIRECTORY_NAME
        self.staging_directory = self.state_directory / "staging"
        self._manifest_path = self.state_directory / "manifest"

    def prepare_staging(self) -> None:
        """Reject a modified earlier output before any work is done, and create an empty staging directory."""
        if not self._manifest_path.exists():
            self._write_manifest({})
        generated_files = self._read_manifest()
        for relative_path, hashes in generated_files.items():
            self._validate_replaceable(relative_path, hashes)
        shutil.rmtree(self.staging_directory, ignore_errors=True)
        self.staging_directory.mkdir()

    def commit_staging(self) -> None:
        """Replace the earlier output. If the process is killed meanwhile, the next run completes the replacement."""
        old_files = self._read_manifest()
        new_files = {
            path.relative_to(self.staging_directory).as_posix(): [_compute_file_hash(path)]
            for path in self.staging_directory.rglob("*")
            if path.is_file()
        }
        all_paths = old_files.keys() | new_files.keys()
        for relative_path in all_paths:
            self._validate_replaceable(relative_path, old_files.get(relative_path, []))
        self._write_manifest({path: old_files.get(path, []) + new_files.get(path, []) for path in all_paths})
        for relative_path in old_files.keys() - new_files.keys():
            (self.path / relative_path).unlink(missing_ok=True)
            with suppress(OSError):  # raised at the first parent that is not empty
                os.removedirs((self.path / relative_path).parent)
        for relative_path in new_files:
            (self.path / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (self.staging_directory / relative_path).replace(self.path / relative_path)
        self._write_manifest(new_files)

    def _validate_replaceable(self, relative_path: str, generated_hashes: list[str]) -> None:
        path = self.path / relative_path
        if not path.parent.resolve().is_relative_to(self.path.resolve()):
            raise InputError(f"{path} resolves to a location outside {self.path}. Choose another output directory.")
        if os.path.lexists(path) and not (path.is_file() and _compute_file_hash(path) in generated_hashes):
            cause = "was modified after fourclick wrote it" if generated_hashes else "was not written by fourclick"
            raise InputError(f"{path} {cause}. Move it, or choose another output directory.")

    def _read_manifest(self) -> dict[str, list[str]]:
        try:
            return _Manifest.model_validate_json(self._manifest_path.read_bytes()).files
        except ValidationError:
            raise InputError(
                f"{self._manifest_path} is corrupt or from a newer fourclick. Choose another output directory."
            ) from None

    def _write_manifest(self, files: dict[str, list[str]]) -> None:
        write_atomic(self._manifest_path, _Manifest(files=files).model_dump_json().encode())


@contextmanager
def open_output_directory(path: Path) -> Iterator[OutputDirectory]:
    """Lock `path`, and commit the staged files if the block exits without an exception.

    Raises:
        InputError: `path` is neither new, empty nor an earlier output, it is locked, or a file of the user is at an
            output path.
    """
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. The output must be a directory.")
    if path.exists() and not has_manifest(path) and any(not child.name.startswith(".") for child in path.iterdir()):
        raise InputError(
            f"{path} is not empty, and is not an earlier output of `convert` or `export --format`. "
            "Choose a new or empty output directory."
        )
    output = OutputDirectory(path)
    output.state_directory.mkdir(parents=True, exist_ok=True)
    with acquire_lock(output.state_directory / "lock", f"Another process is writing to {path}."):
        try:
            output.prepare_staging()
            yield output
            output.commit_staging()
        finally:
            shutil.rmtree(output.staging_directory, ignore_errors=True)


def _compute_file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
