"""Decodes CVAT masks with `cvat-sdk`, the reference implementation."""

from cvat_sdk.masks import decode_mask

from ml_backend.polygons.rasterize import rasterize_shape
from training.evaluation.mask_metrics import compute_iou


def compute_cvat_mask_iou(points, shape, image_size):
    """Return the IoU between the `points` of a CVAT mask and a shape in pixels."""
    width, height = image_size
    mask = decode_mask(points, image_width=width, image_height=height)
    return compute_iou(mask, rasterize_shape(shape, width, height))
