import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from shapely import Point, Polygon

from ml_backend.polygons.local_update import compute_edit_radius
from ml_backend.polygons.postprocess import PolygonOptions, postprocess_polygon
from ml_backend.polygons.single_ring import BRIDGE_WIDTH
from ml_backend.structures.boxes import Box
from ml_backend.structures.prompts import Click, ClickType, Stroke, prompt_to_geometry
from tests.support.geometry import (
    CANVAS_SIZE,
    SEEDS,
    assert_valid_single_ring,
    generate_blob_logits,
    logits_to_polygon,
    shape_to_logits,
)
from tests.support.synthetic_image import polygon_iou

SQUARE = shapely.box(50, 50, 150, 150)
PROMPT_TYPES = st.sampled_from(
    [
        (Click, ClickType.POSITIVE),
        (Click, ClickType.NEGATIVE),
        (Click, ClickType.CONTOUR),
        (Stroke, ClickType.POSITIVE),
        (Stroke, ClickType.NEGATIVE),
    ]
)


def correct_shape(existing_shape, predicted_shape, *prompts):
    return postprocess_polygon(predicted_shape, (CANVAS_SIZE, CANVAS_SIZE), prompts, PolygonOptions(), existing_shape)


def generate_star_polygon(rng):
    angles = np.linspace(0, 2 * np.pi, rng.integers(8, 40), endpoint=False)
    radii = rng.uniform(45, 70, len(angles))
    return Polygon(100 + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)]))


def generate_prompt(rng, prompt_class, click_type):
    x, y = rng.uniform(20, 180, 2)
    if prompt_class is Click:
        return Click(click_type, x, y)
    return Stroke(click_type, ((x, y), tuple(np.add((x, y), rng.uniform(-15, 15, 2)))), rng.uniform(2, 12))


def assert_distant_boundary_unchanged(existing_shape, shape, prompts):
    vertices = shapely.points(shapely.get_coordinates(existing_shape))
    boundary_points = shapely.points(shapely.get_coordinates(existing_shape.segmentize(3)))
    for prompt in prompts:
        location, radius = prompt_to_geometry(prompt), compute_edit_radius(existing_shape, prompt)
        vertices = vertices[shapely.distance(vertices, location) > radius]
        boundary_points = boundary_points[shapely.distance(boundary_points, location) > radius]
    # A bridge or keyhole that ends at a vertex splits it into two, at most BRIDGE_WIDTH away.
    assert shapely.distance(vertices, shapely.extract_unique_points(shape)).max(initial=0) <= BRIDGE_WIDTH
    assert shapely.distance(boundary_points, shape.boundary).max(initial=0) <= BRIDGE_WIDTH


@given(SEEDS, st.lists(PROMPT_TYPES, min_size=1, max_size=3))
def test_correction_keeps_distant_boundary_for_any_prediction(seed, prompt_types):
    rng = np.random.default_rng(seed)
    existing_shape = generate_star_polygon(rng)
    prompts = tuple(generate_prompt(rng, *prompt_type) for prompt_type in prompt_types)
    shape = logits_to_polygon(generate_blob_logits(seed), prompts, existing_shape)
    assert_valid_single_ring(shape)
    assert_distant_boundary_unchanged(existing_shape, shape, prompts)


@given(SEEDS, PROMPT_TYPES, st.sampled_from([-30, -8, 0, 8, 30]))
def test_correction_keeps_distant_boundary_when_prediction_is_dilated_or_eroded(seed, prompt_type, offset):
    rng = np.random.default_rng(seed)
    existing_shape, prompt = generate_star_polygon(rng), generate_prompt(rng, *prompt_type)
    shape = correct_shape(existing_shape, existing_shape.buffer(offset).segmentize(1), prompt)
    assert_valid_single_ring(shape)
    assert_distant_boundary_unchanged(existing_shape, shape, [prompt])


@pytest.mark.parametrize(
    ("prompt", "expected_radius"),
    [
        (Click(ClickType.POSITIVE, 100, 100), 10),
        (Click(ClickType.NEGATIVE, 10, 100), 10),
        (Click(ClickType.POSITIVE, 45, 100), 30),
        (Click(ClickType.CONTOUR, 55, 100), 30),
        (Click(ClickType.NEGATIVE, 90, 100), 85),
        (Stroke(ClickType.NEGATIVE, ((55, 70), (55, 130)), 4), 30),
    ],
)
def test_compute_edit_radius_grows_with_prompt_error(prompt, expected_radius):
    assert compute_edit_radius(SQUARE, prompt) == pytest.approx(expected_radius)


@pytest.mark.parametrize(
    "prompt",
    [
        Click(ClickType.POSITIVE, 100, 60),
        Click(ClickType.CONTOUR, 100, 50),
        Stroke(ClickType.POSITIVE, ((100, 56), (100, 64)), 6),
    ],
)
def test_correction_fills_only_notch_when_prediction_covers_image(prompt):
    notched_square = SQUARE.difference(Polygon([(85, 50), (115, 50), (100, 75)]))
    shape = correct_shape(notched_square, shapely.box(0, 0, CANVAS_SIZE, CANVAS_SIZE).segmentize(1), prompt)
    assert polygon_iou(shape, SQUARE) > 0.99


def test_correction_adds_missing_limb_beyond_edit_radius():
    body, limb = shapely.box(10, 50, 90, 150), shapely.box(90, 94, 195, 106)
    shape = correct_shape(body, body.union(limb).segmentize(1), Click(ClickType.POSITIVE, 95, 100))
    assert polygon_iou(shape, body.union(limb)) > 0.99


@pytest.mark.parametrize(
    "prompt", [Click(ClickType.NEGATIVE, 140, 100), Stroke(ClickType.NEGATIVE, ((130, 100), (150, 100)), 8)]
)
def test_correction_removes_wrongly_included_neighbor(prompt):
    target, neighbor = Point(60, 100).buffer(45), Point(140, 100).buffer(40)
    assert polygon_iou(correct_shape(target.union(neighbor), target, prompt), target) > 0.98


def test_box_prompt_does_not_change_existing_polygon():
    assert correct_shape(SQUARE, SQUARE.buffer(20), Box(30, 30, 170, 170)).equals(SQUARE)


def test_correction_keeps_distant_vertices_and_distant_differences():
    existing_shape = Polygon([(50, 50), (100, 50), (150, 50), (150, 150), (100, 170), (50, 150)])
    predicted_shape = SQUARE.union(shapely.box(150, 90, 180, 110))
    shape = logits_to_polygon(shape_to_logits(predicted_shape), (Click(ClickType.POSITIVE, 165, 100),), existing_shape)
    assert set(existing_shape.exterior.coords) <= set(shape.exterior.coords)
    assert polygon_iou(shape, existing_shape.union(predicted_shape)) > 0.99


@pytest.mark.parametrize(
    ("click_point", "expected_shape"),
    [
        pytest.param((135, 100), SQUARE, id="in the notch"),
        pytest.param((175, 100), shapely.box(50, 50, 190, 150), id="beyond the notch"),
    ],
)
def test_merge_correction_fills_only_notch_that_contains_click(click_point, expected_shape):
    notched_square = SQUARE.difference(shapely.box(120, 85, 150, 115))
    shape = correct_shape(notched_square, shapely.box(50, 50, 190, 150), Click(ClickType.POSITIVE, *click_point))
    assert polygon_iou(shape, expected_shape) > 0.99
