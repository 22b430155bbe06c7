"""The frozen networks of the few-shot detector on an engine. No output here depends on a project's labels."""

import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np
import safetensors.numpy

from ml_backend.engines.base import Arrays, DeviceArrays, Engine, InferenceFunction
from ml_backend.inference.embedding_cache import EmbeddingCache
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.pretrained import DINOV2, DINOV2_RANGES_PATH, SAM_TINY
from ml_backend.structures.constants import FEATURE_SHAPES, IMAGE_SIZE
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.prompts import ClickType
from ml_backend.transforms.prompt_encoding import TokenType, compute_positional_encoding
from ml_backend.utils.cache import SizeBoundedCache

logger = logging.getLogger(__name__)

TOKEN_GRID_SIZE = FEATURE_SHAPES[0][0]
DINOV2_IMAGE_SIZE = 14 * TOKEN_GRID_SIZE
"""At this input size, DINOv2's patch grid coincides with that of SAM's image embedding."""
DINOV2_DIM = 384
MASK_SIZE = IMAGE_SIZE // 4
"""The side of a proposal's mask. Tile coordinates are in cells of this mask, from 0 to `MASK_SIZE`."""

_TOKEN_CACHE_BYTES = 96 << 20  # 40 tiles
_PROMPTS_PER_BATCH_ITEM = 4
_POINT_TOKEN_TYPES = (ClickType.POSITIVE, TokenType.NO_POINT, TokenType.PADDING)
_BOX_TOKEN_TYPES = (TokenType.BOX_START, TokenType.BOX_END, TokenType.NO_POINT)


@dataclass(frozen=True)
class Tile:
    """The features of one crop of an image. Feature maps are float32, with channels last."""

    crop: CropRegion
    image_size: tuple[int, int]
    pixels: np.ndarray
    """uint8 RGB of shape (IMAGE_SIZE, IMAGE_SIZE, 3)."""
    sam_features: DeviceArrays
    """The SAM encoder's outputs, of `FEATURE_SHAPES` with a leading batch dimension of 1."""
    intermediate_tokens: np.ndarray
    """DINOv2's layer 9, of shape (TOKEN_GRID_SIZE, TOKEN_GRID_SIZE, DINOV2_DIM)."""
    final_tokens: np.ndarray
    """DINOv2's layer 12, of the same shape."""

    @cached_property
    def sam_embedding(self) -> np.ndarray:
        """The first of `sam_features` on the host, of shape (TOKEN_GRID_SIZE, TOKEN_GRID_SIZE, 256)."""
        return np.asarray(self.sam_features[0])[0]

    @property
    def interior_edges(self) -> np.ndarray:
        """(4,) bool: whether the left, top, right and bottom edges lie inside the image."""
        crop, (width, height) = self.crop, self.image_size
        return np.array([crop.left > 0, crop.top > 0, crop.left + crop.width < width, crop.top + crop.height < height])


def to_tile_coordinates(boxes: np.ndarray, crop: CropRegion) -> np.ndarray:
    """Convert (N, 4) XYXY boxes from image pixels to the tile coordinates of `crop`."""
    return (crop.normalize_coords(boxes.reshape(-1, 2)).reshape(-1, 4) * MASK_SIZE).astype(np.float32)


def to_image_coordinates(boxes: np.ndarray, crop: CropRegion) -> np.ndarray:
    """Invert `to_tile_coordinates`."""
    return crop.denormalize_coords(boxes.reshape(-1, 2) / MASK_SIZE).reshape(-1, 4).astype(np.float32)


class FeatureExtractor:
    """DINOv2 and SAM's original decoder, beside the SAM encoder that the click model uses. Thread-safe."""

    def __init__(self, engine: Engine, embedding_cache: EmbeddingCache) -> None:
        """Load the networks. The first call on a machine downloads DINOv2 (88 MB) and converts both.

        Raises:
            WeightsError: A checkpoint is neither cached nor downloadable.
        """
        logger.info("Loading DINOv2 for the few-shot detector (an 88 MB download on first use).")
        self._embedding_cache = embedding_cache
        self._token_cache = SizeBoundedCache[Arrays](_TOKEN_CACHE_BYTES, lambda maps: sum(m.nbytes for m in maps))
        self._prompt_batch_size = _PROMPTS_PER_BATCH_ITEM * engine.batch_size
        self._dinov2 = _compile_dinov2(engine)
        self._decoder = _compile_proposal_decoder(engine, self._prompt_batch_size)
        with safetensors.safe_open(SAM_TINY.download_file("model.safetensors"), "numpy") as sam_weights:
            self._frequencies = sam_weights.get_tensor("prompt_encoder.shared_embedding.positional_embedding")

    def encode_tile(self, image: InputImage, crop: CropRegion, next_crops: Sequence[CropRegion] = ()) -> Tile:
        """Return the features of `crop`, from memory if cached. A GPU encodes `next_crops` in the same batch."""
        self._embedding_cache.encode_batch(image, [crop, *next_crops])
        *sam_features, pixels = self._embedding_cache.get_embedding(image, crop)

        def encode_tokens() -> Arrays:
            resized = cv2.resize(pixels[0], (DINOV2_IMAGE_SIZE, DINOV2_IMAGE_SIZE), interpolation=cv2.INTER_AREA)
            return self._dinov2(resized[None])

        intermediate_tokens, final_tokens = self._token_cache.get_or_compute((image.cache_key, crop), encode_tokens)
        return Tile(crop, image.size, pixels[0], tuple(sam_features), intermediate_tokens[0], final_tokens[0])

    def decode_prompts(self, tile: Tile, prompts: np.ndarray) -> Arrays:
        """Run SAM's original decoder in batches. A point yields its 3 multimask outputs, and a box yields 1 mask.

        Args:
            prompts: (N, 4) XYXY boxes in tile coordinates, with N >= 1. A box of width 0 is a positive point.

        Returns:
            logits: (M, MASK_SIZE, MASK_SIZE).
            iou_predictions: (M,).
            mask_tokens: (M, 256).
            prompt_indices: (M,) indices into `prompts`.
        """
        batch_size = self._prompt_batch_size
        padded = np.resize(prompts, (-(-len(prompts) // batch_size) * batch_size, 4))
        is_box = (padded[:, 2] > padded[:, 0])[:, None]
        token_types = np.where(is_box, _BOX_TOKEN_TYPES, _POINT_TOKEN_TYPES).astype(np.int64)
        positions = compute_positional_encoding(padded.reshape(-1, 2, 2)[:, [0, 1, 1]] / MASK_SIZE, self._frequencies)
        positions *= (token_types < TokenType.NO_POINT)[..., None]
        is_used = is_box == (np.arange(4) == 0)
        is_used[len(prompts) :] = False
        batches = []
        for start in range(0, len(padded), batch_size):
            rows = slice(start, start + batch_size)
            outputs = self._decoder(*tile.sam_features, positions[rows], token_types[rows])
            batches.append([output[is_used[rows]] for output in outputs])
        return *map(np.concatenate, zip(*batches, strict=True)), np.nonzero(is_used)[0]


_load_lock = threading.Lock()
_create_feature_extractor: Callable[..., FeatureExtractor] = lru_cache(maxsize=2)(FeatureExtractor)


def get_feature_extractor(pipeline: SegmentationPipeline) -> FeatureExtractor:
    """Return the extractor that `pipeline` shares with its `with_model` copies, and load it on first use."""
    with _load_lock:
        return _create_feature_extractor(pipeline.engine, pipeline.embedding_cache)


def _compile_dinov2(engine: Engine) -> InferenceFunction:
    ranges = DINOV2_RANGES_PATH.read_bytes()

    def build_module() -> Any:
        from ml_backend.modeling.detection.dinov2 import Dinov2Encoder
        from ml_backend.modeling.sam.quantization import quantize_linear_layers

        encoder = Dinov2Encoder(DINOV2.get_verified_weights(), DINOV2_IMAGE_SIZE)
        if engine.use_int8:
            quantize_linear_layers(encoder, safetensors.numpy.load(ranges), engine.use_int8_convolution)
        return encoder

    example = np.zeros((1, DINOV2_IMAGE_SIZE, DINOV2_IMAGE_SIZE, 3), np.uint8)
    return engine.compile(f"dinov2 {DINOV2.sha256} {hashlib.sha256(ranges).hexdigest()}", build_module, [example])


def _compile_proposal_decoder(engine: Engine, batch_size: int) -> InferenceFunction:
    def build_module() -> Any:
        from ml_backend.modeling.detection.proposal_decoder import ProposalDecoder

        return ProposalDecoder(SAM_TINY.load_sam(IMAGE_SIZE))

    features = [np.zeros((1, *shape), np.float32) for shape in FEATURE_SHAPES]
    positions, token_types = np.zeros((batch_size, 3, 256), np.float32), np.zeros((batch_size, 3), np.int64)
    return engine.compile(f"proposal decoder {SAM_TINY.sha256}", build_module, [*features, positions, token_types])
