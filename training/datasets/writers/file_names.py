"""Conversion of file names from a dataset to unique, portable, relative output paths."""

import itertools
import re
import unicodedata
from collections import Counter
from pathlib import PurePosixPath, PureWindowsPath

from ml_backend.formats.images import IMAGE_EXTENSIONS

_LAYOUT_DIRECTORY_NAMES = ("images", "jpegimages", "train", "val", "valid", "validation", "test")
_EXTENSION_ALIASES = {".jpeg": ".jpg", ".tif": ".tiff"}
_RESERVED_CHARACTER_PATTERN = re.compile(r'[<>:"|?*]|^[. ]')  # a leading dot hides a file from loaders
_MAX_DIRECTORY_DEPTH = 4
_MAX_NAME_BYTES = 200


class FileNameAllocator:
    """Assigns paths that differ in more than case and extension, since labels are matched to images by stem."""

    def __init__(self, notes: Counter[str]) -> None:
        self._notes = notes
        self._used_stems: set[str] = set()
        self._name_counts: Counter[str] = Counter()

    def allocate_path(self, split: str, file_name: str, extension: str) -> PurePosixPath:
        """Return a path below the directory of `split`, for an image whose content has the format of `extension`."""
        source_path = PureWindowsPath(file_name)  # accepts both path separators
        has_extension = source_path.suffix.lower() in IMAGE_EXTENSIONS
        if _EXTENSION_ALIASES.get(source_path.suffix.lower(), source_path.suffix.lower()) == extension:
            extension = source_path.suffix
        original_stem = source_path.stem if has_extension else source_path.name
        base_stem = "/".join([*_list_directories(source_path), _sanitize_name(original_stem)])
        stem = base_stem
        while _get_key(split, stem) in self._used_stems:
            self._name_counts[_get_key(split, base_stem)] += 1
            stem = f"{base_stem}-{self._name_counts[_get_key(split, base_stem)] + 1}"
        self._used_stems.add(_get_key(split, stem))
        path = PurePosixPath(stem + extension)
        if path.name != source_path.name:
            self._notes["images renamed: the name is duplicated, not portable or has another format's extension"] += 1
        return path


def _list_directories(source_path: PureWindowsPath) -> list[str]:
    """Keep subdirectories such as a video's name, but not those of the source's layout or of another machine."""
    if source_path.anchor or ".." in source_path.parts:
        return []
    names = itertools.dropwhile(lambda name: name.lower() in _LAYOUT_DIRECTORY_NAMES, source_path.parts[:-1])
    # Ultralytics derives a label's path from the last `images` component. A directory must not collide with a file.
    return [
        f"{name}_" if name == "images" or name.lower().endswith((*IMAGE_EXTENSIONS, ".txt")) else name
        for name in map(_sanitize_name, names)
    ][-_MAX_DIRECTORY_DEPTH:]


def _sanitize_name(name: str) -> str:
    printable_name = "".join(character if character.isprintable() else "_" for character in name)
    portable_name = _RESERVED_CHARACTER_PATTERN.sub("_", printable_name)
    return portable_name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or "image"


def _get_key(split: str, stem: str) -> str:
    return unicodedata.normalize("NFKC", f"{split}/{stem}").casefold()
