"""File access for dataset readers: JSON, XML and text files, zip archives and image path resolution."""

import hashlib
import json
import os
import shutil
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree
from filelock import FileLock
from pydantic import ValidationError

from ml_backend.errors import InputError, format_validation_error
from ml_backend.formats.images import IMAGE_EXTENSIONS
from ml_backend.utils.files import get_cache_directory
from training.datasets.structures import MALFORMED_INPUT_ERRORS

_MAX_SUFFIX_COMPONENTS = 16
PathSuffix = tuple[str, ...]
"""The last components of a path."""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def read_lines(path: Path) -> list[str]:
    """Return the stripped, non-blank lines of a UTF-8 file."""
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_xml(path: Path) -> Element:
    try:
        return ElementTree.fromstring(path.read_bytes().lstrip())
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML: {error}.") from error


@contextmanager
def convert_parse_errors(path: Path) -> Iterator[None]:
    """Convert an error that the structure of an annotation file causes to an InputError that names the file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except ValidationError as error:
        raise InputError(f"{path} is malformed. {format_validation_error(error)}.") from error
    except MALFORMED_INPUT_ERRORS as error:
        cause = f"an entry lacks the key {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is malformed: {cause}.") from error


def is_visible(name: str) -> bool:
    """Return False for hidden files and macOS metadata (`._*`, `__MACOSX`)."""
    return not name.startswith(".") and name != "__MACOSX"


def normalize_name(name: str) -> str:
    """Normalize case and Unicode form, since Windows and macOS ignore them in file names."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def extract_archive(archive_path: Path) -> Path:
    """Extract a zip archive into the cache, unless it is already there, and return the directory."""
    stat_result = archive_path.stat()
    cache_key = repr((archive_path.resolve(), stat_result.st_mtime_ns, stat_result.st_size))
    directory = get_cache_directory("archives") / hashlib.sha256(cache_key.encode()).hexdigest()
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            partial_directory = directory.with_suffix(".partial")
            partial_directory.mkdir(exist_ok=True)
            try:
                _extract_zip(archive_path, partial_directory)
                partial_directory.rename(directory)
            finally:
                shutil.rmtree(partial_directory, ignore_errors=True)
    return directory


def _extract_zip(archive_path: Path, output_directory: Path) -> None:
    try:
        with zipfile.ZipFile(archive_path) as archive:
            extracted_bytes = sum(member.file_size for member in archive.infolist())
            if extracted_bytes > shutil.disk_usage(output_directory).free / 2:
                raise ValueError(
                    f"it would fill over half of the free space in {output_directory.parent}. Extract it elsewhere"
                )
            archive.extractall(output_directory)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError) as error:
        raise InputError(f"{archive_path} cannot be extracted: {error}.") from error


class ImagePathResolver:
    """Finds local image files for the paths in an annotation file, which may have been written on another machine."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def resolve_path(self, file_name: str) -> Path | None:
        """Return the file at `file_name`, or else the image below the directory with the longest common path suffix.

        Raises:
            InputError: Several images match equally well.
        """
        stored_path = PureWindowsPath(file_name)  # accepts both path separators
        for base_directory in (self.directory / "images", self.directory):
            candidate = base_directory / stored_path.as_posix()
            if os.path.isfile(candidate):  # Path.is_file raises OSError if the name is too long
                return candidate
        suffixes = reversed(_list_path_suffixes(stored_path.parts))
        matches = next(filter(None, map(self._paths_by_suffix.get, suffixes)), None)
        if matches is None:
            return None
        if len(matches) > 1:
            matches = [path for path in matches if path.name == stored_path.name]
        if len(matches) != 1:
            raise InputError(
                f"Several files in {self.directory} match {file_name}. Specify the image directory with --images."
            )
        return matches[0]

    @cached_property
    def _paths_by_suffix(self) -> dict[PathSuffix, list[Path]]:
        paths_by_suffix = defaultdict(list)
        for path in self.directory.rglob("*"):
            if path.suffix.lower() in IMAGE_EXTENSIONS:
                for suffix in _list_path_suffixes(path.parts):
                    paths_by_suffix[suffix].append(path)
        return paths_by_suffix


def _list_path_suffixes(parts: tuple[str, ...]) -> list[PathSuffix]:
    """List suffixes, shortest first, with normalized names."""
    normalized = [normalize_name(part) for part in parts[-_MAX_SUFFIX_COMPONENTS:]]
    return [tuple(normalized[-length:]) for length in range(1, len(normalized) + 1)]
