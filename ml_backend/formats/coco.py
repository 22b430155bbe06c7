"""A streaming writer for COCO instance files. Memory use is independent of the number of annotations."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pycocotools import mask as coco_mask
from shapely import Geometry

from ml_backend.errors import InputError
from ml_backend.polygons.rasterize import Rle
from ml_backend.polygons.single_ring import to_flat_rings
from ml_backend.utils.files import open_atomic

FORMAT_VERSION = 1
CocoFields = dict[str, Any]
_FILE_SIGNATURE = b'{"info": {"contributor": "fourclick"'


def polygon_to_coco_fields(shape: Geometry) -> CocoFields:
    left, top, right, bottom = shape.bounds
    return {
        "segmentation": to_flat_rings(shape),
        "area": round(shape.area, 2),
        "bbox": np.round([left, top, right - left, bottom - top], 2).tolist(),
    }


def rle_to_coco_fields(rle: Rle) -> CocoFields:
    return {"segmentation": rle, "area": int(coco_mask.area(rle)), "bbox": coco_mask.toBbox(rle).tolist()}


class CocoWriter:
    """Writes annotations immediately, and collects `images` and `categories` for the end of the file."""

    def __init__(self, file: BinaryIO, classes: Iterable[str]) -> None:
        self.categories = {name: category_id for category_id, name in enumerate(dict.fromkeys(classes), 1)}
        self.images: list[CocoFields] = []
        self.annotation_count = 0
        self._file = file

    def add_image(self, image: CocoFields, instances: Iterable[tuple[str, CocoFields]]) -> None:
        """Add an image with its (class name, annotation fields) pairs. IDs are assigned sequentially from 1."""
        self.images.append({"id": len(self.images) + 1} | image)
        for class_name, fields in instances:
            self.annotation_count += 1
            category_id = self.categories.setdefault(class_name, len(self.categories) + 1)
            annotation = {
                "id": self.annotation_count,
                "image_id": len(self.images),
                "category_id": category_id,
                "iscrowd": 0,
            } | fields
            separator = b",\n" if self.annotation_count > 1 else b"\n"
            self._file.write(separator + json.dumps(annotation).encode())


def validate_output_path(path: Path) -> None:
    """Raise InputError if the parent directory is missing, or `path` is a non-empty file from another program."""
    if not path.parent.is_dir():
        raise InputError(f"The directory {path.parent} does not exist.")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_FILE_SIGNATURE)) not in (b"", _FILE_SIGNATURE):
                raise InputError(f"{path} exists, and fourclick did not write it. Choose another output path.")


@contextmanager
def open_coco_writer(path: Path, description: str, classes: Iterable[str]) -> Iterator[CocoWriter]:
    """Yield a writer. `path` is replaced atomically when the block exits without an exception."""
    validate_output_path(path)
    with open_atomic(path) as file:
        info = {"contributor": "fourclick", "format": FORMAT_VERSION, "description": description}
        file.write(f'{{"info": {json.dumps(info)}, "annotations": ['.encode())
        writer = CocoWriter(file, classes)
        yield writer
        categories = [{"id": category_id, "name": name} for name, category_id in writer.categories.items()]
        file.write(f'\n], "images": {json.dumps(writer.images)}, "categories": {json.dumps(categories)}}}\n'.encode())
