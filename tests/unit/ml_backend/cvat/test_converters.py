import json

import shapely
from cvat_sdk.masks import encode_mask
from hypothesis import given
from hypothesis import strategies as st

from ml_backend.cvat.converters import serialize_mask_rows, to_cvat_rle
from ml_backend.polygons.rasterize import rasterize_shape

IMAGE_SIZE = (15, 16)
offsets, lengths = st.integers(0, 9), st.integers(1, 6)
boxes = st.builds(lambda x, y, width, height: shapely.box(x, y, x + width, y + height), *[offsets] * 2, *[lengths] * 2)
shapes = st.lists(boxes, min_size=1, max_size=4).map(shapely.union_all)


@given(shapes)
def test_to_cvat_rle_matches_cvat_sdk(shape):
    assert to_cvat_rle(shape) == encode_mask(rasterize_shape(shape, *IMAGE_SIZE))


@given(shapes)
def test_serialize_mask_rows_matches_rasterized_shape(shape):
    expected_rows = rasterize_shape(shape, *IMAGE_SIZE).astype(int).tolist()
    assert json.loads(serialize_mask_rows(shape, IMAGE_SIZE)) == expected_rows
