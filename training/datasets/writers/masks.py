"""Writer for PNG masks: class indices in `masks/SPLIT`, instance indices in `instances/SPLIT`, and `classes.txt`."""

import colorsys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from ml_backend.errors import TooLargeError
from ml_backend.polygons.rasterize import decode_rle
from training.datasets.structures import ImageRecord, Instance
from training.datasets.writers.common import OutputImage

_MAX_CLASSES = 254  # 0 is the background, and loaders ignore 255
_MAX_INSTANCES = np.iinfo(np.uint16).max
_HUE_STEP = 0.382  # the golden angle, which keeps consecutive classes distinct


def write_masks(directory: Path, images: Iterable[OutputImage], class_names: list[str], notes: Counter[str]) -> None:
    if len(class_names) > _MAX_CLASSES:
        raise TooLargeError(f"The masks format stores at most {_MAX_CLASSES} classes, got {len(class_names)}.")
    class_indices = {name: index for index, name in enumerate(class_names, 1)}
    colors = [(0, 0, 0), *(colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.9, 0.9) for index in class_indices.values())]
    palette = bytes(round(255 * channel) for color in colors for channel in color)
    for image in images:
        instances = image.record.instances
        instance_map = _rasterize_instances(image.record, instances, notes)
        class_lookup = np.array([0, *(class_indices[instance.label] for instance in instances)], np.uint8)
        class_image = Image.fromarray(class_lookup[instance_map])
        class_image.putpalette(palette)
        for name, mask_image in (("masks", class_image), ("instances", Image.fromarray(instance_map))):
            path = directory / name / image.split / image.path.with_suffix(".png")
            path.parent.mkdir(parents=True, exist_ok=True)
            mask_image.save(path, bits=8)  # Pillow would pack the indices of a short palette into fewer bits
    lines = [" ".join(name.splitlines()) for name in class_names]
    notes["classes renamed: line breaks replaced"] += sum(map(str.__ne__, lines, class_names))
    (directory / "classes.txt").write_text("\n".join(["background", *lines, ""]), "utf-8", "backslashreplace")


def _rasterize_instances(image: ImageRecord, instances: list[Instance], notes: Counter[str]) -> np.ndarray:
    """Return a uint16 (H, W) map of 1-based indices into `instances`. Where objects overlap, the smaller one wins."""
    if len(instances) > _MAX_INSTANCES:
        raise TooLargeError(f"A mask stores at most {_MAX_INSTANCES} objects, and {image.path} has {len(instances)}.")
    instance_map = np.zeros((image.height, image.width), np.uint16, order="F")  # the order of decoded RLE
    areas = np.array([instance.area for instance in instances], int)
    for index in np.argsort(-areas, kind="stable"):
        instance_map[decode_rle(instances[index].rle)] = index + 1
    visible_areas = np.bincount(instance_map.ravel("K"), minlength=len(instances) + 1)[1:]
    notes["shapes changed: pixels that overlap a smaller object belong to it"] += int((visible_areas < areas).sum())
    return np.ascontiguousarray(instance_map)
