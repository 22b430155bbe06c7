import cv2
import numpy as np
import pytest
import shapely
from shapely import Point, affinity

from ml_backend.polygons.contours import extract_contours
from ml_backend.polygons.postprocess import PolygonOptions, postprocess_polygon
from ml_backend.structures.crop import CropRegion
from tests.support.geometry import logits_to_polygon, shape_to_logits
from tests.support.synthetic_image import polygon_iou


@pytest.mark.parametrize("angle", [0, 10, 45])
def test_rectangle_has_four_vertices_with_subpixel_accuracy(angle):
    rectangle = affinity.rotate(shapely.box(40.3, 60.7, 160.6, 130.2), angle)
    shape = logits_to_polygon(cv2.GaussianBlur(shape_to_logits(rectangle), (0, 0), 1))
    assert len(shape.exterior.coords) == 5
    assert shape.hausdorff_distance(rectangle) < 0.4


@pytest.mark.parametrize("seed", range(10))
def test_noisy_rectangle_with_rounded_corners_has_four_vertices(seed):
    rng = np.random.default_rng(seed)
    rectangle = affinity.rotate(shapely.box(40, 60, 160, 130), rng.uniform(0, 90))
    logits = cv2.GaussianBlur(shape_to_logits(rectangle.buffer(-3).buffer(3)), (0, 0), 1)
    displacements = cv2.resize(rng.normal(0, 0.3, (12, 12, 2)), logits.shape, interpolation=cv2.INTER_CUBIC)
    sampling_grid = (np.indices(logits.shape).T + displacements).astype(np.float32)
    shape = logits_to_polygon(cv2.remap(logits, sampling_grid, None, cv2.INTER_LINEAR))
    assert len(shape.exterior.coords) == 5
    assert polygon_iou(shape, rectangle) > 0.98


def test_detail_trades_vertex_count_for_accuracy():
    circle = Point(100, 100).buffer(90, quad_segs=64)
    contours = extract_contours(shape_to_logits(circle), CropRegion(0, 0, 2222, 2222))
    coarse, default, fine = (
        postprocess_polygon(contours, (2222, 2222), (), PolygonOptions(detail), None) for detail in (0.3, 1, 3)
    )
    assert len(coarse.exterior.coords) < len(default.exterior.coords) < len(fine.exterior.coords)
    assert len(default.exterior.coords) <= 70
    assert polygon_iou(default, affinity.scale(circle, 11.11, 11.11, origin=(0, 0))) > 0.99
