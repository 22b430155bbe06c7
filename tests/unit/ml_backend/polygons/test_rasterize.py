import tracemalloc

import numpy as np
import pytest
import shapely
from hypothesis import given
from pycocotools import mask as coco_mask

from ml_backend.polygons.geometry import extract_polygons, make_valid
from ml_backend.polygons.rasterize import compute_rle_boundaries, decode_rle, encode_rle, rasterize_shape, shape_to_rle
from tests.support.geometry import SEEDS

WIDTH, HEIGHT = 20, 17
FULL_IMAGE = shapely.box(0, 0, WIDTH, HEIGHT)


def generate_shape(seed):
    """Return a shape with several parts, often with holes, that may extend past the image."""
    shape = make_valid(shapely.Polygon(np.random.default_rng(seed).uniform(-3, 23, (9, 2))))
    return shape if seed % 2 else FULL_IMAGE.difference(shape)


def assert_outputs_agree(shape):
    mask = rasterize_shape(shape, WIDTH, HEIGHT)
    expected_boundaries = np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False))
    assert compute_rle_boundaries(shape, WIDTH, HEIGHT).tolist() == expected_boundaries.tolist()
    assert shape_to_rle(shape, WIDTH, HEIGHT) == encode_rle(mask)


@given(SEEDS)
def test_mask_rle_and_boundaries_contain_same_pixels(seed):
    assert_outputs_agree(generate_shape(seed))


@pytest.mark.parametrize(
    ("shape", "expected_area"),
    [
        (shapely.Polygon(), 0),
        (FULL_IMAGE, WIDTH * HEIGHT),
        (shapely.box(30, 0, 40, 9), 0),
        (shapely.box(2, 3, 5, 4), 3),
    ],
)
def test_rasterize_shape_handles_empty_and_full_masks(shape, expected_area):
    assert rasterize_shape(shape, WIDTH, HEIGHT).sum() == expected_area
    assert_outputs_agree(shape)


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@given(SEEDS)
def test_rasterize_shape_matches_pycocotools(seed):
    shape = generate_shape(seed)
    expected_mask = np.zeros((HEIGHT, WIDTH), bool)
    for ring in shapely.get_rings(extract_polygons(shape)):
        (rle,) = coco_mask.frPyObjects([shapely.get_coordinates(ring).ravel().tolist()], HEIGHT, WIDTH)
        expected_mask ^= coco_mask.decode(rle).view(bool)
    assert np.array_equal(rasterize_shape(shape, WIDTH, HEIGHT), expected_mask)


@given(SEEDS)
def test_rasterize_shape_sets_pixels_whose_centers_are_inside(seed):
    shape = generate_shape(seed)
    centers = shapely.points(np.indices((WIDTH, HEIGHT)).T + 0.5)
    is_mismatch = rasterize_shape(shape, WIDTH, HEIGHT) != shapely.contains(shape, centers)
    # pycocotools rounds both the vertices and the traced edges to a grid of 0.2 px.
    assert shapely.distance(shape.boundary, centers[is_mismatch]).max(initial=0) < 0.4


@pytest.mark.parametrize("function", [compute_rle_boundaries, shape_to_rle])
def test_rle_memory_is_independent_of_image_size(function):
    annulus = shapely.Point(9000, 9000).buffer(200).difference(shapely.Point(9000, 9000).buffer(50))
    tracemalloc.start()
    function(annulus, 10_000, 10_000)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1_000_000


@pytest.mark.filterwarnings("error")
@given(SEEDS)
def test_decode_rle_inverts_encode_rle_without_warning(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 300, 2)) < rng.choice([0, 1e-4, 0.01, 0.5, 0.999, 1])
    assert np.array_equal(decode_rle(encode_rle(mask)), mask)
