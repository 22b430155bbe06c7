"""Label maps and their augmentation. A label map is a uint8 (H, W) array of OBJECT_BIT and IGNORE_BIT flags."""

import cv2
import numpy as np

from training.datasets.structures import ImageRecord, Instance

BACKGROUND_LABEL = 0
OBJECT_BIT = 1
IGNORE_BIT = 2
_MIN_CONTACT_AREA = 30


def build_label_map(image_record: ImageRecord, instance: Instance) -> np.ndarray:
    """Return the label map of `instance` at the image's resolution. Other instances are background."""
    ignore_mask = ~image_record.compute_valid_mask(instance)
    return instance.decode_mask().astype(np.uint8) + IGNORE_BIT * ignore_mask.view(np.uint8)


def merge_adjacent_instance(
    image_record: ImageRecord, instance: Instance, label_map: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Add a random touching instance of comparable area to the `label_map` of `instance`, if there is one.

    The extent of an object is the annotator's choice: a rider and a horse may be one polygon.
    """
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
    dilated_mask = cv2.dilate(label_map & OBJECT_BIT, kernel).view(bool)
    for index in rng.permutation(len(image_record.instances)):
        neighbor = image_record.instances[index]
        if neighbor is instance or not 0.1 < neighbor.area / instance.area < 10:
            continue
        neighbor_mask = neighbor.decode_mask()
        if neighbor_mask[dilated_mask].sum() > _MIN_CONTACT_AREA:
            merged = label_map | build_label_map(image_record, neighbor)
            gap_mask = dilated_mask & cv2.dilate(neighbor_mask.view(np.uint8), kernel).view(bool)
            return merged | (cv2.morphologyEx(merged & OBJECT_BIT, cv2.MORPH_CLOSE, kernel) & gap_mask)
    return label_map


def truncate_instance(label_map: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Remove 10 to 40% of the instance beyond a random parabola, which gives it a boundary with no visible edge."""
    rows, columns = np.nonzero(label_map & OBJECT_BIT)
    points = (columns + 1j * rows) * np.exp(2j * np.pi * rng.random())
    points -= points.mean()
    heights = points.real + rng.normal(0, 0.3) * points.imag**2 / (1 + points.imag.std())
    is_removed = heights > np.quantile(heights, rng.uniform(0.6, 0.9))
    truncated = label_map.copy()
    truncated[rows[is_removed], columns[is_removed]] = BACKGROUND_LABEL
    return truncated


def perturb_boundary(label_map: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shift the boundary by a smooth random field with a random mean.

    Annotators draw consistently wide or tight. The model learns to infer that bias from a few corrections.
    """
    mask = label_map & OBJECT_BIT > 0
    inner_distance, outer_distance = (
        cv2.distanceTransform(region.view(np.uint8), cv2.DIST_L2, 5) for region in (mask, ~mask)
    )
    signed_distance = cv2.GaussianBlur(inner_distance - outer_distance + 0.5 - mask, (0, 0), 0.7)
    offsets = cv2.resize(rng.normal(rng.normal(), 0.7, (5, 5)), label_map.shape[::-1], interpolation=cv2.INTER_CUBIC)
    perturbed_mask = signed_distance + offsets * (0.5 + 0.015 * mask.sum() ** 0.5) > 0
    return label_map & IGNORE_BIT | perturbed_mask


def resize_label_map(label_map: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize to `size` = (width, height). A flag is set where it covers more than half of the output pixel."""
    if label_map.shape[::-1] == size:
        return label_map
    object_mask, ignore_mask = (
        cv2.resize(255 * (label_map & bit > 0).view(np.uint8), size, interpolation=cv2.INTER_AREA) > 127
        for bit in (OBJECT_BIT, IGNORE_BIT)
    )
    return object_mask.astype(np.uint8) + IGNORE_BIT * ignore_mask.view(np.uint8)
