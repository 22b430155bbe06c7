"""Conversion of high-bit-depth images to 8 bits. Sensors often use only part of a 16-bit container's range."""

import io
import re

import cv2
import numpy as np
from PIL import Image, ImageFile

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_NEIGHBOR_KERNEL = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)
# Pillow's raw modes for 16-bit color. The suffix is the byte order: big, little or native (little) endian.
_COLOR_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|[RGBA]);16[BLN]")


def stretch_grayscale(image: Image.Image) -> Image.Image:
    """Map the value range of an integer or float image to mode "L". Isolated hot and dead pixels are clipped."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    low, high = -_compute_robust_max(-values), _compute_robust_max(values)
    if high <= low:  # the image is constant except for isolated pixels
        low, high = float(values.min()), float(values.max())
    return Image.fromarray(((values.clip(low, high) - low) * (255 / (high - low or 1)) + 0.5).astype(np.uint8))


def is_undecoded_16_bit_color(image: Image.Image) -> bool:
    """Return whether `image` is a 16-bit RGB(A) PNG or TIFF whose pixels Pillow has not yet truncated to 8 bits."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF") or image.fp is None:
        return False
    return bool(image.tile and _COLOR_16_BIT_RAW_MODE.fullmatch(_get_decoder_args(image.tile[0])[0]))


def decode_16_bit_color(image: Image.Image) -> Image.Image:
    """Decode an image that satisfies `is_undecoded_16_bit_color`, without loading `image` itself.

    The result has the top 8 bits of the bit depth in use. Unlike a stretch, this keeps black level and color balance.
    """
    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
    image.fp.seek(0)
    content = image.fp.read()
    values = _decode_byte_plane(content, image.tell(), low_byte=False).astype(np.uint16) << 8
    values |= _decode_byte_plane(content, image.tell(), low_byte=True)
    # Alpha may use all 16 bits when the color channels do not.
    channel_groups = [values[..., :3], values[..., 3:]] if image.mode == "RGBA" else [values]
    return Image.fromarray(np.dstack([_keep_top_8_bits(channels) for channels in channel_groups]))


def _decode_byte_plane(content: bytes, frame_index: int, low_byte: bool) -> np.ndarray:
    """Return uint8 (H, W, 3 or 4). Pillow keeps each sample's high byte, or its low byte if the order is swapped."""
    with Image.open(io.BytesIO(content), formats=("PNG", "TIFF")) as image:
        image.seek(frame_index)
        if low_byte:
            image.tile = [_swap_byte_order(tile) for tile in image.tile]
        return np.asarray(image)


def _swap_byte_order(tile: ImageFile._Tile) -> ImageFile._Tile:
    raw_mode, *other_args = _get_decoder_args(tile)
    return tile._replace(args=(raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B"), *other_args))


def _get_decoder_args(tile: ImageFile._Tile) -> tuple:
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _keep_top_8_bits(values: np.ndarray) -> np.ndarray:
    """Convert uint16 (H, W, C) to uint8, assuming the smallest sensor bit depth that holds the values."""
    max_value = _compute_robust_max(values)
    bit_depth = next(depth for depth in _SENSOR_BIT_DEPTHS if max_value < 1 << depth)
    return np.minimum(values >> (bit_depth - 8), 255).astype(np.uint8)


def _compute_robust_max(values: np.ndarray) -> float:
    """Return the highest value that two adjacent pixels of an (H, W) or (H, W, C) array both reach.

    A percentile would also ignore small bright objects. This ignores isolated pixels only.
    """
    neighbor_maxima = cv2.dilate(values, _NEIGHBOR_KERNEL, borderType=cv2.BORDER_REFLECT_101).reshape(values.shape)
    return float(np.minimum(values, neighbor_maxima).max())
