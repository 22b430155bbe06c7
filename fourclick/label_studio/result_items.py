"""Serialization of shapes from outside Label Studio as the result items of a project."""

from typing import Any

import numpy as np
from shapely import Geometry

from ml_backend.errors import InputError
from ml_backend.label_studio.converters.regions import Provenance, create_result_items, serialize_prediction
from ml_backend.label_studio.labeling_config import ImageTag, parse_labeling_config
from ml_backend.label_studio.schemas import ResultItem
from ml_backend.structures.predictions import PolygonPrediction

_PREDICTION_KEYS = ("meta", "score", "origin")


def parse_single_image_tag(labeling_config: str) -> ImageTag:
    image_tags = list(parse_labeling_config(labeling_config).values())
    if len(image_tags) != 1 or image_tags[0].is_value_list:
        raise InputError("The labeling config must have exactly one Image tag, without `valueList`.")
    return image_tags[0]


def shape_to_result_items(
    region_id: str,
    image_tag: ImageTag,
    label: str | None,
    prediction: PolygonPrediction,
    size: tuple[int, int],
    provenance: Provenance | None,
) -> list[ResultItem]:
    """Serialize a shape in image pixels. Without `provenance`, it is marked as manually drawn and has no score."""
    result_items = serialize_prediction(
        create_result_items(region_id, image_tag, image_tag.resolve_class(None, label), None),
        prediction,
        size,
        provenance or Provenance(model="", clicks=0),
        image_tag.outputs_brush_masks,
        region_id,
    )
    if provenance:
        return result_items
    return [
        {key: value for key, value in item.items() if key not in _PREDICTION_KEYS} | {"origin": "manual"}
        for item in result_items
    ]


def find_box_label(image_tag: ImageTag, class_name: str) -> tuple[str, str]:
    """Return the name of the RectangleLabels tag that has the class, and the class as results store it."""
    for control in image_tag.find_controls("rectanglelabels"):
        matches = [label for label in control.labels if label.value.casefold() == class_name.casefold()]
        matches = matches or [label for label in control.labels if label.result_value == class_name]
        if matches:
            return control.name, min(matches, key=lambda label: label.value != class_name).result_value
    raise InputError(f"No RectangleLabels tag has the class {class_name!r}.")


def box_to_result_item(
    region_id: str, image_tag: ImageTag, class_name: str, shape: Geometry, size: tuple[int, int]
) -> ResultItem:
    """Serialize the bounding box of `shape`, which is in pixels of an image of (width, height) `size`."""
    control_name, label = find_box_label(image_tag, class_name)
    (left, top), (right, bottom) = (np.reshape(shape.bounds, (2, 2)) * 100 / size).tolist()
    value: dict[str, Any] = {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
    return {
        "id": region_id,
        "from_name": control_name,
        "to_name": image_tag.name,
        "type": "rectanglelabels",
        "original_width": size[0],
        "original_height": size[1],
        "value": value | {"rectanglelabels": [label]},
    }
