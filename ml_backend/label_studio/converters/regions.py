"""Convert polygon regions to shapes and predictions to result items, with their provenance."""

import hashlib
from collections.abc import Container
from typing import Any

import numpy as np
import shapely
from pydantic import BaseModel, ValidationError
from shapely import Geometry, Polygon

from ml_backend.label_studio.converters.brush_rle import encode_brush_boundaries
from ml_backend.label_studio.converters.prompts import ImageSize
from ml_backend.label_studio.labeling_config import ImageTag
from ml_backend.label_studio.schemas import Region, ResultItem
from ml_backend.polygons.geometry import extract_polygons, make_valid
from ml_backend.polygons.rasterize import compute_rle_boundaries
from ml_backend.polygons.single_ring import cut_keyholes
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.predictions import ExistingPolygon, PolygonPrediction
from ml_backend.utils.serialization import alias_fields

_DECIMALS = 9  # coarser than the editor's rounding errors, and much finer than a bridge's width


class Provenance(BaseModel):
    """How a region was created. Stored with the annotation, under `meta.fourclick`."""

    model_config = alias_fields(shape_fingerprint="shape", crop="window")

    format: int = 1
    model: str
    clicks: int
    """The number of clicks, boxes and strokes, including all corrections."""
    corrections: int = 0
    """The number of prompts after the first prediction."""
    shape_fingerprint: str = ""
    """`compute_shape_fingerprint` of the shape as predicted."""
    hand_edited: bool = False
    """Whether a correction started from a manually drawn or edited shape."""
    crop: tuple[int, int, int, int] | None = None
    label: str | None = None
    """The region's class when fourclick last wrote it. See `resolve_region_class`."""


def compute_shape_fingerprint(value: dict[str, Any]) -> str:
    numbers = np.round(np.array(value.get("points") or value.get("rle") or [], float), _DECIMALS) + 0.0
    return hashlib.sha256(numbers.astype("<f8").tobytes()).hexdigest()[:16]


def compute_region_fingerprint(region: Region) -> str:
    return compute_shape_fingerprint({"points": region.value.points, "rle": region.value.rle})


def get_provenance(region: Region) -> Provenance | None:
    try:
        return Provenance.model_validate((region.meta or {}).get("fourclick"))
    except ValidationError:
        return None


def is_unedited(region: Region) -> bool:
    """Whether the shape has no manual edit. `origin` alone misses some edits, such as a translation."""
    provenance = get_provenance(region)
    if provenance is None:
        return region.origin not in ("manual", "prediction-changed")
    return not provenance.hand_edited and provenance.shape_fingerprint == compute_region_fingerprint(region)


def is_first_suggestion(region: Region) -> bool:
    """Whether the shape is fourclick's first prediction, with no corrective prompt and no manual edit."""
    provenance = get_provenance(region)
    return provenance is not None and not provenance.corrections and provenance.clicks <= 4 and is_unedited(region)


def list_item_labels(result_items: list[ResultItem], *item_types: str) -> list[str]:
    """Return the distinct labels in the result items of `item_types`, such as "labels" or "polygonlabels"."""
    labels: dict[str, None] = {}
    for item in result_items:
        value = item.get("value")
        if item.get("type") in item_types and isinstance(value, dict) and isinstance(value.get(item["type"]), list):
            labels |= dict.fromkeys(map(str, value[item["type"]]))
    return list(labels)


def list_region_classes(region: Region, class_names: Container[str] | None = None) -> list[str]:
    """Return the region's own class, then any other class that the stock editor added from a Labels tag.

    Args:
        region: A polygon or brush region.
        class_names: The project's classes. Other values of a Labels tag are attributes and are skipped.
    """
    selector_labels = list_item_labels(region.result_items, "labels")
    classes = [region.value.label, *(name for name in selector_labels if class_names is None or name in class_names)]
    return [name for name in dict.fromkeys(classes) if name is not None]


def resolve_region_class(region: Region, class_names: Container[str] | None = None) -> str | None:
    """Return the class last chosen for `region`, or None if it has no class or the order is unknown.

    Of two classes, the one that differs from `Provenance.label` was chosen later.
    """
    classes, provenance = list_region_classes(region, class_names), get_provenance(region)
    if len(classes) > 1 and provenance is not None:
        classes = [name for name in classes if name != provenance.label]
    return classes[0] if len(classes) == 1 else None


def has_leftover_clicks(result_items: list[ResultItem], image_tags: dict[str, ImageTag]) -> bool:
    """Whether prompt clicks were submitted, as happens when the stock editor drops a pending suggestion.

    Keypoints of a KeyPointLabels tag are annotations unless they have `is_positive`.
    """
    controls = (control for image_tag in image_tags.values() for control in image_tag.smart_keypoint_controls)
    control_names = {control.name for control in controls if control.type == "keypoint"}
    return any(str(item.get("from_name")) in control_names or "is_positive" in item for item in result_items)


def make_region_id(seed: str) -> str:
    return "fc" + hashlib.sha256(seed.encode()).hexdigest()[:10]


def region_to_shape(region: Region, size: ImageSize) -> Geometry:
    """Return a valid geometry in pixels. It is empty if the region has fewer than 3 points."""
    if len(region.value.points) < 3:
        return Polygon()
    return make_valid(shapely.polygons(np.array(region.value.points) * size / 100))


def to_existing_polygon(region: Region, size: ImageSize) -> ExistingPolygon:
    provenance = get_provenance(region)
    crop = CropRegion(*provenance.crop) if provenance and provenance.crop else None
    return ExistingPolygon(region_to_shape(region, size), crop)


def create_result_items(
    region_id: str, image_tag: ImageTag, label: str | None, item_index: int | None
) -> list[ResultItem]:
    """Return the result items of a new region of class `label`, without a shape."""
    class_control = image_tag.find_class_control(label)
    controls = [class_control] if class_control else []
    if class_control not in image_tag.output_controls:
        controls.insert(0, image_tag.output_control)
    return [
        {"id": region_id, "from_name": control.name, "to_name": image_tag.name, "type": control.type}
        | {"value": {control.type: [label]} if control.type.endswith("labels") else {}}
        | ({} if item_index is None else {"item_index": item_index})
        for control in controls
    ]


def serialize_prediction(
    result_items: list[ResultItem],
    prediction: PolygonPrediction,
    size: ImageSize,
    provenance: Provenance,
    as_brush_mask: bool,
    part_id_prefix: str,
) -> list[ResultItem]:
    """Return a region's `result_items` with the shape of `prediction`.

    Each part after the largest becomes a region with the id `{part_id_prefix}-{index}`, linked by `parentID`.
    """
    shape_values: list[dict[str, Any]]
    if as_brush_mask:
        rle = encode_brush_boundaries(compute_rle_boundaries(prediction.shape, *size), size[0] * size[1])
        shape_values = [{"format": "rle", "rle": rle}]
    else:
        rings = (shapely.get_coordinates(cut_keyholes(part))[:-1] for part in extract_polygons(prediction.shape))
        shape_values = [{"points": np.round(ring * 100 / size, _DECIMALS).tolist(), "closed": True} for ring in rings]
    labels = list_item_labels(result_items, "polygonlabels", "brushlabels", "labels")
    label = labels[0] if len(labels) == 1 else provenance.label
    serialized = []
    for index, shape_value in enumerate(shape_values):
        update = {"shape_fingerprint": compute_shape_fingerprint(shape_value), "label": label}
        metadata = {"fourclick": provenance.model_copy(update=update).model_dump(mode="json")}
        for item in result_items:
            changes = {
                "original_width": size[0],
                "original_height": size[1],
                "origin": "prediction",
                "value": _get_dict(item, "value") | shape_value,
                "meta": _get_dict(item, "meta") | metadata,
                "score": round(prediction.score, 4),
            }
            if index:
                changes |= {"id": f"{part_id_prefix}-{index}", "parentID": item.get("parentID") or item["id"]}
            serialized.append(item | changes)
    return serialized


def _get_dict(item: ResultItem, key: str) -> dict[str, Any]:
    return item[key] if isinstance(item.get(key), dict) else {}
