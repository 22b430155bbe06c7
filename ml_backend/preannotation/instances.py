"""Instance segmentation of one image: boxes from a detector or the user are converted to scored polygons."""

from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import shapely

from ml_backend.formats.coco import CocoFields, CocoWriter, polygon_to_coco_fields
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.crop_grouping import assign_shared_crops
from ml_backend.preannotation.detector_router import ClassAliases, DetectorRouter
from ml_backend.preannotation.few_shot.detector import FewShotDetection
from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import Detection, PolygonPrediction

_MAX_COVERED_FRACTION = 0.65


@dataclass(frozen=True)
class InstancePrediction:
    label: str
    polygon: PolygonPrediction
    score: float
    """The detection score times the predicted IoU of the polygon. A user's box has a detection score of 1."""


@dataclass(frozen=True)
class ImagePrediction:
    size: tuple[int, int]
    """(width, height) in pixels."""
    instances: list[InstancePrediction]
    uncertainty: float
    """Approximately the number of objects that the detector or the segmenter is uncertain about."""
    detections: list[Detection] = field(default_factory=list, repr=False)
    """All detections, including those below the threshold. A `FewShotDetection` has a descriptor."""
    skipped_classes: list[str] = field(default_factory=list)
    """Requested classes whose detector could not be downloaded. If there are any, the prediction is incomplete."""

    def to_coco_entry(self) -> tuple[CocoFields, list[tuple[str, CocoFields]]]:
        """Return the image's size and score, and the class and fields of each annotation."""
        fields = {"width": self.size[0], "height": self.size[1], "score": compute_task_score(self.uncertainty)}
        return fields, [(instance.label, _to_coco_fields(instance)) for instance in self.instances]

    def write_coco(self, writer: CocoWriter, image_fields: CocoFields) -> None:
        """Add the image and its instances to `writer`. `image_fields` overrides the default size and score."""
        default_fields, annotations = self.to_coco_entry()
        writer.add_image(default_fields | image_fields, annotations)


def _to_coco_fields(instance: InstancePrediction) -> CocoFields:
    return polygon_to_coco_fields(instance.polygon.shape) | {"score": round(instance.score, 4), "model_labelled": True}


def compute_task_score(uncertainty: float) -> float:
    """Map an uncertainty to a score in (0, 1]. Uncertainty sampling serves the lowest scores first."""
    return round(1 / (1 + uncertainty), 5)


def compute_uncertainty(detections: list[Detection]) -> float:
    """Sum `(4p(1 - p))^2` over the scores: 1 for p = 0.5, and close to 0 for p near 0 or 1."""
    return sum((4 * detection.score * (1 - detection.score)) ** 2 for detection in detections)


def predict_instances(
    router: DetectorRouter, image: InputImage, classes: ClassAliases, threshold: float | None, options: PolygonOptions
) -> ImagePrediction:
    """Detect and segment all objects of `classes`. If `threshold` is None, each detector's default applies."""
    detections, below_threshold = router.detect(image, classes, threshold)
    boxes = [detection.box for detection in detections]
    crops = _select_crops(detections, router.list_encoded_crops(image, classes), image.size)
    # Process the boxes of one crop consecutively, so that it is encoded once even if the embedding cache is small.
    order = sorted(range(len(boxes)), key=lambda index: (crops[index].top, crops[index].left, crops[index].area))
    polygons = {
        index: router.pipeline.predict_in_shared_crop(image, boxes[index], crops[index], options) for index in order
    }
    instances = []
    for index, detection in enumerate(detections):
        score = detection.score * polygons[index].score
        if score >= detection.threshold:
            instances.append(InstancePrediction(detection.label, polygons[index], score))
    detection_uncertainty = compute_uncertainty(detections + below_threshold)
    prediction = _build_image_prediction(image, suppress_covered_polygons(instances), detection_uncertainty)
    return replace(
        prediction, detections=detections + below_threshold, skipped_classes=router.list_skipped_classes(classes)
    )


def _select_crops(
    detections: list[Detection], encoded_crops: list[CropRegion], image_size: tuple[int, int]
) -> list[CropRegion]:
    """Segment a few-shot detection in its encoded tile if it has one, and group the other boxes into new crops."""
    crops = {
        index: item.crop for index, item in enumerate(detections) if isinstance(item, FewShotDetection) and item.crop
    }
    other_indices = [index for index in range(len(detections)) if index not in crops]
    other_crops = assign_shared_crops([detections[index].box for index in other_indices], encoded_crops, image_size)
    crops.update(zip(other_indices, other_crops, strict=True))
    return [crops[index] for index in range(len(detections))]


def suppress_covered_polygons(instances: list[InstancePrediction]) -> list[InstancePrediction]:
    """Remove each instance that is mostly covered by higher-scoring instances of its class.

    Such instances come from a box around a part of an object, or around two objects, which box NMS does not remove.

    Returns:
        The remaining instances, by descending score.
    """
    instances = sorted(instances, key=lambda instance: -instance.score)
    shapes = [instance.polygon.shape for instance in instances]
    tree = shapely.STRtree(shapes)
    keep = np.zeros(len(shapes), bool)
    for index, shape in enumerate(shapes):
        covered_area = sum(
            shape.intersection(shapes[other_index]).area
            for other_index in tree.query(shape)
            if keep[other_index] and instances[other_index].label == instances[index].label
        )
        keep[index] = covered_area <= _MAX_COVERED_FRACTION * shape.area
    return list(compress(instances, keep))


def segment_boxes(
    router: DetectorRouter, image: InputImage, boxes: list[tuple[str, Box]], options: PolygonOptions
) -> ImagePrediction:
    """Segment (label, box) pairs, each in a crop of its own."""
    polygons = [(label, router.pipeline.batch_pipeline.segment(image, (box,), options)) for label, box in boxes]
    instances = [InstancePrediction(label, polygon, polygon.score) for label, polygon in polygons]
    return _build_image_prediction(image, instances, detection_uncertainty=0)


def _build_image_prediction(
    image: InputImage, instances: list[InstancePrediction], detection_uncertainty: float
) -> ImagePrediction:
    non_empty = [instance for instance in instances if not instance.polygon.shape.is_empty]
    mask_uncertainty = sum(1 - instance.polygon.score for instance in non_empty)
    return ImagePrediction(image.size, non_empty, detection_uncertainty + mask_uncertainty)
