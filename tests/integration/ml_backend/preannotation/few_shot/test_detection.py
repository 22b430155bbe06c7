"""The few-shot detector through the router, on an image that it was not trained on."""

from dataclasses import replace

import numpy as np
import pytest

from ml_backend.errors import WeightsError
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.coco_detector import CocoDetector
from ml_backend.preannotation.detector_router import DetectorRouter
from ml_backend.preannotation.few_shot.proposals import DESCRIPTOR_DIM
from ml_backend.preannotation.few_shot.storage import with_class_settings
from ml_backend.preannotation.instances import predict_instances
from ml_backend.structures.boxes import Box, boxes_to_array, pairwise_iou
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import Detection
from tests.support.scattered_shapes import generate_scene

IMAGE, OBJECTS = generate_scene(1)
TRIANGLE_BOX = next(item.box for item in OBJECTS if item.label == "triangle")
DISC_BOX = next(item.box for item in OBJECTS if item.label == "disc")
CLASSES = {"disc": (), "square": ()}


def create_router(pipeline, detector, **options):
    return DetectorRouter(pipeline.with_model(replace(pipeline.model, detector=detector)), **options)


def list_labels(router, classes=CLASSES):
    return sorted(detection.label for detection in router.detect(IMAGE, classes, None)[0])


@pytest.fixture(scope="module")
def prediction(pipeline, shape_detector):
    return predict_instances(create_router(pipeline, shape_detector), IMAGE, CLASSES, None, PolygonOptions())


def test_predict_instances_finds_each_labeled_shape_after_one_image(prediction):
    boxes = boxes_to_array([Box(*instance.polygon.shape.bounds) for instance in prediction.instances])
    ious = pairwise_iou(boxes, boxes_to_array([item.box for item in OBJECTS]))
    expected_matches = {index: item.label for index, item in enumerate(OBJECTS) if item.label in CLASSES}
    assert len(prediction.instances) == 6
    assert dict(zip(ious.argmax(1), (item.label for item in prediction.instances), strict=True)) == expected_matches
    assert ious.max(1).min() > 0.85


def test_predict_instances_returns_descriptors(prediction):
    assert {detection.descriptor.shape for detection in prediction.detections} == {(DESCRIPTOR_DIM,)}


def test_detect_finds_nothing_in_one_pixel_image(pipeline, shape_detector):
    image = InputImage.from_pixels(np.full((1, 1, 3), 55, np.uint8))
    assert create_router(pipeline, shape_detector).detect(image, CLASSES, None)[0] == []


@pytest.mark.parametrize(
    ("class_thresholds", "withheld_classes", "include_withheld", "expected_classes"),
    [({"disc": 1.0}, [], False, {"square"}), ({}, ["square"], False, {"disc"}), ({}, ["square"], True, {*CLASSES})],
)
def test_detect_applies_class_settings(
    pipeline, shape_detector, class_thresholds, withheld_classes, include_withheld, expected_classes
):
    detector = with_class_settings(shape_detector, class_thresholds, withheld_classes)
    assert set(list_labels(create_router(pipeline, detector, include_withheld=include_withheld))) == expected_classes


def test_detect_keeps_coco_detections_of_trained_and_untrained_classes(pipeline, shape_detector, monkeypatch):
    """The first is new to the classifier, the second is a duplicate, and the third is of a class that it lacks."""
    coco_detections = [
        Detection(TRIANGLE_BOX, "frisbee", 0.98),
        Detection(DISC_BOX, "frisbee", 0.9),
        Detection(Box(0, 0, 12, 12), "kite", 0.98),
    ]
    monkeypatch.setattr(CocoDetector, "detect", lambda *_: coco_detections)
    labels = list_labels(create_router(pipeline, shape_detector), {"disc": ["frisbee"], "Kite": ()})
    assert labels == ["Kite", "disc", "disc", "disc", "disc"]


def test_detect_reports_classes_skipped_after_failed_coco_download(pipeline, shape_detector, monkeypatch):
    def fail_to_download(*_):
        raise WeightsError("No network.")

    monkeypatch.setattr(CocoDetector, "detect", fail_to_download)
    router, classes = create_router(pipeline, shape_detector), {"disc": ["frisbee"], "kite": ()}
    prediction = predict_instances(router, IMAGE, classes, None, PolygonOptions())
    assert [instance.label for instance in prediction.instances] == ["disc"] * 3
    assert prediction.skipped_classes == ["kite"]
