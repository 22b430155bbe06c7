"""The image encoder and a cache of its outputs per crop, shared by all projects."""

import threading
from collections.abc import Sequence

import numpy as np

from ml_backend.engines.base import DeviceArrays, Engine, InferenceFunction
from ml_backend.inference.compiled_model import compile_encoder
from ml_backend.structures.constants import IMAGE_SIZE
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.utils.cache import SizeBoundedCache


class EmbeddingCache:
    def __init__(self, engine: Engine, cache_bytes: int, image_size: int = IMAGE_SIZE) -> None:
        self._image_size = image_size
        self._engine = engine
        self._cache = SizeBoundedCache[DeviceArrays](cache_bytes // 2, _count_bytes)
        # Speculative embeddings are cached separately, so that they never evict one that is in use.
        self._prefetch_cache = SizeBoundedCache[DeviceArrays](cache_bytes // 2, _count_bytes)
        self._encoder: InferenceFunction | None = None
        self._encoder_lock = threading.Lock()

    @property
    def encoder(self) -> InferenceFunction:
        """The image encoder. It is compiled on first use, since baseline models do not need it."""
        with self._encoder_lock:
            self._encoder = self._encoder or compile_encoder(self._engine, self._image_size)
            return self._encoder

    def get_embedding(self, image: InputImage, crop: CropRegion) -> DeviceArrays:
        """Return three float32 feature maps, then the encoder's uint8 input, each with batch size 1."""
        key = (image.cache_key, crop)
        return self._cache.get_or_compute(
            key, lambda: self._prefetch_cache.peek(key) or self._encode_crops(image, [crop])
        )

    def prefetch_embedding(self, image: InputImage, crop: CropRegion) -> DeviceArrays:
        """Like `get_embedding`, for a speculative crop. It can be cancelled, so `get_embedding` never waits for it."""
        key = (image.cache_key, crop)
        return self._cache.peek(key) or self._prefetch_cache.get_or_compute(
            key, lambda: self._encode_crops(image, [crop])
        )

    def encode_batch(self, image: InputImage, crops: Sequence[CropRegion]) -> None:
        """If `crops[0]` is not cached and the engine benefits from batching, cache one batch of uncached `crops`."""
        if self._engine.batch_size == 1 or self._cache.peek((image.cache_key, crops[0])):
            return
        uncached_crops = [crop for crop in dict.fromkeys(crops) if not self._cache.peek((image.cache_key, crop))]
        batch_crops = uncached_crops[: self._engine.batch_size]
        arrays = self._encode_crops(image, batch_crops)
        for index, crop in enumerate(batch_crops):
            self._cache.put((image.cache_key, crop), tuple(array[index, None].copy() for array in arrays))

    def get_crop_pixels(self, image: InputImage, crop: CropRegion, size: int) -> np.ndarray:
        """Return `crop` resized to a uint8 RGB array of shape (size, size, 3)."""
        if size == self._image_size:
            return self.get_embedding(image, crop)[-1][0]
        key = (image.cache_key, crop, size)
        (pixels,) = self._cache.get_or_compute(key, lambda: (crop.extract_pixels(image.pixels, size),))
        return pixels

    def _encode_crops(self, image: InputImage, crops: Sequence[CropRegion]) -> DeviceArrays:
        pixels = np.stack([crop.extract_pixels(image.pixels, self._image_size) for crop in crops])
        return (*self.encoder(pixels), pixels)


def _count_bytes(arrays: DeviceArrays) -> int:
    return sum(array.nbytes for array in arrays)
