"""The class names of the pixel values in PNG masks."""

import csv
from dataclasses import dataclass, field
from pathlib import Path

from ml_backend.errors import InputError
from training.datasets.file_index import FileIndex
from training.datasets.files import convert_parse_errors, read_lines

COLOR_FLAG = 1 << 24
"""Marks a pixel value as the color 0xRRGGBB rather than an index."""
_BACKGROUND_NAMES = ("background", "bg", "unlabeled", "unlabelled", "void")
_CLASS_FILE_NAMES = ("labelmap.txt", "_classes.csv", "classes.txt", "class_names.txt", "labels.txt")


@dataclass
class MaskClasses:
    """The content of a class file. The name of a background value is None."""

    names_by_index: dict[int, str | None] = field(default_factory=dict)
    names_by_color: dict[int, str | None] = field(default_factory=dict)
    path: Path | None = None
    has_implicit_background: bool = False

    @property
    def class_names(self) -> list[str]:
        return [name for name in self.names_by_index.values() if name]

    def validate_indices(self, used_values: set[int]) -> None:
        """A list without a background line may start at 0 or 1. It starts at 1 if the masks use its last index."""
        if self.has_implicit_background and len(self.class_names) > 1 and len(self.class_names) not in used_values:
            raise InputError(
                f"{self.path} does not show whether its first class has the pixel value 0 or 1. If 0 is the "
                "background, add `background` as the first line. Otherwise list the values in _classes.csv."
            )


def read_mask_classes(index: FileIndex) -> MaskClasses | None:
    paths = [path for path in index.files if path.name.lower() in _CLASS_FILE_NAMES]
    if not paths:
        return None
    path = min(paths, key=lambda path: (len(path.parts), _CLASS_FILE_NAMES.index(path.name.lower())))
    lines = read_lines(path)
    classes = MaskClasses(path=path)
    with convert_parse_errors(path):
        if path.name.lower() == "labelmap.txt":  # CVAT: name:red,green,blue:parts:actions
            entries = [line.rsplit(":", 3) for line in lines if not line.startswith("#")]
            for class_index, (name, color, *_) in enumerate(entries):
                classes.names_by_index[class_index] = _parse_name(name, class_index)
                if color:
                    rgb = int.from_bytes(bytes(map(int, color.split(","))))
                    classes.names_by_color[COLOR_FLAG | rgb] = _parse_name(name, class_index)
        elif path.suffix.lower() == ".csv":  # Roboflow: a header, then value,name
            rows = csv.reader(lines, skipinitialspace=True)
            classes.names_by_index = {
                int(row[0]): _parse_name(row[1], int(row[0])) for row in rows if row[0].strip().isdecimal()
            }
        else:
            names = [
                _parse_name(line, line_index)
                for line_index, line in enumerate(line for line in lines if line != "__ignore__")
            ]
            classes.has_implicit_background = bool(names) and names[0] is not None
            classes.names_by_index = dict(enumerate(names, int(classes.has_implicit_background)))
    return classes


def _parse_name(name: str, class_index: int) -> str | None:
    is_background = class_index == 0 and name.strip("_ ").lower() in _BACKGROUND_NAMES
    return None if is_background else name.strip()
