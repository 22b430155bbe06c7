"""Reader for YOLO label files, in the layouts of Ultralytics, Darknet, Roboflow, CVAT and Label Studio."""

import os
import re
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import shapely
import yaml

from ml_backend.errors import InputError
from ml_backend.structures.boxes import Box
from training.datasets.file_index import FileIndex
from training.datasets.files import ImagePathResolver, convert_parse_errors, read_lines
from training.datasets.splits import SPLIT_NAMES, parse_split_name
from training.datasets.structures import ROTATED_BOX_NOTE, BoxInstance, Dataset, ImageRecord

_CLASS_FILE_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LINE_PATTERN = re.compile(r"\d+(\.0*)?(\s+[-+.\deE]+){4,}")
_YAML_NULLS = ("", "~", "null")
_MAX_NORMALIZED_COORDINATE = 2  # a shape may extend beyond the image
_MIN_RECTANGLE_FILL = 0.999
Config = dict[str, Any]


def read_yolo_config(path: Path) -> Config | None:
    """Return the content of a `data.yaml` file, or None if it has no `names`."""
    try:
        # BaseLoader constructs only strings, lists and dicts, so the class names `no` and `007` stay as written.
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    return document if isinstance(document, dict) and "names" in document else None


def list_label_files(index: FileIndex) -> list[Path]:
    """List the text files that belong to an image, and all others in a `labels` directory."""
    return [
        path
        for path in index.list_files(".txt")
        if index.list_matching_images(path)
        or ("labels" in index.list_directory_names(path) and path.name.lower() not in _CLASS_FILE_NAMES)
    ]


def read_yolo(index: FileIndex, config_path: Path | None) -> Dataset:
    config = (config_path and read_yolo_config(config_path)) or {}
    with convert_parse_errors(config_path or index.directory):
        class_names = _read_class_names(index, config)
        splits_by_path = _read_split_entries(index, config)
    dataset = Dataset(declared_classes=[name for _, name in sorted(class_names.items()) if name])
    label_paths = list_label_files(index)
    for label_path in label_paths:
        if image := index.add_image(dataset, index.find_image(dataset, label_path), label_path):
            for line in read_lines(label_path):
                with dataset.skip_malformed_shape(image):
                    _read_line(dataset, image, line, class_names, has_keypoints="kpt_shape" in config)
    _add_background_images(dataset, index, label_paths)
    for image in dataset.images:
        path = Path(os.path.abspath(image.path))
        splits = {split for location in (path, *path.parents) for split in splits_by_path.get(location, ())}
        # `val` often repeats another entry, because Ultralytics requires it.
        if splits and not (len(splits) > 1 and image.split in splits):
            image.split = min(splits, key=SPLIT_NAMES.index)
    _convert_oriented_boxes(dataset)
    return dataset


def _read_class_names(index: FileIndex, config: Config) -> dict[int, str]:
    names = config.get("names")
    if names is None:
        paths = [path for path in index.files if path.name.lower() in _CLASS_FILE_NAMES]
        names = read_lines(min(paths, key=lambda path: len(path.parts))) if paths else []
    if isinstance(names, str):
        raise InputError("`names` must be a list of class names, or a mapping from class index to name.")
    entries = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(class_index): "" if name in _YAML_NULLS else str(name) for class_index, name in entries}


def _read_split_entries(index: FileIndex, config: Config) -> dict[Path, set[str]]:
    """Map the absolute paths of directories and images to the splits that list them."""
    list_paths = [path for path in index.list_files(".txt") if path.parent == index.directory]
    entries = config or {path.stem: path.name for path in list_paths if not index.list_matching_images(path)}
    resolver = ImagePathResolver(index.image_directory)
    splits_by_path = defaultdict(set)
    for key, value in entries.items():
        if (split := parse_split_name(key)) is None or key.lower() == "trainval":
            continue
        for entry in value if isinstance(value, list) else [value]:
            location = None if entry in _YAML_NULLS else _resolve_entry(index.directory, entry)
            if location is None:
                continue
            paths = map(resolver.resolve_path, read_lines(location)) if location.is_file() else [location]
            for path in filter(None, paths):
                splits_by_path[Path(os.path.abspath(path))].add(split)
    return splits_by_path


def _resolve_entry(directory: Path, entry: str) -> Path | None:
    """Find the longest suffix of `entry` in `directory`. Entries often start with `..` or another machine's path."""
    stored_path = PureWindowsPath(entry)
    parts = [part for part in stored_path.parts if part not in ("..", stored_path.anchor)]
    candidates = (directory.joinpath(*parts[start:]) for start in range(len(parts)))
    return next(filter(os.path.exists, candidates), None)


def _read_line(
    dataset: Dataset, image: ImageRecord, line: str, class_names: dict[int, str], has_keypoints: bool
) -> None:
    if not _LINE_PATTERN.fullmatch(line):
        dataset.skip_shape(image, "a YOLO line must be a class index and at least 4 numbers, separated by spaces")
        return
    class_value, *values = map(float, line.split())
    if has_keypoints and len(values) > 4:
        dataset.notes["objects read without their keypoints"] += 1
        values = values[:4]
    # An unpaired last value is a track id if it is written as an integer, and otherwise a confidence.
    extra_value = values.pop() if len(values) % 2 else None
    is_track_id = extra_value is not None and line.split()[-1].isdecimal()
    attributes = {"track_id": int(line.split()[-1])} if is_track_id else {}
    score = None if is_track_id else extra_value
    if max(map(abs, values)) > _MAX_NORMALIZED_COORDINATE:
        dataset.skip_shape(image, "YOLO coordinates must be fractions of the image size")
        return
    if int(class_value) not in class_names:
        dataset.notes["shapes labeled with their class index: no name in data.yaml or classes.txt"] += 1
    label = dataset.resolve_label(class_names.get(int(class_value), int(class_value)))
    points = np.reshape(values, (-1, 2)) * (image.width, image.height)
    if len(points) == 2:
        center, size = points
        box = Box(*(center - size / 2), *(center + size / 2))
        dataset.add_box(image, BoxInstance(label, box, attributes, score))
    else:
        instance = dataset.create_polygon_instance(image, label, [[points]])
        instance.attributes, instance.score = attributes, score
        dataset.add_instance(image, instance)


def _add_background_images(dataset: Dataset, index: FileIndex, label_paths: list[Path]) -> None:
    """In YOLO, an image without a label file is background. A directory without any label file is not labeled."""
    labeled_paths = {path for label_path in label_paths for path in index.list_matching_images(label_path)}
    labeled_directories = {path.parent for path in labeled_paths}
    for path in index.images:
        if path.parent not in labeled_directories:
            dataset.notes["images skipped: no annotation file"] += 1
        elif path not in labeled_paths and index.add_image(dataset, path, path):
            dataset.notes["images read as background: no label file"] += 1


def _convert_oriented_boxes(dataset: Dataset) -> None:
    """Oriented boxes have the syntax of polygons. Assume them if all have 4 vertices, and most are rectangles."""
    instances = [instance for image in dataset.images for instance in image.instances]
    if not instances or any(instance.source_vertex_count != 4 for instance in instances):
        return
    shapes = np.array([instance.shape for instance in instances])
    areas = shapely.area(shapes)
    is_rectangle = areas > _MIN_RECTANGLE_FILL * shapely.area(shapely.oriented_envelope(shapes))
    is_rotated = areas < _MIN_RECTANGLE_FILL * shapely.area(shapely.envelope(shapes))
    if is_rectangle.mean() <= 0.5 or not (is_rectangle & is_rotated).any():
        return
    dataset.notes[ROTATED_BOX_NOTE] += len(instances)
    for image in dataset.images:
        image.box_instances += [
            BoxInstance(instance.label, Box(*shapely.bounds(instance.shape)), instance.attributes, instance.score)
            for instance in image.instances
        ]
        image.instances = []
