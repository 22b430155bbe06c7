"""The cache directory and atomic file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path


def get_cache_directory(name: str) -> Path:
    """Create and return a subdirectory of the user cache (XDG_CACHE_HOME), for files that can be regenerated."""
    directory = user_cache_path("fourclick") / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file, then rename it to `path`. A crash or a full disk leaves the previous file intact."""
    temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # write() and fsync() errors carry no filename
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)
