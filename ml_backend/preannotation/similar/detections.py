"""The contribution of a project's detector to a search for similar objects."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from scipy.special import logit

from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.structures.boxes import boxes_to_array, pairwise_iou
from ml_backend.structures.predictions import ASSUMED_MASK_IOU, Detection

_MIN_LOGIT = -1.5
_MAX_DETECTION_COUNT = 500
_MATCH_IOU = 0.5
_BOX_MISMATCH_PENALTY = 5


@dataclass(frozen=True)
class DetectorEvidence:
    boxes: np.ndarray
    """(N, 4) XYXY in image pixels: the detections of the requested class."""
    logits: np.ndarray
    """(N,) their scores, which are 0 at the detector's threshold."""

    @classmethod
    def from_detections(cls, detections: Sequence[Detection], query: SimilarQuery) -> "DetectorEvidence":
        """Select the class `query.label`, or else the class of the detections that match the examples."""
        boxes = boxes_to_array([detection.box for detection in detections])
        class_votes = Counter[str]()
        example_ious = pairwise_iou(boxes, shapely.bounds(query.examples)).max(1)
        for index in np.flatnonzero(example_ious > _MATCH_IOU).tolist():
            class_votes.update({detections[index].label: detections[index].score})
        label = query.label or max(class_votes, key=class_votes.__getitem__, default=None)
        scores_and_thresholds = [(ASSUMED_MASK_IOU * detection.score, detection.threshold) for detection in detections]
        logits = logit(np.reshape(scores_and_thresholds, (-1, 2)).clip(0.01, 0.99)) @ (1, -1)
        rows = [row for row in np.argsort(-logits) if detections[row].label == label and logits[row] > _MIN_LOGIT]
        return cls(boxes[rows[:_MAX_DETECTION_COUNT]], logits[rows[:_MAX_DETECTION_COUNT]])

    def fuse_logits(self, boxes: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Add to the odds of each of the (N, 4) `boxes` those of the detection that matches it."""
        detection_logits = np.full(len(boxes), -np.inf)
        for box, detection_logit in zip(self.boxes, self.logits, strict=True):
            ious = pairwise_iou(box[None], boxes)[0]
            matched_logits = detection_logit - _BOX_MISMATCH_PENALTY * np.maximum(0.9 - ious, 0)
            detection_logits = np.maximum(detection_logits, np.where(ious > _MATCH_IOU, matched_logits, -np.inf))
        return np.logaddexp(logits, detection_logits)
