from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ml_backend.errors import InputError
from ml_backend.label_studio.converters.brush_rle import decode_brush_rle, encode_brush_rle


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=30)))
def test_decode_brush_rle_inverts_encode_brush_rle(mask):
    height, width = mask.shape
    np.testing.assert_array_equal(decode_brush_rle(encode_brush_rle(mask), width, height), mask)


@given(st.integers(0, 20), st.integers(-1, 256))
def test_decode_brush_rle_returns_mask_or_input_error_for_corrupt_data(index, value):
    rle = encode_brush_rle(np.eye(4, dtype=bool))
    rle[index] = value
    with suppress(InputError):
        assert decode_brush_rle(rle, 4, 4).shape == (4, 4)
