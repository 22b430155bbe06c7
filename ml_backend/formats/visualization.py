"""Overlays of polygons and clicks on an image."""

from pathlib import Path

import cv2
import numpy as np
import shapely
from PIL import Image
from shapely import Geometry

from ml_backend.errors import InputError
from ml_backend.formats.images import read_image
from ml_backend.polygons.geometry import extract_polygons
from ml_backend.structures.prompts import Click, ClickType, PromptSequence

GREEN, MAGENTA = (0, 230, 118), (255, 64, 220)
_CLICK_COLORS = {
    ClickType.EXTREME: (255, 214, 0),
    ClickType.CONTOUR: (255, 145, 0),
    ClickType.POSITIVE: (41, 121, 255),
    ClickType.NEGATIVE: (255, 23, 68),
}
_FRACTION_BITS = 4
_IMAGE_PIXELS_PER_LINE_PIXEL = 700


def draw_overlay(
    pixels: np.ndarray, shape: Geometry, prompts: PromptSequence, color: tuple[int, int, int] = GREEN
) -> np.ndarray:
    """Return a copy of uint8 RGB `pixels` (H, W, 3) with the boundary and the clicks, both in image coordinates."""
    overlay = pixels.copy()
    line_width = 1 + max(pixels.shape) // _IMAGE_PIXELS_PER_LINE_PIXEL
    rings = [
        _to_fixed_point(shapely.get_coordinates(ring)) for ring in shapely.get_rings(extract_polygons(shape) or None)
    ]
    cv2.polylines(overlay, rings, True, color, line_width, cv2.LINE_AA, _FRACTION_BITS)
    radius = (2 + line_width) << _FRACTION_BITS
    for prompt in prompts:
        if isinstance(prompt, Click):
            center = _to_fixed_point(np.array(prompt.points[0])).tolist()
            cv2.circle(overlay, center, radius, _CLICK_COLORS[prompt.click_type], -1, cv2.LINE_AA, _FRACTION_BITS)
    return overlay


def save_overlay(output_path: Path, image_path: Path, shape: Geometry, prompts: PromptSequence) -> None:
    if output_path.exists() and output_path.samefile(image_path):
        raise InputError(f"The overlay would overwrite the image {image_path}. Choose another output path.")
    overlay = Image.fromarray(draw_overlay(read_image(image_path), shape, prompts))
    try:
        overlay.save(output_path)
    except (ValueError, KeyError) as error:
        raise InputError(f"{output_path} needs the file extension of an image format, such as .png.") from error


def _to_fixed_point(points: np.ndarray) -> np.ndarray:
    """Convert image coordinates to OpenCV's fixed-point coordinates, in which pixel centers are integers."""
    return np.rint((points - 0.5) * 2**_FRACTION_BITS).astype(np.int32)
