"""Crop margins, the crops that locate an object, and the rule that decides when an object needs a new crop."""

import math

import numpy as np

from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage

BOX_CROP_MARGIN = 0.15
"""Margin on each side of a box prompt or of four extreme clicks, as a fraction of the box's size."""
MASK_CROP_MARGIN = 0.25
"""Margin on each side of a predicted mask's bounding box, which is less certain."""
MAX_CROP_AREA_RATIO = 2.1
"""A crop is replaced when its area reaches this multiple of the area with MASK_CROP_MARGIN."""
_MIN_CROP_MARGIN = 0.02
_MAX_SEARCH_ASPECT_RATIO = 4  # Resizing a longer image to a square distorts its objects too much.
_PANORAMA_WINDOW_ASPECT_RATIO = 3
_SEARCH_ZOOM_FACTOR = 4
_MIN_SEARCH_SIDE = 300


def list_search_crops(prompt_box: Box, image: InputImage) -> list[CropRegion]:
    """Return the crops in which to look for an object of unknown size at `prompt_box`, largest first.

    The first is the full image, or a window of a panorama. Each further one is _SEARCH_ZOOM_FACTOR times smaller.
    """
    prompt_side = math.ceil(2 * max(prompt_box.width, prompt_box.height))
    side = max(image.size)
    if side > _MAX_SEARCH_ASPECT_RATIO * min(image.size):
        side = max(_PANORAMA_WINDOW_ASPECT_RATIO * min(image.size), prompt_side, _MIN_SEARCH_SIDE)
    sides = [side]
    while (side := side // _SEARCH_ZOOM_FACTOR) >= max(_MIN_SEARCH_SIDE, prompt_side):
        sides.append(side)
    center = np.mean(prompt_box.points, 0)
    sizes = np.minimum(np.array(sides)[:, None], image.size)
    corners = np.clip(center - sizes / 2, 0, image.size - sizes).astype(int)
    return [CropRegion(*row) for row in np.hstack([corners, sizes]).tolist()]


def select_crop(current_crop: CropRegion | None, object_box: Box, image: InputImage) -> CropRegion:
    """Return `current_crop`, or a new crop if it is None, too large, or too tight around `object_box`."""
    target_crop = CropRegion.from_box(object_box, MASK_CROP_MARGIN, *image.size)
    if (
        current_crop
        and current_crop.area < MAX_CROP_AREA_RATIO * target_crop.area
        and crop_has_margin(current_crop, object_box, image)
    ):
        return current_crop
    return target_crop


def crop_has_margin(crop: CropRegion, object_box: Box, image: InputImage) -> bool:
    """Return whether `crop` contains `object_box` with a small margin. None is required at the image border."""
    return crop.contains(CropRegion.from_box(object_box, _MIN_CROP_MARGIN, *image.size, context_pixels=1))
