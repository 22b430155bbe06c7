"""Label Studio result items other than polygons, masks and boxes: classifications and ellipses."""

from typing import Any

import numpy as np

from ml_backend.label_studio.labeling_config import ImageTag
from ml_backend.label_studio.schemas import ResultItem
from training.datasets.class_conflicts import is_attribute_control
from training.datasets.shapes import compute_ellipse_ring
from training.datasets.structures import Attributes

_VALUE_KEYS_BY_TYPE = {
    "choices": "choices",
    "textarea": "text",
    "number": "number",
    "rating": "rating",
    "taxonomy": "taxonomy",
    "datetime": "datetime",
}


def is_classification(item: ResultItem) -> bool:
    return str(item.get("type")) in _VALUE_KEYS_BY_TYPE


def parse_attributes(items: list[ResultItem], image_tag: ImageTag | None) -> Attributes:
    """Return the values of the classification controls in `items`, and of Labels controls that are not classes."""
    attributes = {}
    for item in items:
        name = str(item.get("from_name"))
        control = image_tag.get_control(name) if image_tag else None
        is_labels_attribute = image_tag and control and is_attribute_control(control, image_tag)
        value_key = "labels" if is_labels_attribute else _VALUE_KEYS_BY_TYPE.get(str(item.get("type")))
        value: Any = item.get("value")
        if value_key and isinstance(value, dict) and value.get(value_key) not in (None, []):
            attributes[name] = value[value_key]
    return attributes


def convert_ellipse_item(item: ResultItem) -> ResultItem:
    """Convert an ellipse item to a polygon item. Return any other item unchanged."""
    if item.get("type") not in ("ellipse", "ellipselabels"):
        return item
    value = item["value"]
    pixels_per_percent = np.array([item.get("original_width") or 100, item.get("original_height") or 100]) / 100
    center, radii = np.array([[value["x"], value["y"]], [value["radiusX"], value["radiusY"]]]) * pixels_per_percent
    points = compute_ellipse_ring(center, radii, value.get("rotation") or 0) / pixels_per_percent
    polygon_value = {"points": points.tolist(), "polygonlabels": value.get("ellipselabels") or []}
    return item | {"type": item["type"].replace("ellipse", "polygon"), "value": polygon_value}
