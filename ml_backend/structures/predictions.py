"""Model outputs, and the existing polygon that a correction starts from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from shapely import Geometry, MultiPolygon, Polygon

from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion


@dataclass(frozen=True)
class PolygonPrediction:
    shape: Polygon | MultiPolygon
    """In image coordinates. Empty if the prompts exclude everything."""
    score: float
    """The predicted IoU of `shape`."""
    crop: CropRegion | None = None
    """The crop in which the mask was predicted."""


@dataclass(frozen=True)
class ExistingPolygon:
    """A polygon to correct, in image coordinates."""

    shape: Geometry
    crop: CropRegion | None = None
    """The crop in which it was predicted. A correction that fits in this crop reuses its cached embedding."""


MIN_DETECTION_SCORE = 0.05
"""Detectors discard boxes with a lower score."""
ASSUMED_MASK_IOU = 0.8
"""Replaces the predicted IoU where boxes are evaluated without being segmented."""


@dataclass(frozen=True)
class Detection:
    box: Box
    label: str
    score: float
    threshold: float = 0
    """The minimum instance score, which is `score` times the polygon's predicted IoU."""


@dataclass(frozen=True)
class MaskPrediction:
    crop: CropRegion
    logits: np.ndarray
    """float32 square array that covers `crop`. Positive values are foreground."""
    iou_prediction: float
    point_features: Any
    """The decoder's feature map for the point head, with POINT_FEATURE_DIM channels. It stays on the device."""
