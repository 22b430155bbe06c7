"""Mask operations that the teachers share."""

from dataclasses import replace

import cv2
import numpy as np

from ml_backend.polygons.rasterize import encode_rle
from training.datasets.structures import Instance

MIN_AGREEMENT_IOU = 0.75
"""A teacher's mask replaces an annotation only if their IoU is at least this."""
DISCOVERED_LABEL = "unnamed"
"""The label of an object that the teacher found and that had no annotation."""


def remove_small_regions(mask: np.ndarray) -> np.ndarray:
    """Remove small components and holes from a bool (H, W) mask."""
    min_area = max(12, 0.002 * mask.sum())
    for _ in ("components", "holes"):  # each pass inverts the mask
        _, component_ids, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        is_large = stats[:, cv2.CC_STAT_AREA] >= min_area
        mask = ~(mask & is_large.take(np.asarray(component_ids, int)))
    return mask


def ignore_boundary_band(instance: Instance) -> Instance:
    """Exclude the boundary from the loss: a coarse polygon is reliable only away from it."""
    radius = round(1 + instance.area**0.5 / 80)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    band = cv2.morphologyEx(instance.decode_mask().view(np.uint8), cv2.MORPH_GRADIENT, kernel)
    return replace(instance, ignore=encode_rle(band))
