import numpy as np
import pytest
import shapely

from ml_backend.preannotation.similar.detections import DetectorEvidence
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.structures.boxes import Box
from ml_backend.structures.predictions import Detection

DETECTIONS = [
    Detection(Box(left, 0, left + 10, 10), label, score, threshold=0.4)
    for left, label, score in [(0, "cat", 0.8), (20, "cat", 0.9), (40, "dog", 0.9), (60, "cat", 0.06)]
]


@pytest.mark.parametrize(
    ("example_left", "label", "expected_lefts"), [(0, None, [20, 0]), (0, "dog", [40]), (90, None, [])]
)
def test_from_detections_selects_class_by_label_or_examples(example_left, label, expected_lefts):
    query = SimilarQuery([shapely.box(example_left, 0, example_left + 10, 10)], label=label)
    assert DetectorEvidence.from_detections(DETECTIONS, query).boxes[:, 0].tolist() == expected_lefts


def test_fuse_logits_raises_only_detected_box_above_threshold():
    evidence = DetectorEvidence.from_detections(DETECTIONS, SimilarQuery([shapely.box(0, 0, 10, 10)]))
    logits = evidence.fuse_logits(np.array([[20, 0, 30, 10], [40, 0, 50, 10]]), np.array([-3.0, -3.0]))
    assert np.sign(logits).tolist() == [1, -1]
