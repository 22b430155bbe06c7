"""What the format writers and the Label Studio import share: image files and the polygons of instances."""

import io
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from pathlib import PurePosixPath

import shapely
from PIL import Image
from pycocotools import mask as coco_mask
from shapely import Geometry

from ml_backend.errors import InputError
from ml_backend.formats.images import normalize_image_file, read_image
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.geometry import make_valid
from ml_backend.polygons.rasterize import shape_to_rle
from training.datasets.structures import BoxInstance, ImageRecord, Instance

_SIMPLIFICATION_TOLERANCES = (1, 0.5, 0.25)  # pixels
_COLLINEAR_TOLERANCE = 0.01  # pixels


@dataclass(frozen=True)
class OutputImage:
    record: ImageRecord
    split: str
    """train, val or test."""
    path: PurePosixPath
    """Relative to `images/SPLIT`."""


def count_ignore_masks(image: ImageRecord) -> int:
    return bool(image.ignore) + sum(bool(instance.ignore) for instance in image.instances)


def read_image_file(
    image: ImageRecord, supported_extensions: Container[str], max_pixels: int, notes: Counter[str]
) -> tuple[bytes, str] | None:
    """Return the content and the extension of an upright image file, or None, with a note, if it is unreadable."""
    try:
        original_content = image.path.read_bytes()
        content, extension = normalize_image_file(original_content, max_pixels)
    except (InputError, OSError) as error:
        notes[f"images skipped: {error.strerror if isinstance(error, OSError) else error}"] += 1
        return None
    if extension not in supported_extensions:
        notes[f"images converted to 8-bit PNG: the destination does not support {extension}"] += 1
        buffer = io.BytesIO()
        Image.fromarray(read_image(io.BytesIO(content), max_pixels)).save(buffer, "PNG")
        return buffer.getvalue(), ".png"
    if content != original_content:
        notes["images re-encoded: EXIF orientation applied"] += 1
    return content, extension


def instance_to_shape(instance: Instance | BoxInstance, min_iou: float = 1) -> Geometry:
    """Return the instance's polygon in image pixels, or trace its mask if it has none.

    A traced polygon is simplified as far as its rasterization keeps an IoU of `min_iou` with the mask.
    """
    if isinstance(instance, BoxInstance):
        return instance.box.to_polygon()
    if instance.shape is not None:
        return instance.shape
    height, width = instance.rle["size"]
    contours = make_valid(mask_to_polygons(instance.decode_mask()))
    for tolerance in _SIMPLIFICATION_TOLERANCES:
        shape = make_valid(contours.simplify(tolerance))
        if coco_mask.iou([shape_to_rle(shape, width, height)], [instance.rle], [False]).item() >= min_iou:
            return shape
    return make_valid(shapely.simplify(contours, _COLLINEAR_TOLERANCE))
