"""Validation and conversion of the Python API's arguments. Every function raises InputError on an invalid value."""

import math
import os
import reprlib
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image
from shapely import MultiPolygon, Polygon

from ml_backend.errors import InputError
from ml_backend.formats.images import pil_image_to_rgb, read_image
from ml_backend.settings import read_settings
from ml_backend.structures.boxes import Box

PathLike = str | os.PathLike[str]
PointsLike = Sequence[Sequence[float]] | np.ndarray
ImageLike = PathLike | Image.Image | np.ndarray
_MIN_POLYGON_VERTICES = 3
_MAX_INTEGER = 2**31 - 1


def parse_path(value: Any, parameter_name: str) -> Path:
    """Return a path that the operating system accepts. It need not exist."""
    try:
        path = Path(value)
        path.stat()
    except FileNotFoundError:
        pass
    except (TypeError, ValueError):
        raise InputError(f"{parameter_name} must be a path, got {describe_value(value)}.") from None
    except OSError as error:
        raise InputError(f"{parameter_name} is not a usable path: {error.strerror}.") from None
    return path


def parse_optional_path(value: Any, parameter_name: str) -> Path | None:
    """None and the empty string select the default."""
    return None if value is None or (isinstance(value, str) and not value) else parse_path(value, parameter_name)


def load_pixels(image: Any) -> np.ndarray:
    """Convert any `image` argument to a uint8 RGB array of shape (H, W, 3)."""
    if isinstance(image, str | os.PathLike):
        return read_image(parse_path(image, "image"), read_settings().fourclick_max_pixels)
    return convert_to_rgb(image)


def convert_to_rgb(image: Any) -> np.ndarray:
    """Convert an in-memory `image` argument to a uint8 RGB array of shape (H, W, 3)."""
    if isinstance(image, Image.Image) and image.width and image.height:
        return pil_image_to_rgb(image)
    if isinstance(image, np.ndarray) and image.size:
        if image.dtype == np.uint8 and image.shape[2:] in ((3,), (4,)):
            return np.asarray(image) if image.shape[2] == 3 else pil_image_to_rgb(Image.fromarray(image))
        if image.ndim == 2 and np.isdtype(image.dtype, ("bool", "integral", "real floating")):
            return pil_image_to_rgb(Image.fromarray(image if image.dtype == np.uint8 else image.astype(np.float32)))
    raise InputError(
        "image must be a path, a non-empty Pillow image, a grayscale (H, W) array or a uint8 (H, W, 3 or 4) array, "
        f"got {describe_value(image)}."
    )


def parse_list(value: Any, parameter_name: str, expected_items: str) -> list[Any]:
    """Return the items of an iterable other than a string."""
    is_scalar_array = isinstance(value, np.ndarray) and value.ndim == 0
    if isinstance(value, str | bytes) or is_scalar_array or not isinstance(value, Iterable):
        raise InputError(f"{parameter_name} must be a sequence of {expected_items}, got {describe_value(value)}.")
    return list(value)


def parse_strings(value: Any, parameter_name: str) -> list[str]:
    items = parse_list(value, parameter_name, "strings")
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{parameter_name} must be a sequence of strings, got {describe_value(value)}.")
    return list(map(str, items))


def parse_flag(value: Any, parameter_name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{parameter_name} must be True or False, got {describe_value(value)}.")
    return bool(value)


def parse_integer(value: Any, parameter_name: str, minimum: int) -> int:
    if not (isinstance(value, Integral) and minimum <= int(value) <= _MAX_INTEGER):
        raise InputError(
            f"{parameter_name} must be an integer from {minimum} to {_MAX_INTEGER}, got {describe_value(value)}."
        )
    return int(value)


def parse_number(value: Any, parameter_name: str, minimum: float, maximum: float = math.inf) -> float:
    """Return a finite number from `minimum` to `maximum`, both inclusive."""
    number = _convert_to_float_array(value) if isinstance(value, Real) else None
    if number is None or not (np.isfinite(number) and minimum <= number <= maximum):
        expected_range = f"at least {minimum:g}" if maximum == math.inf else f"{minimum:g} to {maximum:g}"
        raise InputError(f"{parameter_name} must be a finite number of {expected_range}, got {describe_value(value)}.")
    return float(number)


def parse_points(points: Any, parameter_name: str) -> tuple[tuple[float, float], ...]:
    array = _convert_to_float_array(points)
    if array is None or (array.shape != (0,) and array.shape[1:] != (2,)):
        actual = describe_value(array if array is not None and array.ndim else points)
        raise InputError(f"{parameter_name} must be a sequence of (x, y) pairs, got {actual}.")
    return tuple((x, y) for x, y in array.tolist())


def parse_box(box: Any, parameter_name: str) -> Box:
    array = _convert_to_float_array(box)
    if array is None or array.shape != (4,):
        actual = describe_value(array if array is not None and array.ndim else box)
        raise InputError(f"{parameter_name} must be four numbers (left, top, right, bottom), got {actual}.")
    return Box(*array.tolist())


def parse_clipped_box(box: Any, parameter_name: str, image_size: tuple[int, int]) -> Box:
    """Return the part of `box` that is within an image of (width, height) `image_size`. It must not be empty."""
    corners = np.array(parse_box(box, parameter_name).points)
    clipped_box = Box(*corners.clip(0, image_size).ravel().tolist())
    if not (np.isfinite(corners).all() and clipped_box.width > 0 and clipped_box.height > 0):
        raise InputError(
            f"{parameter_name} must be (left, top, right, bottom) and overlap the {image_size[0]} x {image_size[1]} "
            f"image, got {tuple(corners.ravel().tolist())}."
        )
    return clipped_box


def parse_polygon(polygon: Any) -> Polygon | MultiPolygon:
    """Accept a shapely polygon or its (N, 2) vertices."""
    if isinstance(polygon, Polygon | MultiPolygon):
        return shapely.force_2d(polygon)
    array = _convert_to_float_array(polygon)
    if array is None or array.shape[1:] != (2,) or len(array) < _MIN_POLYGON_VERTICES or not np.isfinite(array).all():
        raise InputError(
            "polygon must be an Outline, a shapely Polygon or MultiPolygon, or at least 3 finite (x, y) vertices, "
            f"got {describe_value(polygon)}."
        )
    return Polygon(array)


def describe_value(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} values of shape {value.shape}"
    return reprlib.repr(value)


def _convert_to_float_array(value: Any) -> np.ndarray | None:
    """Return None if `value` is ragged, complex or not numeric."""
    try:
        return None if np.iscomplexobj(value) else np.array(value, float)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # RuntimeError: a tensor that requires a gradient
        return None
