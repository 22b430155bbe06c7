from hypothesis import given
from hypothesis import strategies as st

from ml_backend.preannotation.crop_grouping import MAX_CROP_TO_OBJECT_RATIO, assign_shared_crops
from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from tests.support.geometry import boxes_within


@given(st.lists(boxes_within(900, 300), max_size=12))
def test_assign_shared_crops_contains_each_box_at_sufficient_scale(boxes):
    crops = assign_shared_crops(boxes, [CropRegion(0, 0, 300, 300)], (900, 300))
    for box, crop in zip(boxes, crops, strict=True):
        assert crop.contains(CropRegion(box.left, box.top, box.width, box.height))
        assert CropRegion(0, 0, 900, 300).contains(crop)
        assert max(crop.width, crop.height) <= 1.3 * MAX_CROP_TO_OBJECT_RATIO * max(box.width, box.height) + 12


def test_assign_shared_crops_uses_few_crops_for_dense_boxes():
    boxes = [Box(x, y, x + 30, y + 30) for x in range(0, 600, 60) for y in range(0, 600, 60)]
    assert len(set(assign_shared_crops(boxes, [], (600, 600)))) <= 9
