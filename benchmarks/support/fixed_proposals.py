"""A fast substitute for a detector's test run: proposals are computed once, and each fitted classifier ranks them."""

from dataclasses import dataclass

import numpy as np

from ml_backend.preannotation.few_shot.detector import FewShotDetector
from ml_backend.preannotation.few_shot.features import (
    MASK_SIZE,
    FeatureExtractor,
    to_image_coordinates,
    to_tile_coordinates,
)
from ml_backend.preannotation.few_shot.labels import LabeledImage
from ml_backend.preannotation.few_shot.proposals import generate_proposals
from ml_backend.preannotation.few_shot.tiles import compute_containment, list_tiles
from ml_backend.structures.boxes import Box, box_non_max_merge, boxes_to_array
from ml_backend.structures.predictions import Detection

_GRID_SIZE = 4
_NMS_IOU_THRESHOLD = 0.4
_MIN_SCORE = 1e-6  # Box voting needs positive weights.


@dataclass(frozen=True)
class FixedProposals:
    boxes: np.ndarray
    """(N, 4) XYXY in image pixels."""
    descriptors: np.ndarray
    iou_predictions: np.ndarray

    def rank(self, detector: FewShotDetector) -> list[Detection]:
        """Return the proposals that survive non-maximum suppression, by descending score."""
        output = detector.classifier(self.descriptors)
        scores = output.objectness * np.sqrt(output.class_probabilities.max(1)) * self.iou_predictions
        labels = [detector.classes[index] for index in output.class_probabilities.argmax(1)]
        indices, boxes = box_non_max_merge(self.boxes, scores.clip(_MIN_SCORE), _NMS_IOU_THRESHOLD)
        return [Detection(Box(*box), labels[index], scores[index]) for index, box in zip(indices, boxes, strict=True)]


def compute_fixed_proposals(extractor: FeatureExtractor, labels: LabeledImage, tile_size: int) -> FixedProposals:
    """Prompt SAM on a grid in each tile, and at each object's center in the finest tile that contains the object."""
    image = labels.load_image()
    crops = list(list_tiles(tile_size, image.size))
    object_boxes = boxes_to_array([item.box for item in labels.objects])
    tile_indices = compute_containment(crops, object_boxes).argmax(0)
    grid_points = (np.indices((_GRID_SIZE, _GRID_SIZE)).reshape(2, -1).T + 0.5) * MASK_SIZE / _GRID_SIZE
    parts = []
    for index, crop in enumerate(crops):
        centers = to_tile_coordinates(object_boxes[tile_indices == index], crop).reshape(-1, 2, 2).mean(1)
        prompts = np.tile(np.vstack([grid_points, centers]), 2)
        proposals = generate_proposals(extractor, extractor.encode_tile(image, crop), prompts)
        parts.append((to_image_coordinates(proposals.boxes, crop), proposals.descriptors, proposals.iou_predictions))
    return FixedProposals(*map(np.concatenate, zip(*parts, strict=True)))
