"""Reader for the XML format "CVAT for images"."""

from collections import defaultdict
from xml.etree.ElementTree import Element

import numpy as np

from ml_backend.errors import InputError
from ml_backend.structures.boxes import Box
from training.datasets.files import ImagePathResolver
from training.datasets.shapes import compute_ellipse_ring, merge_mask, paste_mask, rotate_points
from training.datasets.splits import parse_split_name
from training.datasets.structures import ROTATED_BOX_NOTE, Attributes, BoxInstance, Dataset, ImageRecord


def read_cvat(root: Element, resolver: ImagePathResolver) -> Dataset:
    if root.find("track") is not None:
        raise InputError('The format "CVAT for video" is not supported. Export the task as "CVAT for images".')
    labels = [label for label in root.findall("meta/*/labels/label") if label.findtext("type") != "tag"]
    dataset = Dataset(declared_classes=[name for label in labels if (name := label.findtext("name"))])
    for element in root.findall("image"):
        subset, file_name = element.get("subset", ""), element.attrib["name"]
        size = (int(element.attrib["width"]), int(element.attrib["height"])) if element.get("width") else None
        if image := dataset.add_image(resolver.resolve_path(f"{subset}/{file_name}" if subset else file_name), size):
            image.split = parse_split_name(subset or root.findtext("meta/*/subset") or "")
            _read_shapes(dataset, image, element)
    return dataset


def _read_shapes(dataset: Dataset, image: ImageRecord, image_element: Element) -> None:
    """Shapes with the same label and `group_id` are the parts of one instance."""
    parts_by_instance = defaultdict(list)
    for shape_index, shape in enumerate(image_element):
        with dataset.skip_malformed_shape(image):
            if shape.tag == "tag":
                image.attributes[shape.attrib["label"]] = _parse_attributes(shape) or True
            elif shape.tag == "box":
                _add_box(dataset, image, shape)
            elif shape.tag in ("polygon", "ellipse", "mask"):
                group_id = int(shape.get("group_id") or 0)
                parts_by_instance[shape.get("label"), group_id, None if group_id else shape_index].append(shape)
            else:
                dataset.skip_shape(image, f"unsupported type `{shape.tag}`")
    for (label, *_), parts in parts_by_instance.items():
        with dataset.skip_malformed_shape(image):
            rings = [[_parse_ring(part)] for part in parts if part.tag != "mask"]
            instance = dataset.create_polygon_instance(image, dataset.resolve_label(label), rings)
            for part in reversed(parts):
                instance.attributes |= _parse_attributes(part)
                if part.tag != "polygon":
                    instance.source_vertex_count = None
                if part.tag == "mask":
                    merge_mask(instance, _decode_mask(image, part))
            dataset.add_instance(image, instance)


def _add_box(dataset: Dataset, image: ImageRecord, shape: Element) -> None:
    corners = np.array([_parse_numbers(shape, x, y) for x in ("xtl", "xbr") for y in ("ytl", "ybr")])
    if rotation := float(shape.get("rotation") or 0):
        dataset.notes[ROTATED_BOX_NOTE] += 1
        corners = rotate_points(corners, corners.mean(axis=0), rotation)
    label = dataset.resolve_label(shape.get("label"))
    dataset.add_box(image, BoxInstance(label, Box.from_points(corners.tolist()), _parse_attributes(shape)))


def _parse_ring(shape: Element) -> np.ndarray:
    if shape.tag == "ellipse":
        center, radii = _parse_numbers(shape, "cx", "cy"), _parse_numbers(shape, "rx", "ry")
        return compute_ellipse_ring(center, radii, float(shape.get("rotation") or 0))
    return np.array([point.split(",") for point in shape.attrib["points"].split(";")], float).reshape(-1, 2)


def _decode_mask(image: ImageRecord, shape: Element) -> np.ndarray:
    """Decode the row-major run lengths of a mask's bounding box to a bool (H, W) mask of `image`."""
    left, top, width, height = map(int, _parse_numbers(shape, "left", "top", "width", "height"))
    run_lengths = [int(count) for count in shape.attrib["rle"].split(",")]
    if sum(run_lengths) != width * height or width * height > (image.width + 1) * (image.height + 1):
        raise ValueError("`rle` must sum to `width` * `height`, within the image's size")
    patch = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(height, width)
    return paste_mask(image, patch, left, top)


def _parse_numbers(shape: Element, *names: str) -> np.ndarray:
    return np.array([shape.attrib[name] for name in names], float)


def _parse_attributes(shape: Element) -> Attributes:
    attributes: Attributes = {node.attrib["name"]: node.text or "" for node in shape.findall("attribute")}
    return attributes | ({"occluded": True} if shape.get("occluded") == "1" else {})
