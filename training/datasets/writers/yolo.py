"""Writer for Ultralytics' layout: `data.yaml`, and `labels/SPLIT/STEM.txt` for each image in `images/SPLIT`."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import shapely
import yaml

from ml_backend.polygons.single_ring import to_single_ring
from training.datasets.structures import BoxInstance, ImageRecord, Instance
from training.datasets.writers.common import OutputImage, instance_to_shape

_RECTANGLE_NOTE = "boxes written as rectangular polygons: `convert --boxes-to-polygons` segments them"
_DECIMALS = 7  # preserves the bridges of `to_single_ring` in images of up to 20,000 pixels per side


def write_yolo(directory: Path, images: Iterable[OutputImage], class_names: list[str], notes: Counter[str]) -> None:
    """Write polygon rows, or box rows if the dataset has only boxes. Ultralytics cannot load a mixture."""
    output_images = list(images)
    has_polygons = any(image.record.instances for image in output_images)
    class_indices = {name: index for index, name in enumerate(class_names)}
    for image in output_images:
        record, rows = image.record, []
        for instance in record.all_instances:
            values = _to_polygon_values(instance, record) if has_polygons else _to_box_values(instance, record)
            coordinates = " ".join(f"{value:.{_DECIMALS}f}" for value in values.clip(0, 1).ravel())
            rows.append(f"{class_indices[instance.label]} {coordinates}\n")
        if has_polygons:
            notes[_RECTANGLE_NOTE] += len(record.box_instances)
        label_path = directory / "labels" / image.split / image.path.with_suffix(".txt")
        label_path.parent.mkdir(parents=True, exist_ok=True)
        label_path.write_text("".join(rows), encoding="ascii")
    _write_data_yaml(directory, Counter(image.split for image in output_images), class_names, notes)


def _to_polygon_values(instance: Instance | BoxInstance, image: ImageRecord) -> np.ndarray:
    """Return the (N, 2) vertices of one ring, as fractions of the image's width and height."""
    polygon = to_single_ring(instance_to_shape(instance), shapely.box(0, 0, image.width, image.height))
    return shapely.get_coordinates(polygon)[:-1] / (image.width, image.height)


def _to_box_values(instance: Instance | BoxInstance, image: ImageRecord) -> np.ndarray:
    """Return the center and the size, of shape (2, 2), as fractions of the image's width and height."""
    top_left, bottom_right = np.reshape(instance_to_shape(instance).bounds, (2, 2)) / (image.width, image.height)
    return np.array([(top_left + bottom_right) / 2, bottom_right - top_left])


def _write_data_yaml(directory: Path, image_counts: Counter[str], class_names: list[str], notes: Counter[str]) -> None:
    """Without a `path` key, Ultralytics resolves the directories relative to the file, so the dataset can be moved."""
    directories = {split: f"images/{split}" if image_counts[split] else None for split in ("train", "val", "test")}
    if not directories["val"]:
        substitute_split = "test" if directories["test"] else "train"
        directories["val"] = directories[substitute_split]
        note = f"{substitute_split} images are also `val` in data.yaml: Ultralytics requires a validation split"
        notes[note] = image_counts[substitute_split]
    document = directories | {"names": dict(enumerate(class_names))}
    (directory / "data.yaml").write_text(yaml.safe_dump(document, sort_keys=False), encoding="ascii")
