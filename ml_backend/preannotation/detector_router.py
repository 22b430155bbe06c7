"""Routing of each requested class to the detectors that know it: few-shot, dense and pretrained COCO."""

import logging
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ml_backend.errors import WeightsError
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import ModelBundle
from ml_backend.preannotation.coco_detector import COCO_CLASS_IDS, COCO_SCORE_THRESHOLD, CocoDetector
from ml_backend.preannotation.dense_detector import DenseDetector
from ml_backend.preannotation.few_shot.detector import FewShotDetector
from ml_backend.preannotation.few_shot.features import get_feature_extractor
from ml_backend.preannotation.few_shot.storage import get_dense_head, is_few_shot
from ml_backend.structures.boxes import boxes_to_array, pairwise_iou
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import ASSUMED_MASK_IOU, Detection

log = logging.getLogger(__name__)
ClassAliases = Mapping[str, Sequence[str]]
"""Maps each requested class to the other names that a detector may use for it."""
_DUPLICATE_IOU_THRESHOLD = 0.7  # between detections of different detectors


@dataclass(frozen=True)
class ClassAssignment:
    """The detectors that are responsible for each requested class.

    Attributes:
        project_classes: Maps class names of the project detector to requested classes.
        coco_classes: Maps COCO class names to requested classes. A few-shot detector can have the same classes.
        unsupported_classes: Requested classes that neither detector has.
    """

    project_classes: dict[str, str]
    coco_classes: dict[str, str]
    unsupported_classes: list[str]

    @property
    def supported_classes(self) -> list[str]:
        return list(dict.fromkeys([*self.project_classes.values(), *self.coco_classes.values()]))

    def format_warning(self) -> str | None:
        if not self.unsupported_classes:
            return None
        return (
            f"No detector knows {', '.join(map(repr, self.unsupported_classes))} yet. Annotate some tasks to train "
            "a project detector, or set the label's `predicted_values` to a COCO class name."
        )


class _DetectorOutput(NamedTuple):
    detections: list[Detection]
    class_mapping: dict[str, str]
    default_threshold: float


def get_default_classes(model: ModelBundle) -> ClassAliases:
    """Return the classes of the model's detector, or the COCO classes if it has none."""
    config = model.detector.metadata.detector_config if model.detector else None
    if config is None:
        return dict.fromkeys(COCO_CLASS_IDS, ())
    return dict.fromkeys(config.classes + (config.dense_head.classes if config.dense_head else []), ())


def assign_classes(model: ModelBundle, classes: ClassAliases) -> ClassAssignment:
    """Assign each class to the detectors that have it. A dense detector excludes the COCO detector."""
    project_classes = _match_class_names(classes, list(get_default_classes(model)) if model.detector else [])
    remaining = {name: aliases for name, aliases in classes.items() if name not in project_classes.values()}
    coco_classes = _match_class_names(classes if is_few_shot(model.detector) else remaining, list(COCO_CLASS_IDS))
    unsupported_classes = [name for name in remaining if name not in coco_classes.values()]
    return ClassAssignment(project_classes, coco_classes, unsupported_classes)


def _normalize_class_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def _match_class_names(classes: ClassAliases, detector_classes: list[str]) -> dict[str, str]:
    """Map detector class names to requested classes, preferring an exact name, then an alias, then a similar name."""
    requested = {_normalize_class_name(name): name for name in classes}
    requested |= {_normalize_class_name(alias): name for name, aliases in classes.items() for alias in aliases}
    return {
        name: name if name in classes else requested[_normalize_class_name(name)]
        for name in detector_classes
        if _normalize_class_name(name) in requested
    }


class DetectorRouter:
    def __init__(self, pipeline: SegmentationPipeline, include_withheld: bool = False) -> None:
        """With `include_withheld`, the model's `withheld_classes` are detected too, so that they can be evaluated."""
        self.pipeline, self._include_withheld = pipeline, include_withheld
        detector = pipeline.model.detector
        self._config = detector.metadata.detector_config if detector else None
        self._withheld_classes = self._config.withheld_classes if self._config and not include_withheld else []
        self._coco_detector = CocoDetector(pipeline.engine)
        self._coco_weights_unavailable = False
        self._lock = threading.Lock()  # each detector is loaded once, and one call already uses all cores

    def with_model(self, model: ModelBundle) -> "DetectorRouter":
        """Return a router for `model` that shares this one's COCO detector, encoders and caches."""
        router = DetectorRouter(self.pipeline.with_model(model), self._include_withheld)
        router._coco_detector, router._lock = self._coco_detector, self._lock
        return router

    @cached_property
    def _few_shot_detector(self) -> FewShotDetector | None:
        detector = self.pipeline.model.detector
        if detector is None or not is_few_shot(detector):
            return None
        return FewShotDetector(detector, get_feature_extractor(self.pipeline))

    @cached_property
    def _dense_detector(self) -> DenseDetector | None:
        dense_head = get_dense_head(self.pipeline.model.detector)
        return DenseDetector(dense_head, self.pipeline) if dense_head else None

    def detect(
        self, image: InputImage, classes: ClassAliases, threshold: float | None
    ) -> tuple[list[Detection], list[Detection]]:
        """Detect the requested classes.

        Args:
            image: The input image.
            classes: The requested classes. Each detection is labeled with one of these keys.
            threshold: Minimum score, or None for the model's threshold of each class.

        Returns:
            The detections with a score of at least the threshold, and the other detections.
        """
        above_threshold: list[Detection] = []
        below_threshold: list[Detection] = []
        class_thresholds = self._config.class_thresholds if self._config else {}
        for detections, class_mapping, default_threshold in self._run_detectors(image, classes):
            accepted_boxes = boxes_to_array([detection.box for detection in above_threshold])
            for detection in detections:
                if (label := class_mapping.get(detection.label)) is None:
                    continue
                if (pairwise_iou(boxes_to_array([detection.box]), accepted_boxes) > _DUPLICATE_IOU_THRESHOLD).any():
                    continue
                min_score = class_thresholds.get(label, default_threshold) if threshold is None else threshold
                destination = above_threshold if detection.score >= min_score else below_threshold
                destination.append(replace(detection, label=label, threshold=min_score))
        return above_threshold, below_threshold

    def list_encoded_crops(self, image: InputImage, classes: ClassAliases) -> list[CropRegion]:
        """List the tiles of the dense detector, in which its boxes are segmented without another encoder pass."""
        detector = self._dense_detector if self._assign_classes(classes).project_classes else None
        return detector.list_tiles(image) if detector else []

    def list_skipped_classes(self, classes: ClassAliases) -> list[str]:
        """List the classes that `detect` has skipped because the COCO detector's download failed."""
        assignment = self._assign_classes(classes)
        coco_only_classes = {*assignment.coco_classes.values()} - {*assignment.project_classes.values()}
        return sorted(coco_only_classes) if self._coco_weights_unavailable else []

    def _assign_classes(self, classes: ClassAliases) -> ClassAssignment:
        served_classes = {name: aliases for name, aliases in classes.items() if name not in self._withheld_classes}
        return assign_classes(self.pipeline.model, served_classes)

    def _run_detectors(self, image: InputImage, classes: ClassAliases) -> list[_DetectorOutput]:
        """Run the detectors that `classes` needs, in order of priority. A few-shot detector ranks the others' too."""
        assignment = self._assign_classes(classes)
        outputs = []
        with self._lock, self.pipeline.acquire_inference_slot():
            if assignment.project_classes and (detector := self._dense_detector):
                outputs.append(_DetectorOutput(detector.detect(image), assignment.project_classes, detector.threshold))
            if assignment.coco_classes:
                detections = self._detect_coco_classes(image, assignment)
                outputs.append(_DetectorOutput(detections, assignment.coco_classes, COCO_SCORE_THRESHOLD))
            if assignment.project_classes and self._few_shot_detector:
                return [_run_few_shot_detector(self._few_shot_detector, image, assignment, outputs)]
        return outputs

    def _detect_coco_classes(self, image: InputImage, assignment: ClassAssignment) -> list[Detection]:
        """Run the COCO detector. Unavailable weights are an error only if no other detector is in use."""
        if not (self._coco_weights_unavailable and assignment.project_classes):
            try:
                return self._coco_detector.detect(image.pixels, assignment.coco_classes)
            except WeightsError as error:
                if not assignment.project_classes:
                    raise
                self._coco_weights_unavailable = True
                class_names = ", ".join(assignment.coco_classes.values())
                log.warning("Skipping the COCO detector for the classes %s. %s", class_names, error)
        return []


def _run_few_shot_detector(
    detector: FewShotDetector, image: InputImage, assignment: ClassAssignment, prior_outputs: list[_DetectorOutput]
) -> _DetectorOutput:
    """Detect with the other detectors' outputs as proposals, converted to the class names and scores of `detector`."""
    class_mapping = {name: label for name, label in assignment.project_classes.items() if name in detector.classes}
    detector_names = {label: name for name, label in class_mapping.items()}
    class_mapping |= {label: label for label in assignment.supported_classes if label not in detector_names}
    prior_detections = []
    for detections, prior_mapping, prior_threshold in prior_outputs:
        # This power maps the detection score that just passes the source's threshold to the one that passes ours.
        own_log, prior_log = (
            math.log(min(max(threshold / ASSUMED_MASK_IOU, 0.01), 0.99))
            for threshold in (detector.threshold, prior_threshold)
        )
        prior_detections += [
            Detection(detection.box, detector_names.get(label, label), detection.score ** (own_log / prior_log))
            for detection in detections
            if (label := prior_mapping.get(detection.label)) is not None
        ]
    return _DetectorOutput(detector.detect(image, prior_detections), class_mapping, detector.threshold)
