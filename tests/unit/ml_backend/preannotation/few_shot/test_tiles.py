import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ml_backend.preannotation.few_shot.labels import LabeledImage, LabeledObject
from ml_backend.preannotation.few_shot.tiles import (
    compute_containment,
    list_tiles,
    sample_augmented_tile,
    select_tile_size,
    select_training_tiles,
    select_zoom_tiles,
)
from ml_backend.structures.boxes import Box, boxes_to_array
from ml_backend.structures.crop import CropRegion


@st.composite
def boxes_in_images(draw):
    width, height = draw(st.integers(1, 3000)), draw(st.integers(1, 3000))
    left, top = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
    return Box(left, top, draw(st.integers(left + 1, width)), draw(st.integers(top + 1, height))), (width, height)


@pytest.mark.parametrize(
    ("object_side", "expected_tile_size"), [(0, 288), (8, 288), (21, 384), (50, 864), (1e5, 14762)]
)
def test_select_tile_size_follows_object_size(object_side, expected_tile_size):
    assert select_tile_size(np.array([[0, 0, object_side, object_side / 2]])) == expected_tile_size


@given(boxes_in_images())
def test_list_tiles_makes_some_tile_responsible_for_each_box(box_and_size):
    box, image_size = box_and_size
    min_sides = list_tiles(384, image_size)
    is_large_enough = max(box.width, box.height) >= np.array(list(min_sides.values()))
    assert (compute_containment(list(min_sides), boxes_to_array([box]))[:, 0] & is_large_enough).any()


@given(boxes_in_images(), st.sampled_from([0.6, 1.5]))
def test_sample_augmented_tile_stays_inside_image(box_and_size, scale):
    box, image_size = box_and_size
    labels = LabeledImage("", None, [LabeledObject("a", box)])
    crop = sample_augmented_tile(labels, 384, image_size, scale, np.random.default_rng(0))
    assert CropRegion(0, 0, *image_size).contains(crop)


def test_select_training_tiles_covers_rare_class_and_negative_in_large_image():
    frequent = [LabeledObject("a", Box(x, y, x + 20, y + 20)) for x in range(0, 3000, 500) for y in range(0, 3000, 500)]
    rare, negative = Box(7000, 5000, 7020, 5020), Box(5000, 100, 5020, 120)
    labels = LabeledImage("", None, [*frequent, LabeledObject("b", rare)], [negative])
    _, *fine_tiles = select_training_tiles(labels, 384, (8000, 6000))
    assert len(fine_tiles) == 3
    assert compute_containment(fine_tiles, boxes_to_array([rare, negative])).any(0).all()


def test_select_training_tiles_adds_zoom_tile_for_small_object():
    labels = LabeledImage("", None, [LabeledObject("a", Box(390, 390, 400, 400))])
    assert select_training_tiles(labels, 384, (400, 400)) == [
        CropRegion(0, 0, 400, 400),
        CropRegion(200, 200, 200, 200),
    ]


@given(boxes_in_images())
def test_select_zoom_tiles_stays_inside_image(box_and_size):
    box, image_size = box_and_size
    crops = select_zoom_tiles(boxes_to_array([box]), np.ones(1), 384, image_size, 2)
    assert all(CropRegion(0, 0, *image_size).contains(crop) for crop in crops)


@pytest.mark.parametrize(
    ("box_side", "weights", "max_count", "expected_containment"),
    [
        (10, [0.4, 0.4, 0.6], 3, [[True, True, False], [False, False, True]]),
        (10, [0.3, 0.3, 0.9], 1, [[False, False, True]]),
        (10, [0.2, 0.2, 0.4], 3, []),
        (40, [1, 1, 1], 3, []),
    ],
)
def test_select_zoom_tiles_covers_highest_weight_of_small_boxes(box_side, weights, max_count, expected_containment):
    corners = np.array([[20, 20], [120, 100], [340, 300]])
    boxes = np.hstack([corners, corners + box_side])
    crops = select_zoom_tiles(boxes, np.array(weights), 384, (400, 400), max_count)
    assert [compute_containment([crop], boxes)[0].tolist() for crop in crops] == expected_containment
