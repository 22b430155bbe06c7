"""Reader for Pascal VOC XML files, one per image, and for the similar XML of the LabelMe web tool."""

from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

import numpy as np

from ml_backend.structures.boxes import Box
from training.datasets.file_index import FileIndex
from training.datasets.files import convert_parse_errors, normalize_name, read_lines, read_xml
from training.datasets.mask_classes import MaskClasses
from training.datasets.splits import parse_split_name
from training.datasets.structures import Attributes, BoxInstance, Dataset, ImageRecord

_FLAG_TAGS = ("difficult", "truncated", "occluded")
_VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


def read_voc(index: FileIndex, paths: list[Path], dataset: Dataset) -> None:
    """Add the objects in `paths` to `dataset`, which may already have some of the images, with their masks."""
    images_by_path = {image.path: image for image in dataset.images}
    for path in paths:
        root = read_xml(path)
        if root.tag != "annotation":
            dataset.notes["XML files skipped: not in Pascal VOC's format"] += 1
            continue
        stored_stem = PureWindowsPath(_get_text(root, "filename")).stem
        image_path = index.find_image(dataset, path) or index.find_image(dataset, path, stored_stem)
        with convert_parse_errors(path):
            width, height = (int(float(_get_text(root, f"size/{side}") or 0)) for side in ("width", "height"))
        image = images_by_path.get(image_path) if image_path else None
        image = image or index.add_image(dataset, image_path, path, (width, height) if width and height else None)
        if image is None:
            continue
        has_masks = bool(image.instances)
        for element in root.findall("object"):
            with dataset.skip_malformed_shape(image):
                _read_object(dataset, image, element, has_masks)
        if has_masks:
            dataset.merge_redundant_boxes(image)


def infer_voc_classes(paths: list[Path]) -> MaskClasses:
    """Pascal VOC itself has no class file. Return its class indices if `paths` have only its classes."""
    names = {_get_text(element, "name") for path in paths for element in read_xml(path).findall("object")}
    return MaskClasses(dict(enumerate(_VOC_CLASSES, 1)) if names and names <= set(_VOC_CLASSES) else {})


def apply_image_sets(index: FileIndex, dataset: Dataset) -> None:
    """Assign the splits that the files in `ImageSets` list. `train` and `val` take precedence over `trainval`."""
    paths = [path for path in index.list_files(".txt") if "imagesets" in index.list_directory_names(path)]
    splits_by_stem: dict[str, str] = {}
    # For an image in both, the list of the segmentation task takes precedence over that of the detection task.
    for path in sorted(paths, key=lambda path: (path.stem != "trainval", path.parent.name == "Segmentation")):
        if "_" not in path.stem and (split := parse_split_name(path.stem)):  # cat_train.txt lists one class
            splits_by_stem |= {normalize_name(PureWindowsPath(line).name): split for line in read_lines(path)}
    for image in dataset.images:
        image.split = splits_by_stem.get(normalize_name(image.path.stem), image.split)


def _read_object(dataset: Dataset, image: ImageRecord, element: Element, has_masks: bool) -> None:
    if _get_text(element, "deleted") == "1":
        return
    label, attributes = dataset.resolve_label(_get_text(element, "name")), _parse_attributes(element)
    if element.find("part") is not None:
        dataset.notes["objects read without their `part` boxes"] += 1
    rings = [_parse_polygon(polygon) for polygon in element.findall("polygon")]
    if rings and not has_masks and _get_text(element, "type") != "bounding_box":
        instance = dataset.create_polygon_instance(image, label, [[ring] for ring in rings])
        instance.attributes = attributes
        dataset.add_instance(image, instance)
    elif element.find("bndbox") is not None:
        corners = [[float(_get_text(element, f"bndbox/{axis}{end}")) for axis in "xy"] for end in ("min", "max")]
        dataset.add_box(image, BoxInstance(label, Box.from_points((x, y) for x, y in corners), attributes))
    elif rings:
        dataset.add_box(image, BoxInstance(label, Box.from_points(np.concatenate(rings).tolist()), attributes))
    else:
        dataset.skip_shape(image, "no `bndbox` or `polygon`")


def _parse_polygon(polygon: Element) -> np.ndarray:
    """Parse Roboflow's `<x1>`, `<y1>`, ... or LabelMe's `<pt><x>`, `<y>` to (N, 2) XY points in image pixels."""
    columns = [
        [float(node.text or "") for node in polygon.iter() if node.tag.rstrip("0123456789") == axis] for axis in "xy"
    ]
    return np.column_stack(columns)


def _parse_attributes(element: Element) -> Attributes:
    attributes: Attributes = {
        tag: True for tag in _FLAG_TAGS if _get_text(element, tag).lower() in ("1", "true", "yes")
    }
    if (pose := _get_text(element, "pose")) not in ("", "Unspecified"):
        attributes["pose"] = pose
    for attribute in element.findall("attributes/attribute"):
        attributes[_get_text(attribute, "name")] = _get_text(attribute, "value")
    return attributes


def _get_text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
