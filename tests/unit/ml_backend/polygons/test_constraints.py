import numpy as np
import pytest
import shapely
from hypothesis import example, given
from hypothesis import strategies as st
from shapely import Point

from ml_backend.structures.prompts import Click, ClickType, Stroke
from tests.support.geometry import (
    SEEDS,
    assert_valid_single_ring,
    generate_blob_logits,
    logits_to_polygon,
    shape_to_logits,
)

CORRECTION_CLICK_TYPES = [ClickType.CONTOUR, ClickType.POSITIVE, ClickType.NEGATIVE]


def generate_separated_clicks(seed):
    """Return 1 to 6 clicks in distinct cells of a 5 x 5 grid, so that they do not conflict."""
    rng = np.random.default_rng(seed)
    cells = rng.permutation(25)[: rng.integers(1, 7)]
    return tuple(
        Click(ClickType(rng.choice(CORRECTION_CLICK_TYPES)), *(40 * np.array(divmod(cell, 5)) + rng.uniform(5, 35, 2)))
        for cell in cells
    )


def is_click_satisfied(shape, click):
    if click.click_type == ClickType.CONTOUR:
        return shape.boundary.distance(Point(click.x, click.y)) <= 2
    return shape.contains(Point(click.x, click.y)) == (click.click_type == ClickType.POSITIVE)


@given(SEEDS)
def test_clicks_are_satisfied_for_any_mask(seed):
    clicks = generate_separated_clicks(seed)
    shape = logits_to_polygon(generate_blob_logits(seed), clicks)
    assert_valid_single_ring(shape)
    assert [click for click in clicks if not is_click_satisfied(shape, click)] == []


@given(SEEDS)
@example(628285)  # the full-width edits for two contour clicks undo each other
def test_clicks_are_satisfied_when_correcting_existing_polygon(seed):
    existing_shape, clicks = logits_to_polygon(generate_blob_logits(seed + 1)), generate_separated_clicks(seed)
    shape = logits_to_polygon(generate_blob_logits(seed), clicks, None if existing_shape.is_empty else existing_shape)
    assert_valid_single_ring(shape)
    assert [click for click in clicks if not is_click_satisfied(shape, click)] == []


@given(SEEDS, st.sampled_from([ClickType.POSITIVE, ClickType.NEGATIVE]))
def test_strokes_are_satisfied_for_any_mask(seed, click_type):
    points = np.random.default_rng(seed).uniform(5, 195, (3, 2))
    shape = logits_to_polygon(generate_blob_logits(seed), (Stroke(click_type, tuple(map(tuple, points)), 8),))
    centerline = shapely.LineString(points)
    violation = centerline.difference(shape) if click_type == ClickType.POSITIVE else centerline.intersection(shape)
    assert_valid_single_ring(shape)
    assert violation.length < 1


def test_distant_contour_click_does_not_create_spike():
    circle = Point(100, 100).buffer(50)
    shape = logits_to_polygon(shape_to_logits(circle), (Click(ClickType.CONTOUR, 100, 35),))
    left, top, right, bottom = shape.difference(circle.buffer(1)).bounds
    assert bottom - top > 10
    assert right - left > bottom - top


@pytest.mark.parametrize("depth", [5, 10, 20, 35, 49])
def test_contour_click_inside_mask_removes_under_one_percent(depth):
    logits = shape_to_logits(Point(100, 100).buffer(50))
    shape = logits_to_polygon(logits, (Click(ClickType.CONTOUR, 100, 50 + depth),))
    assert shape.area > 0.99 * logits_to_polygon(logits).area
