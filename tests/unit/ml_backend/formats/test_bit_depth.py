import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from ml_backend.errors import InputError
from ml_backend.formats.images import pil_image_to_rgb, read_image

GRAY_PIXELS = np.array([[0, 51, 102], [153, 204, 255]], np.uint8).repeat(4, 0).repeat(4, 1)
RGB_PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)


def encode_png(values):
    bgr_values = values if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]
    return cv2.imencode(".png", bgr_values)[1].tobytes()


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, photometric="rgb", **options)
    return buffer.getvalue()


def decode(content):
    return read_image(io.BytesIO(content))


def scale_to_bit_depth(pixels, bit_depth):
    return np.rint(pixels * ((2**bit_depth - 1) / 255)).astype(np.uint16)


@pytest.mark.parametrize("scale", [257, 16])
def test_grayscale_is_stretched_to_range_in_use(scale):
    assert (decode(encode_png(GRAY_PIXELS.astype(np.uint16) * scale)) == GRAY_PIXELS[..., None]).all()


@pytest.mark.parametrize("seed", range(10))
def test_hot_and_dead_pixels_do_not_change_other_grayscale_pixels(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(20_000, 100, (64, 64)).astype(np.uint16)
    values[20:40, 20:40] += 1000
    expected_pixels = decode(encode_png(values))
    hot_index, dead_index = (0, 0), tuple(rng.integers(2, 64, 2))
    values[hot_index], values[dead_index] = 65_535, 0
    errors = np.abs(decode(encode_png(values)).astype(int) - expected_pixels)
    errors[hot_index] = errors[dead_index] = 0
    assert errors.max() <= 1


@pytest.mark.parametrize("region", [np.s_[5, 5], np.s_[5, :], np.s_[5:7, 5:7]], ids=["pixel", "line", "spot"])
def test_small_object_on_constant_background_keeps_full_contrast(region):
    mask = np.zeros((200, 200), bool)
    mask[region] = True
    assert np.array_equal(decode(encode_png(1000 + 500 * mask.astype(np.uint16)))[..., 0], 255 * mask)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (4, 4), (1, 1, 3)])
def test_constant_image_is_decoded(shape):
    assert decode(encode_png(np.zeros(shape, np.uint16))).max() == 0


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    "encode",
    [
        encode_png,
        encode_tiff,
        lambda values: encode_tiff(values, byteorder=">"),
        lambda values: encode_tiff(values, compression="zlib"),
        lambda values: encode_tiff(values.transpose(2, 0, 1), planarconfig="separate"),
        lambda values: encode_tiff(np.rot90(values), extratags=[(ExifTags.Base.Orientation, "H", 1, 6)]),
    ],
    ids=["png", "tiff", "big_endian_tiff", "compressed_tiff", "planar_tiff", "rotated_tiff"],
)
def test_16_bit_color_matches_8_bit_image(encode, bit_depth):
    assert np.array_equal(decode(encode(scale_to_bit_depth(RGB_PIXELS, bit_depth))), RGB_PIXELS)


def test_hot_pixel_does_not_change_color_bit_depth():
    values, expected_pixels = scale_to_bit_depth(RGB_PIXELS, 10), RGB_PIXELS.copy()
    values[3, 3], expected_pixels[3, 3] = 65_535, 255
    assert np.array_equal(decode(encode_png(values)), expected_pixels)


@pytest.mark.parametrize("opaque_alpha", [1023, 65_535])
def test_10_bit_color_is_composited_on_white(opaque_alpha):
    alpha, expected_pixels = np.full(RGB_PIXELS.shape[:2], opaque_alpha, np.uint16), RGB_PIXELS.copy()
    alpha[:4], expected_pixels[:4] = 0, 255
    assert np.array_equal(decode(encode_png(np.dstack([scale_to_bit_depth(RGB_PIXELS, 10), alpha]))), expected_pixels)


def test_pil_image_to_rgb_decodes_10_bit_color_repeatedly():
    image = Image.open(io.BytesIO(encode_png(scale_to_bit_depth(RGB_PIXELS, 10))))
    assert np.array_equal(pil_image_to_rgb(image), RGB_PIXELS)
    assert np.array_equal(pil_image_to_rgb(image), RGB_PIXELS)


def test_truncated_16_bit_color_is_rejected():
    with pytest.raises(InputError, match="truncated"):
        decode(encode_png(scale_to_bit_depth(RGB_PIXELS, 10))[:300])
