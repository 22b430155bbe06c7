from hypothesis import given
from hypothesis import strategies as st

from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion

IMAGE_WIDTH, IMAGE_HEIGHT = 5000, 4000


@given(st.floats(0, 4000), st.floats(0, 3000), st.floats(1, 5000), st.floats(1, 5000))
def test_from_box_snapped_contains_box_with_bounded_margin(left, top, width, height):
    box = Box(left, top, min(left + width, IMAGE_WIDTH), min(top + height, IMAGE_HEIGHT))
    crop = CropRegion.from_box_snapped(box, IMAGE_WIDTH, IMAGE_HEIGHT)
    assert crop.contains(CropRegion.from_box(box, 0.08, IMAGE_WIDTH, IMAGE_HEIGHT))
    assert CropRegion(0, 0, IMAGE_WIDTH, IMAGE_HEIGHT).contains(crop)
    assert CropRegion.from_box(box, 0.3, IMAGE_WIDTH, IMAGE_HEIGHT, context_pixels=9).contains(crop)
