"""The result type of the Python API, and its conversion to other libraries' formats."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
from PIL import Image, ImageDraw
from shapely import MultiPolygon, Polygon

from fourclick.arguments import ImageLike, describe_value, load_pixels, parse_list, parse_strings
from fourclick.label_studio.result_items import parse_single_image_tag, shape_to_result_items
from ml_backend.errors import InputError
from ml_backend.formats import visualization
from ml_backend.formats.coco import polygon_to_coco_fields
from ml_backend.label_studio.converters.regions import Provenance
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.structures.predictions import PolygonPrediction

if TYPE_CHECKING:
    import supervision

_DEFAULT_LABEL = "object"
_IMAGE_PIXELS_PER_FONT_PIXEL = 50
_MIN_FONT_SIZE = 10


@dataclass(frozen=True)
class Outline:
    """The segmentation of one object.

    Attributes:
        shape: The geometry in (x, y) pixels, from the top left corner of the image after EXIF orientation.
        score: The model's estimate of the IoU between `shape` and the object. `detect` multiplies it by the
            detection score. For `find_similar`, it is the confidence that the object matches the examples.
        size: The image's (width, height) in pixels.
        label: The class, if `detect` found the object, or the boxes or examples had labels.
    """

    shape: Polygon | MultiPolygon
    score: float
    size: tuple[int, int]
    label: str | None = None

    def mask(self) -> np.ndarray:
        """Rasterize `shape` to a boolean array of shape (height, width)."""
        return rasterize_shape(self.shape, *self.size)

    def geojson(self) -> dict[str, Any]:
        """Return a GeoJSON feature in pixel coordinates, with `score` and any `label` as properties."""
        geometry = shapely.geometry.mapping(shapely.orient_polygons(self.shape))
        properties = {"score": round(self.score, 4)} | ({} if self.label is None else {"label": self.label})
        return {"type": "Feature", "geometry": geometry, "properties": properties}


OutlinesLike = Outline | Iterable[Outline]


def to_coco(outlines: OutlinesLike, image_id: int, category_ids: Mapping[str, int]) -> list[dict[str, Any]]:
    """Return COCO annotations for the outlines of one image. They have no `id`, as in a COCO results file.

    Args:
        outlines: Empty shapes are omitted.
        image_id: The value of each annotation's `image_id`.
        category_ids: The id of each label. An outline without a label is looked up as "object".
    """
    if not isinstance(image_id, Integral):
        raise InputError(f"image_id must be an integer, got {describe_value(image_id)}.")
    if not isinstance(category_ids, Mapping):
        raise InputError(f"category_ids must map labels to ids, got {describe_value(category_ids)}.")
    annotations = []
    for outline in _parse_outlines(outlines):
        label = outline.label or _DEFAULT_LABEL
        if label not in category_ids:
            raise InputError(f"category_ids has no id for the label {label!r}.")
        if not outline.shape.is_empty:
            fields = {"image_id": int(image_id), "category_id": category_ids[label], "score": round(outline.score, 4)}
            annotations.append(fields | {"iscrowd": 0} | polygon_to_coco_fields(outline.shape))
    return annotations


def to_label_studio(outlines: OutlinesLike, labeling_config: str) -> list[dict[str, Any]]:
    """Return the `result` of a prediction: polygons or brush masks, whichever the labeling config stores.

    Args:
        outlines: Empty shapes are omitted. An outline without a label gets the project's default class.
        labeling_config: The project's XML, with exactly one Image tag.
    """
    if not isinstance(labeling_config, str):
        raise InputError(f"labeling_config must be an XML string, got {describe_value(labeling_config)}.")
    image_tag = parse_single_image_tag(labeling_config)
    provenance = Provenance(model="python", clicks=0)
    result_items = []
    for outline in _parse_outlines(outlines):
        if not outline.shape.is_empty:
            prediction = PolygonPrediction(outline.shape, outline.score)
            region_id = uuid.uuid4().hex[:12]
            result_items += shape_to_result_items(
                region_id, image_tag, outline.label, prediction, outline.size, provenance
            )
    return result_items


def to_supervision(outlines: OutlinesLike, classes: Sequence[str] | None = None) -> "supervision.Detections":
    """Return one detection for each outline, with its box, mask, score and class. It requires `supervision`.

    Args:
        outlines: An empty shape gets an empty mask and a box of zeros. A missing label becomes "object".
        classes: The names that `class_id` indexes. Default: the outlines' labels, sorted.
    """
    items = _parse_outlines(outlines)
    labels = [outline.label or _DEFAULT_LABEL for outline in items]
    class_names = sorted(set(labels)) if classes is None else parse_strings(classes, "classes")
    if unknown_labels := set(labels) - set(class_names):
        raise InputError(f"classes lacks the label {min(unknown_labels)!r}.")
    try:
        import supervision
    except ImportError as error:
        raise InputError(f"to_supervision requires the package supervision: {error}.") from error
    if not items:
        return supervision.Detections.empty()
    return supervision.Detections(
        xyxy=np.nan_to_num(np.array([outline.shape.bounds for outline in items], np.float32)),
        mask=np.stack([outline.mask() for outline in items]),
        confidence=np.array([outline.score for outline in items], np.float32),
        class_id=np.array([class_names.index(label) for label in labels]),
        data={"class_name": np.array(labels)},
    )


def draw_overlay(image: ImageLike, outlines: OutlinesLike) -> Image.Image:
    """Return an RGB copy of `image` with each boundary and label. A notebook displays it inline."""
    items, pixels = _parse_outlines(outlines), load_pixels(image)
    size = (pixels.shape[1], pixels.shape[0])
    if items and items[0].size != size:
        raise InputError(f"outlines belong to an image of size {items[0].size}, got an image of size {size}.")
    shapes = shapely.GeometryCollection([outline.shape for outline in items])
    overlay = Image.fromarray(visualization.draw_overlay(pixels, shapes, ()))
    canvas = ImageDraw.Draw(overlay)
    font_size = max(_MIN_FONT_SIZE, max(size) // _IMAGE_PIXELS_PER_FONT_PIXEL)
    for outline in items:
        if outline.label and not outline.shape.is_empty:
            position = outline.shape.representative_point().coords[0]
            canvas.text(position, outline.label, anchor="mm", stroke_width=1, stroke_fill="black", font_size=font_size)
    return overlay


def _parse_outlines(outlines: Any) -> list[Outline]:
    items = [outlines] if isinstance(outlines, Outline) else parse_list(outlines, "outlines", "Outline objects")
    if not all(isinstance(item, Outline) for item in items):
        raise InputError(f"outlines must be a sequence of Outline objects, got {describe_value(outlines)}.")
    if len({item.size for item in items}) > 1:
        raise InputError("outlines must belong to one image, got several values of `size`.")
    return items
