"""The detector's tile pyramid (small tiles for small objects, up to the full image) and its anchor points."""

import math

import numpy as np

from ml_backend.structures.constants import DETECTOR_STRIDES, IMAGE_SIZE
from ml_backend.structures.crop import CropRegion

TILE_OVERLAP = 0.2
_LEVEL_SCALE_FACTOR = 3
_MAX_TILE_STRETCH = 1.25  # a tile is enlarged by up to this factor if it then spans the whole axis
_MIN_COARSE_LEVEL_RATIO = 1.5  # a level after the first is added only if the image exceeds its tiles by this factor
_MAX_IMAGE_TO_TILE_RATIO = 24
_CLASS_GRID_STRIDE = 16


def build_tile_pyramid(min_tile_size: int, width: int, height: int) -> list[list[CropRegion]]:
    """Return the tiles of each level, finest first. The last level is the full image.

    An object that is truncated by the tiles of one level is complete, and still large enough, at the next.
    """
    longer_side = max(width, height)
    tile_size = max(min_tile_size, longer_side // _MAX_IMAGE_TO_TILE_RATIO)
    levels: list[list[CropRegion]] = []
    while tile_size * (_MIN_COARSE_LEVEL_RATIO if levels else _MAX_TILE_STRETCH) < longer_side:
        levels.append(
            [
                CropRegion(left, top, tile_width, tile_height)
                for top, tile_height in _split_axis(tile_size, height)
                for left, tile_width in _split_axis(tile_size, width)
            ]
        )
        tile_size *= _LEVEL_SCALE_FACTOR
    return [*levels, [CropRegion(0, 0, width, height)]]


def _split_axis(tile_size: int, length: int) -> list[tuple[int, int]]:
    """Return (start, size) of evenly spaced tiles that cover `length` and overlap by at least TILE_OVERLAP."""
    if length <= _MAX_TILE_STRETCH * tile_size:
        return [(0, length)]
    tile_count = math.ceil((length - tile_size) / (tile_size * (1 - TILE_OVERLAP))) + 1
    return [(round(start), tile_size) for start in np.linspace(0, length - tile_size, tile_count).tolist()]


def _build_anchors() -> np.ndarray:
    grids = [
        (np.indices((IMAGE_SIZE // stride,) * 2)[::-1].reshape(2, -1).T + 0.5) * stride for stride in DETECTOR_STRIDES
    ]
    return np.concatenate(grids, dtype=np.float32)


ANCHOR_POINTS = _build_anchors()
"""float32 (A, 2) cell centers (x, y) in input pixels, in the order of the head's outputs."""
ANCHOR_CLASS_INDICES = (
    ANCHOR_POINTS[:, 1] // _CLASS_GRID_STRIDE * (IMAGE_SIZE // _CLASS_GRID_STRIDE)
    + ANCHOR_POINTS[:, 0] // _CLASS_GRID_STRIDE
).astype(int)
"""(A,) flat index of the stride-16 cell that predicts each anchor's class."""
