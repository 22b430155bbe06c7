"""The search for similar objects on large and crowded images, and with a project's detector."""

import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely

from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.few_shot.fitting import fit_detector
from ml_backend.preannotation.similar.finder import SimilarObjectFinder
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.structures.image import InputImage
from tests.support.scattered_shapes import create_labeled_image
from tests.support.similar_scene import DISCS, IMAGE, SQUARES


@pytest.mark.parametrize(("width", "height", "spacing"), [(8000, 6000, 2000), (600, 500, 50)], ids=["48 MP", "crowded"])
def test_find_returns_each_disc_once_in_bounded_memory(pipeline, width, height, spacing):
    pixels, radius = np.full((height, width, 3), 90, np.uint8), spacing // 3
    centers = [(x, y) for x in range(spacing // 2, width, spacing) for y in range(spacing // 2, height, spacing)]
    for center in centers:
        cv2.circle(pixels, center, radius, (220, 60, 40), cv2.FILLED)
    query = SimilarQuery([shapely.Point(centers[0]).buffer(radius)])
    finder = SimilarObjectFinder()
    finder.find(pipeline, IMAGE, SimilarQuery(DISCS), PolygonOptions())  # loads the networks
    tracemalloc.start()
    try:
        results = finder.find(pipeline, InputImage(f"discs {width}", pixels), query, PolygonOptions())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    cells = [(result.shape.centroid.x // spacing, result.shape.centroid.y // spacing) for result in results]
    assert sorted(cells) == [(x // spacing, y // spacing) for x, y in centers[1:]]
    assert peak_bytes < 400 << 20


def test_find_adds_objects_that_only_project_detector_recognizes(pipeline, tmp_path):
    labels = create_labeled_image(0)
    merged_labels = replace(labels, objects=[replace(item, label="shape") for item in labels.objects])
    detector = fit_detector(pipeline, [merged_labels], tmp_path)
    finder = SimilarObjectFinder()

    def count_found_squares(model):
        results = finder.find(pipeline.with_model(model), IMAGE, SimilarQuery(DISCS[:1]), PolygonOptions())
        return sum(any(result.shape.contains(square.centroid) for result in results) for square in SQUARES)

    assert count_found_squares(pipeline.model) == 0
    assert count_found_squares(replace(pipeline.model, detector=detector)) == 3
