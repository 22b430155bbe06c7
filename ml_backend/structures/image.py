"""A decoded image with its cache key."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import xxhash

from ml_backend.structures.crop import CropRegion


@dataclass(frozen=True)
class InputImage:
    cache_key: Hashable
    """Images with equal keys must have equal pixels."""
    pixels: np.ndarray
    """uint8 RGB array of shape (H, W, 3)."""

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> "InputImage":
        """Wrap a uint8 (H, W, 3) array, with its shape and content hash as the cache key."""
        pixels = np.ascontiguousarray(pixels)
        return cls((pixels.shape, xxhash.xxh3_128_digest(pixels.data)), pixels)

    @property
    def size(self) -> tuple[int, int]:
        """(width, height) in pixels."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def full_crop(self) -> CropRegion:
        return CropRegion(0, 0, *self.size)
