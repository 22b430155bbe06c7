"""Inference: the probe selects prompts, SAM proposes masks, and the classifier ranks them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ml_backend.modeling.checkpoint import Checkpoint
from ml_backend.preannotation.crop_grouping import MAX_CROP_TO_OBJECT_RATIO
from ml_backend.preannotation.few_shot.classifier import ProposalClassifier
from ml_backend.preannotation.few_shot.features import (
    MASK_SIZE,
    FeatureExtractor,
    Tile,
    to_image_coordinates,
    to_tile_coordinates,
)
from ml_backend.preannotation.few_shot.mlp import Mlp
from ml_backend.preannotation.few_shot.probe import ProbeOutput, compute_probe_agreement, run_probe, select_prompts
from ml_backend.preannotation.few_shot.proposals import generate_proposals
from ml_backend.preannotation.few_shot.tiles import compute_containment, list_tiles, select_zoom_tiles
from ml_backend.structures.boxes import (
    Box,
    box_non_max_merge,
    boxes_to_array,
    compute_longer_sides,
    pad_boxes,
    pairwise_iou,
)
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import MIN_DETECTION_SCORE, Detection

_NMS_IOU_THRESHOLD = 0.4
_MIN_ZOOM_BUDGET, _TILES_PER_ZOOM_TILE = 2, 4
_SAME_OBJECT_IOU = 0.4  # between a detection of another detector and one of this detector
_HALF_TRUST_IMAGE_COUNT = 4
_PRIOR_DISCOUNT = 0.3  # of this detector's scores for a class that another detector is certain to see in the image
_OWN_BOX_WEIGHT = 2  # relative to another detector's box of the same object, at equal scores
_CROP_MARGIN_RATIO = 0.05  # of an object's longer side
_HALF_TRUST_OBJECT_COUNT = 30
"""With this many examples of a class, the classifier can halve the score of another detector's detection."""


@dataclass(frozen=True, kw_only=True)
class FewShotDetection(Detection):
    crop: CropRegion | None
    """An encoded tile to segment the object in, or None if another detector proposed it and all are too coarse."""
    descriptor: np.ndarray = field(compare=False, repr=False)
    """float16 of shape (DESCRIPTOR_DIM,). It does not depend on the trained weights, given the mask."""
    class_probabilities: np.ndarray = field(compare=False, repr=False)
    """(class_count,) in the order of `FewShotDetector.classes`, given that this is an object."""


class FewShotDetector:
    def __init__(self, checkpoint: Checkpoint, extractor: FeatureExtractor) -> None:
        """Construction compiles nothing, so a new checkpoint is served at once."""
        config = checkpoint.metadata.detector_config
        assert config
        self.classes, self.threshold = config.classes, config.threshold
        self._tile_size, self._object_counts, self._extractor = config.tile_size, config.object_counts, extractor
        self._trust = config.image_count / (config.image_count + _HALF_TRUST_IMAGE_COUNT)
        self.probe = Mlp.from_state_dict(checkpoint.state_dict, "probe")
        self.classifier = ProposalClassifier.from_state_dict(checkpoint.state_dict)

    def detect(self, image: InputImage, prior_detections: Sequence[Detection] = ()) -> list[Detection]:
        """Return the detections with a score of at least `MIN_DETECTION_SCORE`, by descending score.

        Args:
            prior_detections: Detections of other detectors, with scores on this detector's scale. The classifier
                rescores those whose label is in `classes`. The others keep their scores.
        """
        min_sides = list_tiles(self._tile_size, image.size)
        crops = list(min_sides)
        prior_boxes = boxes_to_array([detection.box for detection in prior_detections])
        prior_tile_indices = compute_containment(crops, prior_boxes).argmax(0)  # the finest tile that contains each
        detections: list[FewShotDetection] = []
        prior_proposals: list[FewShotDetection] = []
        for index, crop in enumerate(crops):
            tile = self._extractor.encode_tile(image, crop, crops[index + 1 :])
            probe_output = run_probe(self.probe, tile)
            detections += self._detect_in_tile(tile, probe_output, min_sides[crop])
            prior_prompts = to_tile_coordinates(prior_boxes[prior_tile_indices == index], crop)
            prior_proposals += self._score_prompts(tile, probe_output, prior_prompts)
        boxes, scores = boxes_to_array([item.box for item in detections]), np.array([item.score for item in detections])
        max_zoom_count = max(_MIN_ZOOM_BUDGET, len(crops) // _TILES_PER_ZOOM_TILE)
        zoom_crops = select_zoom_tiles(boxes, scores, self._tile_size, image.size, max_zoom_count)
        for index, crop in enumerate(zoom_crops):
            tile = self._extractor.encode_tile(image, crop, zoom_crops[index + 1 :])
            detections += self._detect_in_tile(tile, run_probe(self.probe, tile), 0)
        fused = self._fuse_detections(_merge_overlapping(detections), prior_detections, prior_proposals)
        kept = sorted((item for item in fused if item.score >= MIN_DETECTION_SCORE), key=lambda item: -item.score)
        return _assign_finest_crops(kept, crops + zoom_crops, image.size)

    def _detect_in_tile(self, tile: Tile, probe_output: ProbeOutput, min_side: float) -> list[FewShotDetection]:
        """Detect the objects whose longer side is at least `min_side` image pixels, according to the probe."""
        cell_sides = compute_longer_sides(to_image_coordinates(probe_output.boxes, tile.crop))
        prompts = select_prompts(probe_output, cell_sides >= min_side)
        return _merge_overlapping(self._score_prompts(tile, probe_output, prompts))

    def _score_prompts(self, tile: Tile, probe_output: ProbeOutput, prompts: np.ndarray) -> list[FewShotDetection]:
        if not len(prompts):
            return []
        proposals = generate_proposals(self._extractor, tile, prompts)
        output = self.classifier(proposals.descriptors)
        # With few images, the classifier rejects too much that looks new, and the probe's boxes are unreliable.
        trust = self._trust
        is_box_prompt = (prompts[:, 2] > prompts[:, 0])[proposals.prompt_indices]
        evidence = (
            output.objectness ** (0.5 + 0.25 * trust)
            * np.sqrt(output.class_probabilities.max(1))
            * proposals.iou_predictions ** (1 - trust)
            * compute_probe_agreement(probe_output, proposals)
            * np.where(is_box_prompt, 0.5 + 0.5 * trust, 1)
        )
        scores = evidence ** (0.3 + 0.2 * trust)
        box_sizes = np.tile(proposals.boxes[:, 2:] - proposals.boxes[:, :2], 2)
        boxes = to_image_coordinates((proposals.boxes + output.box_offsets * box_sizes).clip(0, MASK_SIZE), tile.crop)
        return [
            FewShotDetection(
                Box(*boxes[index].tolist()),
                self.classes[output.class_probabilities[index].argmax()],
                float(scores[index]),
                crop=tile.crop,
                descriptor=proposals.descriptors[index].astype(np.float16),
                class_probabilities=output.class_probabilities[index],
            )
            for index in np.flatnonzero(scores >= MIN_DETECTION_SCORE)
        ]

    def _fuse_detections(
        self,
        detections: list[FewShotDetection],
        prior_detections: Sequence[Detection],
        prior_proposals: list[FewShotDetection],
    ) -> list[Detection]:
        """Combine each prior detection with the matching ones of `detections`, which are sorted by descending score."""
        if not prior_detections:
            return list(detections)
        weights: dict[str, float] = {}
        for prior in prior_detections:
            discount = _PRIOR_DISCOUNT * prior.score * (1 - self._compute_class_trust(prior.label))
            weights[prior.label] = min(weights.get(prior.label, 1), 1 - discount)
        proposals = [
            replace(item, score=item.score * weights.get(item.label, 1)) for item in detections + prior_proposals
        ]
        proposal_boxes = boxes_to_array([proposal.box for proposal in proposals])
        fused: list[Detection] = []
        is_duplicate = np.zeros(len(proposals), bool)
        for prior in prior_detections:
            prior_box = boxes_to_array([prior.box])
            matches = np.flatnonzero(pairwise_iou(prior_box, proposal_boxes)[0] > _SAME_OBJECT_IOU)
            detection = self._rescore_prior(prior, [proposals[index] for index in matches])
            if len(matches) and (best_index := matches[0]) < len(detections) and prior.label in self.classes:
                # The errors of two independent boxes partly cancel.
                box_weights = (prior.score, _OWN_BOX_WEIGHT * detections[best_index].score)
                box = np.average([prior_box[0], proposal_boxes[best_index]], 0, box_weights)
                detection = replace(detection, box=Box(*box.tolist()))
            fused.append(detection)
            is_duplicate[matches] |= np.array([proposals[index].score <= detection.score for index in matches], bool)
        fused += [proposals[index] for index in range(len(detections)) if not is_duplicate[index]]
        keep_indices, _ = box_non_max_merge(
            boxes_to_array([item.box for item in fused]), np.array([item.score for item in fused]), 0.7
        )
        return [fused[index] for index in keep_indices]

    def _compute_class_trust(self, label: str) -> float:
        """Return a weight that rises from 0 to 1 with the number of training objects of the class `label`."""
        object_count = self._object_counts.get(label, 0)
        return object_count / (object_count + _HALF_TRUST_OBJECT_COUNT)

    def _rescore_prior(self, prior: Detection, matches: list[FewShotDetection]) -> Detection:
        if prior.label not in self.classes:
            return prior
        class_index = self.classes.index(prior.label)
        own_scores = [
            match.score * float(match.class_probabilities[class_index] / match.class_probabilities.max()) ** 0.5
            for match in matches
        ]
        own_score = max(own_scores, default=0.0)
        prior_score = prior.score * (1 - self._compute_class_trust(prior.label) * (1 - own_score))
        score = 1 - (1 - prior_score) * (1 - own_score)
        if not matches:
            return replace(prior, score=score)
        return replace(matches[int(np.argmax(own_scores))], box=prior.box, label=prior.label, score=score, crop=None)


def _assign_finest_crops(
    detections: list[Detection], crops: list[CropRegion], image_size: tuple[int, int]
) -> list[Detection]:
    """Give each `FewShotDetection` the smallest of `crops` that contains it with a margin. One is the full image.

    A box of another detector gets none if that crop exceeds `MAX_CROP_TO_OBJECT_RATIO` times its size.
    """
    crops, boxes = sorted(crops, key=lambda crop: crop.area), boxes_to_array([item.box for item in detections])
    longer_sides = compute_longer_sides(boxes)
    padded_boxes = pad_boxes(boxes, _CROP_MARGIN_RATIO * longer_sides + 1, image_size)
    finest_crops = [crops[index] for index in compute_containment(crops, padded_boxes).argmax(0)]
    return [
        replace(item, crop=crop)
        if isinstance(item, FewShotDetection)
        and (item.crop or max(crop.width, crop.height) <= MAX_CROP_TO_OBJECT_RATIO * longer_side)
        else item
        for item, crop, longer_side in zip(detections, finest_crops, longer_sides, strict=True)
    ]


def _merge_overlapping(detections: list[FewShotDetection]) -> list[FewShotDetection]:
    """Run class-agnostic non-maximum suppression with box voting."""
    boxes, scores = boxes_to_array([item.box for item in detections]), np.array([item.score for item in detections])
    keep_indices, merged_boxes = box_non_max_merge(boxes, scores**2, _NMS_IOU_THRESHOLD)
    return [
        replace(detections[index], box=Box(*box.tolist()))
        for index, box in zip(keep_indices, merged_boxes, strict=True)
    ]
