"""Reader for LabelMe's JSON files, one per image."""

import base64
import hashlib
import io
import os
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ml_backend.formats.images import read_image
from ml_backend.structures.boxes import Box
from ml_backend.utils.files import get_cache_directory, write_atomic
from training.datasets.file_index import FileIndex
from training.datasets.files import convert_parse_errors, read_json
from training.datasets.shapes import compute_ellipse_ring, merge_mask, paste_mask
from training.datasets.structures import ROTATED_BOX_NOTE, Attributes, BoxInstance, Dataset, ImageRecord

_IGNORE_LABEL = "__ignore__"
_ROTATED_BOX_TYPES = ("oriented_rectangle", "rotation")
Shape = dict[str, Any]


def is_labelme_document(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("shapes"), list)


def read_labelme(index: FileIndex, paths: list[Path]) -> Dataset:
    dataset = Dataset()
    for path in paths:
        document = read_json(path)
        if not is_labelme_document(document):
            dataset.notes["JSON files skipped: not in LabelMe's format"] += 1
            continue
        with convert_parse_errors(path):
            if image := _add_image(dataset, index, path, document):
                _read_shapes(dataset, image, document["shapes"])
    index.note_unannotated_images(dataset, paths)
    return dataset


def _add_image(dataset: Dataset, index: FileIndex, path: Path, document: dict[str, Any]) -> ImageRecord | None:
    """Prefer the image with the file's stem, since `imagePath` is stale after both files are renamed."""
    stored_path = PureWindowsPath(document.get("imagePath") or "")
    matches = index.list_matching_images(path)
    image_path = next((match for match in matches if match.name == stored_path.name), None)
    image_path = image_path or index.find_image(dataset, path)
    if image_path is None and os.path.isfile(path.parent / stored_path.as_posix()):
        image_path = path.parent / stored_path.as_posix()
    is_embedded = image_path is None and document.get("imageData")
    if is_embedded:
        content = base64.b64decode(document["imageData"])
        image_path = get_cache_directory("images") / hashlib.sha256(content).hexdigest()
        if not image_path.exists():
            write_atomic(image_path, content)
    width, height = document.get("imageWidth"), document.get("imageHeight")
    image = index.add_image(dataset, image_path, path, (int(width), int(height)) if width and height else None)
    if image:
        image.attributes = _parse_attributes(document)
        image.original_name = stored_path.name if is_embedded else None
    return image


def _read_shapes(dataset: Dataset, image: ImageRecord, shapes: list[Shape]) -> None:
    """Shapes with the same label and `group_id` are the parts of one instance."""
    parts_by_instance = defaultdict(list)
    for shape_index, shape in enumerate(shapes):
        with dataset.skip_malformed_shape(image):
            shape_type = shape.get("shape_type") or "polygon"
            label = dataset.resolve_label(shape.get("label"))
            if shape_type in ("rectangle", *_ROTATED_BOX_TYPES):
                if shape_type in _ROTATED_BOX_TYPES:
                    dataset.notes[ROTATED_BOX_NOTE] += 1
                box = Box.from_points(_parse_points(shape).tolist())
                dataset.add_box(image, BoxInstance(label, box, _parse_attributes(shape)))
            elif shape_type in ("polygon", "circle", "mask"):
                group_id = None if label == _IGNORE_LABEL else shape.get("group_id")
                is_single = group_id is None and label != _IGNORE_LABEL
                parts_by_instance[label, group_id, shape_index if is_single else None].append(shape)
            else:
                dataset.skip_shape(image, f"unsupported type {shape_type!r}")
    for (label, *_), parts in parts_by_instance.items():
        with dataset.skip_malformed_shape(image):
            _add_instance(dataset, image, label, parts)


def _add_instance(dataset: Dataset, image: ImageRecord, label: str, parts: list[Shape]) -> None:
    mask_parts = [part for part in parts if part.get("shape_type") == "mask"]
    rings = [[_parse_ring(part)] for part in parts if part.get("shape_type") != "mask"]
    instance = dataset.create_polygon_instance(image, label, rings)
    for part in mask_parts:
        patch = read_image(io.BytesIO(base64.b64decode(part["mask"])))[..., 0] > 0
        left, top = _parse_points(part).min(axis=0)
        merge_mask(instance, paste_mask(image, patch, int(left), int(top)))
    if any(part.get("shape_type") in ("circle", "mask") for part in parts):
        instance.source_vertex_count = None
    for part in reversed(parts):
        instance.attributes |= _parse_attributes(part)
    if label == _IGNORE_LABEL:
        image.ignore = instance.rle
    else:
        dataset.add_instance(image, instance)


def _parse_points(shape: Shape) -> np.ndarray:
    return np.array(shape["points"], float).reshape(-1, 2)


def _parse_ring(shape: Shape) -> np.ndarray:
    if shape.get("shape_type") != "circle":
        return _parse_points(shape)
    center, edge_point = _parse_points(shape)
    return compute_ellipse_ring(center, np.full(2, np.linalg.norm(edge_point - center)))


def _parse_attributes(entry: dict[str, Any]) -> Attributes:
    description = {"description": entry["description"]} if entry.get("description") else {}
    return dict(entry.get("flags") or {}) | dict(entry.get("attributes") or {}) | description
