"""Geometry that several annotation formats share."""

import numpy as np

from ml_backend.polygons.rasterize import decode_rle, encode_rle
from training.datasets.structures import ImageRecord, Instance

_ELLIPSE_VERTEX_COUNT = 64


def compute_ellipse_ring(center: np.ndarray, radii: np.ndarray, rotation_degrees: float = 0) -> np.ndarray:
    """Return the (N, 2) XY vertices of an ellipse. `center` and `radii` are XY pixels, and rotation is clockwise."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    return rotate_points(center + radii * np.column_stack([np.cos(angles), np.sin(angles)]), center, rotation_degrees)


def rotate_points(points: np.ndarray, center: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate (N, 2) XY image points clockwise around `center`."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return center + (points - center) @ np.array([[cosine, sine], [-sine, cosine]])


def paste_mask(image: ImageRecord, patch: np.ndarray, left: int, top: int) -> np.ndarray:
    """Return a bool (H, W) mask of `image` with the bool (h, w) `patch` at (left, top), clipped to the image."""
    mask = np.zeros((image.height, image.width), bool)
    rows, columns = np.nonzero(patch)
    rows, columns = rows + top, columns + left
    is_inside = (rows >= 0) & (rows < image.height) & (columns >= 0) & (columns < image.width)
    mask[rows[is_inside], columns[is_inside]] = True
    return mask


def merge_mask(instance: Instance, mask: np.ndarray) -> None:
    """Add a bool (H, W) mask to `instance`, which then has no vector shape."""
    instance.rle = encode_rle(decode_rle(instance.rle) | mask)
    instance.shape = None
