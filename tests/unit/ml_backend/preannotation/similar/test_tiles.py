import numpy as np
import pytest

from ml_backend.preannotation.few_shot.tiles import compute_containment
from ml_backend.preannotation.similar.tiles import compute_zoom_tile_limit, list_base_tiles, select_zoom_tiles
from ml_backend.structures.crop import CropRegion


def test_list_base_tiles_is_known_before_example_of_ordinary_size():
    assert list_base_tiles((1242, 375), np.array([[0, 0, 40, 30]])) == list_base_tiles((1242, 375), np.zeros((0, 4)))


def test_list_base_tiles_resolves_small_example():
    assert next(iter(list_base_tiles((8000, 6000), np.array([[0, 0, 60, 60]])))).width < 60 * 448 / 12


@pytest.mark.parametrize("image_size", [(8000, 6000), (60000, 800), (1, 1)])
def test_tile_count_is_bounded_for_tiny_example(image_size):
    boxes = np.array([[0, 0, 0.5, 0.5]])
    crops = list(list_base_tiles(image_size, boxes))
    assert len(crops) + compute_zoom_tile_limit(crops, boxes) <= 192


@pytest.mark.parametrize(("max_count", "expected_covered"), [(1, [False, True, False]), (4, [True, True, False])])
def test_select_zoom_tiles_covers_heaviest_boxes(max_count, expected_covered):
    boxes, weights = np.array([[0, 0, 20, 20], [950, 950, 970, 970], [950, 10, 970, 30]]), np.array([1, 2, 0.1])
    crops = select_zoom_tiles(CropRegion(0, 0, 1000, 1000), (1000, 1000), boxes, weights, max_count)
    assert compute_containment(crops, boxes).any(0).tolist() == expected_covered
