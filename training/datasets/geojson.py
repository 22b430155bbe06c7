"""Reader for one GeoJSON file per image, with the same stem. Each feature is one instance, in image pixels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from training.datasets.file_index import FileIndex
from training.datasets.files import read_json
from training.datasets.structures import Attributes, Dataset, ImageRecord

_QUPATH_KEYS = {"classification", "objectType", "object_type", "isLocked"}
_POLYGON_TYPES = ("Polygon", "MultiPolygon")


def read_geojson(index: FileIndex, paths: list[Path]) -> Dataset:
    dataset = Dataset()
    for path in paths:
        if image := index.add_image(dataset, index.find_image(dataset, path), path):
            for feature in _list_features(read_json(path)):
                with dataset.skip_malformed_shape(image):
                    _read_feature(dataset, image, feature)
    index.note_unannotated_images(dataset, paths)
    return dataset


def _read_feature(dataset: Dataset, image: ImageRecord, feature: dict[str, Any]) -> None:
    parts = []
    geometries = list(_iter_geometries(feature.get("geometry", feature)))
    for geometry in geometries:
        if geometry["type"] not in _POLYGON_TYPES:
            dataset.skip_shape(image, "point or line")
            continue
        for rings in [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]:
            parts.append([np.array([point[:2] for point in ring], float).reshape(-1, 2) for ring in rings])
    if geometries and not parts:
        return
    if feature.get("nucleusGeometry"):
        dataset.notes["QuPath cells read without their nucleus"] += 1
    class_name, attributes = _parse_properties(feature.get("properties") or {})
    instance = dataset.create_polygon_instance(image, dataset.resolve_label(class_name), parts)
    instance.attributes = attributes
    dataset.add_instance(image, instance)


def _parse_properties(properties: dict[str, Any]) -> tuple[Any, Attributes]:
    """Return the class name and the remaining properties. In QuPath, `name` is the title of one annotation."""
    attributes = {key: value for key, value in properties.items() if key not in _QUPATH_KEYS}
    classification = properties.get("classification")
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names") or [])
    if classification:
        return classification, attributes
    label_keys = ("label", "class") if properties.keys() & _QUPATH_KEYS else ("label", "class", "name")
    label_key = next((key for key in label_keys if properties.get(key) not in (None, "")), None)
    return attributes.pop(label_key) if label_key else None, attributes


def _list_features(document: Any) -> list[Any]:
    """Accept a FeatureCollection, a list of features, a single feature or a bare geometry."""
    features = document.get("features", [document]) if isinstance(document, dict) else document
    return features if isinstance(features, list) else [features]


def _iter_geometries(geometry: Any) -> Iterator[dict[str, Any]]:
    if geometry and geometry["type"] == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _iter_geometries(member)
    elif geometry:
        yield geometry
