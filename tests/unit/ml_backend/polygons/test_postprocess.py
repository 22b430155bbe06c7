import shapely
from hypothesis import given

from ml_backend.polygons.rasterize import rasterize_shape
from tests.support.geometry import (
    CANVAS_SIZE,
    SEEDS,
    assert_valid_single_ring,
    generate_blob_logits,
    logits_to_polygon,
    shape_to_logits,
)
from training.evaluation.mask_metrics import compute_iou


@given(SEEDS)
def test_postprocess_polygon_converts_any_mask_to_equivalent_single_ring(seed):
    logits = generate_blob_logits(seed)
    shape = logits_to_polygon(logits)
    assert_valid_single_ring(shape)
    if (logits > 0).sum() > 500:
        assert compute_iou(rasterize_shape(shape, CANVAS_SIZE, CANVAS_SIZE), logits > 0) > 0.96


def test_postprocess_polygon_removes_small_parts_and_holes():
    logits = shape_to_logits(shapely.box(20, 20, 120, 120))
    logits[150, 150], logits[50, 50] = 5, -5
    assert len(logits_to_polygon(logits).exterior.coords) == 5


def test_postprocess_polygon_keeps_two_pixel_object():
    shape = logits_to_polygon(shape_to_logits(shapely.box(7, 9, 9, 10)))
    assert rasterize_shape(shape, CANVAS_SIZE, CANVAS_SIZE).sum() == 2
