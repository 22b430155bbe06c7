"""Image decoding to uint8 RGB arrays, with EXIF orientation applied as in Chromium."""

import hashlib
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from ml_backend.errors import InputError, TooLargeError
from ml_backend.formats.bit_depth import decode_16_bit_color, is_undecoded_16_bit_color, stretch_grayscale
from ml_backend.formats.pillow_limit import bypass_pillow_pixel_limit, load_pixels
from ml_backend.structures.image import InputImage

MAX_PIXELS = 120_000_000
# Pillow supports more formats, but some of its decoders run external programs, and browsers do not display them.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff")

_DECODE_ERRORS = (OSError, SyntaxError, ValueError, TypeError, LookupError, RuntimeError, EOFError, struct.error)
# ImageOps.exif_transpose is not used: it also re-encodes the EXIF block, which fails on some cameras' malformed tags.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_JPEG_QUALITY = 97


def read_image(source: Path | BinaryIO, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """Decode an image file to a uint8 RGB array of shape (H, W, 3), with EXIF orientation applied.

    Raises:
        TooLargeError: The header declares more than `max_pixels` pixels.
        InputError: The file is unreadable, corrupt or not in IMAGE_FORMATS.
    """
    with _open_image(source) as image:
        if image.width * image.height > max_pixels:
            raise TooLargeError(
                f"The image has {image.width} x {image.height} pixels, and the limit is {max_pixels:,} "
                "(FOURCLICK_MAX_PIXELS)."
            )
        return _decode_upright(image)


def pil_image_to_rgb(image: Image.Image) -> np.ndarray:
    """Convert an open Pillow image to a uint8 RGB array of shape (H, W, 3), by the same rules as `read_image`."""
    with bypass_pillow_pixel_limit(), _convert_decode_errors("The image"):
        return _decode_upright(image)


def decode_input_image(content: bytes, max_pixels: int) -> InputImage:
    """Decode an image file's bytes. The cache key is their SHA-256."""
    return InputImage(hashlib.sha256(content).digest(), read_image(io.BytesIO(content), max_pixels))


def load_input_image(path: Path) -> InputImage:
    """Read an image file. The cache key is `path`, so the file must not change while the image is cached."""
    return InputImage(path, read_image(path))


def read_image_size(source: Path | BinaryIO) -> tuple[int, int]:
    """Return the (width, height) of the array that `read_image` returns, reading only the header."""
    with _open_image(source) as image:
        swaps_axes = _read_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS
        return (image.height, image.width) if swaps_axes else image.size


def normalize_image_file(content: bytes, max_pixels: int) -> tuple[bytes, str]:
    """Validate an image file, and re-encode it if it has an orientation tag, which other tools may ignore.

    Returns:
        The file's content and its extension, such as ".jpg".
    """
    pixels = read_image(io.BytesIO(content), max_pixels)
    with _open_image(io.BytesIO(content)) as image:
        image_format = "JPEG" if image.format == "MPO" else str(image.format)
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image_format = "JPEG" if image_format == "JPEG" else "PNG"
            buffer = io.BytesIO()
            Image.fromarray(pixels).save(buffer, image_format, quality=_JPEG_QUALITY, subsampling=0)
            content = buffer.getvalue()
    return content, ".jpg" if image_format == "JPEG" else f".{image_format.lower()}"


def to_rgb(image: Image.Image) -> np.ndarray:
    """Convert any Pillow mode to a uint8 RGB array of shape (H, W, 3). EXIF orientation is not applied."""
    if image.mode.startswith(("I", "F")):
        image = stretch_grayscale(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_upright(image: Image.Image) -> np.ndarray:
    transpose_method = _TRANSPOSE_BY_ORIENTATION.get(_read_orientation(image))
    if is_undecoded_16_bit_color(image):
        image = decode_16_bit_color(image)
    load_pixels(image)
    return to_rgb(image if transpose_method is None else image.transpose(transpose_method))


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation to apply. It is 1 for TIFF, which Pillow transposes while loading.

    Chromium ignores the orientation in WebP files, in XMP, and in a PNG chunk that follows the pixel data.
    Pillow parses such a chunk in `image.load()`, so call this function first.
    """
    exif = Image.Exif()
    with suppress(*_DECODE_ERRORS):
        if image.format != "WEBP" and image.info.get("exif"):
            exif.load(image.info["exif"])
            return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


@contextmanager
def _open_image(source: Path | BinaryIO) -> Iterator[Image.Image]:
    source_name = str(source) if isinstance(source, Path) else "The image"
    with bypass_pillow_pixel_limit():
        try:
            image = Image.open(source, formats=IMAGE_FORMATS)
        except _DECODE_ERRORS as error:
            reason = getattr(error, "strerror", None) or f"it is not a valid {', '.join(IMAGE_FORMATS)} file"
            raise InputError(f"{source_name} cannot be read: {reason}.") from error
        with _convert_decode_errors(source_name), image:
            yield image


@contextmanager
def _convert_decode_errors(source_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DECODE_ERRORS as error:
        raise InputError(f"{source_name} is truncated or corrupt.") from error
