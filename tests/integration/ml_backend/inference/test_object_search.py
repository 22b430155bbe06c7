import cv2
import numpy as np
import pytest
import shapely

from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.structures.image import InputImage
from ml_backend.structures.prompts import Click, ClickType
from tests.support.synthetic_image import polygon_iou


@pytest.mark.parametrize(
    ("image_size", "center", "radius", "large_object_corners"),
    [
        pytest.param((20_000, 300), (13_000, 150), 15, [(11_000, 40), (15_000, 260)], id="panorama"),
        pytest.param((8000, 6000), (5100, 2300), 18, [(3000, 1000), (7000, 4000)], id="small object in 48 MP"),
        pytest.param((8000, 6000), (4000, 3000), 1500, [(100, 100), (1500, 1500)], id="large object in 48 MP"),
    ],
)
def test_segment_finds_object_of_one_inside_click(pipeline, image_size, center, radius, large_object_corners):
    pixels = np.full((*image_size[::-1], 3), 110, np.uint8)
    cv2.rectangle(pixels, *large_object_corners, (60, 120, 60), cv2.FILLED)
    cv2.circle(pixels, center, radius, (170, 130, 90), cv2.FILLED)
    image = InputImage((image_size, center), pixels)
    shape = pipeline.segment(image, (Click(ClickType.POSITIVE, *center),), PolygonOptions()).shape
    assert polygon_iou(shape, shapely.Point(np.add(center, 0.5)).buffer(radius)) > 0.85
