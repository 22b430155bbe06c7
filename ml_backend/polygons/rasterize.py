"""Rasterization of shapes in image coordinates to masks and RLE. Pixel (row, column) spans x from column to column + 1.

Every output derives from `_compute_column_major_boundaries`, so masks, COCO RLE, brush RLE and CVAT RLE contain the
same pixels. A boundary is a flat pixel index at which the mask changes value; a mask starts as background.
"""

from typing import Any

import numpy as np
import shapely
from pycocotools import mask as coco_mask
from shapely import Geometry

from ml_backend.polygons.geometry import extract_polygons

Rle = dict[str, Any]
"""COCO's compressed RLE: {"size": [height, width], "counts": str}, column-major, background first."""

# Each character of a compressed RLE holds 5 bits of a signed integer, least significant first, and a continuation bit.
_CHARACTER_OFFSET = ord("0")
_PAYLOAD_BITS = 5
_CONTINUATION_BIT = 1 << _PAYLOAD_BITS
_SIGN_BIT = _CONTINUATION_BIT >> 1


def rasterize_shape(shape: Geometry, width: int, height: int) -> np.ndarray:
    """Return a C-contiguous bool (height, width) mask, with each ring rasterized by pycocotools."""
    return np.ascontiguousarray(_counts_to_mask(_shape_to_counts(shape, width, height), width, height))


def shape_to_rle(shape: Geometry, width: int, height: int) -> Rle:
    """Return the COCO RLE of `rasterize_shape`'s mask, at a cost proportional to the perimeter."""
    uncompressed_rle = {"size": [height, width], "counts": _shape_to_counts(shape, width, height)}
    return {
        "size": [height, width],
        "counts": coco_mask.frPyObjects(uncompressed_rle, height, width)["counts"].decode(),
    }


def compute_rle_boundaries(shape: Geometry, width: int, height: int) -> np.ndarray:
    """Return the row-major boundaries of `rasterize_shape`'s mask, at a cost proportional to the perimeter.

    Returns:
        Sorted int64 (N,) indices, at most `width * height`. N is even: each pair is one foreground run.
    """
    # Shifting by `height` moves the mask one column to the right. XOR with the unshifted mask leaves the pixels that
    # differ from their left neighbor. Those in the extra column `width` end a run at the start of the next row.
    boundaries = _compute_column_major_boundaries(shape, width, height)
    run_starts, run_stops = _xor_boundaries([boundaries, boundaries + height]).reshape(-1, 2).T
    run_lengths = run_stops - run_starts
    edge_indices = np.arange(run_lengths.sum()) + np.repeat(run_stops - run_lengths.cumsum(), run_lengths)
    columns, rows = np.divmod(edge_indices, height)
    return _xor_boundaries([rows * width + columns])


def encode_rle(mask: np.ndarray) -> Rle:
    """Encode a bool (H, W) mask as JSON-serializable COCO RLE."""
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def decode_rle(rle: Rle) -> np.ndarray:
    """Decode valid COCO RLE to a Fortran-contiguous bool (H, W) mask."""
    # pycocotools' own decoder emits a DeprecationWarning on every call under NumPy 2.
    height, width = rle["size"]
    return _counts_to_mask(decompress_rle_counts(rle["counts"]), width, height)


def decompress_rle_counts(compressed_counts: str | bytes) -> np.ndarray:
    """Return the int64 (N,) run lengths in a valid `counts` string. pycocotools does not expose them."""
    encoded = compressed_counts.encode() if isinstance(compressed_counts, str) else compressed_counts
    codes = np.frombuffer(encoded, np.uint8).astype(np.int64) - _CHARACTER_OFFSET
    last_indices = np.flatnonzero(codes & _CONTINUATION_BIT == 0)
    digit_counts = np.diff(last_indices, prepend=-1)
    first_indices = last_indices - digit_counts + 1
    digits = codes % _CONTINUATION_BIT
    digits[last_indices] -= 2 * (digits[last_indices] & _SIGN_BIT)
    digit_positions = np.arange(len(codes)) - np.repeat(first_indices, digit_counts)
    counts = np.add.reduceat(digits << (_PAYLOAD_BITS * digit_positions), first_indices)
    # From index 3 on, each count is stored as its difference from the count two positions earlier.
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def _compute_column_major_boundaries(shape: Geometry, width: int, height: int) -> np.ndarray:
    """Rasterize all rings with pycocotools, and combine them by the even-odd rule. The result has an even length."""
    rings = shapely.get_rings(extract_polygons(shape) or None)
    ring_boundaries = [np.zeros(0, np.int64)]
    for ring in rings:
        (rle,) = coco_mask.frPyObjects([shapely.get_coordinates(ring).ravel().tolist()], height, width)
        run_stops = decompress_rle_counts(rle["counts"]).cumsum()
        ring_boundaries.append(run_stops[: len(run_stops) // 2 * 2])  # without a final background run
    return _xor_boundaries(ring_boundaries)


def _xor_boundaries(boundary_arrays: list[np.ndarray]) -> np.ndarray:
    """Return the sorted indices that occur an odd number of times, which are the boundaries of the masks' XOR."""
    indices, occurrences = np.unique(np.concatenate(boundary_arrays), return_counts=True)
    return indices[occurrences % 2 == 1]


def _shape_to_counts(shape: Geometry, width: int, height: int) -> np.ndarray:
    boundaries = _compute_column_major_boundaries(shape, width, height)
    return np.diff(boundaries[boundaries < width * height], prepend=0, append=width * height)


def _counts_to_mask(counts: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T
