"""The networks of the default architecture, compiled on an engine as functions of NumPy arrays."""

import hashlib
from typing import Any

import cv2
import numpy as np
import safetensors.numpy

from ml_backend.engines.base import Arrays, DeviceArrays, Engine, InferenceFunction
from ml_backend.modeling.checkpoint import Checkpoint
from ml_backend.modeling.pretrained import ENCODER_RANGES_PATH, SAM_TINY
from ml_backend.structures.constants import IMAGE_SIZE, POINT_FEATURE_DIM, PROMPT_MAP_STRIDE, compute_feature_shapes
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.predictions import MaskPrediction
from ml_backend.structures.prompts import PromptSequence
from ml_backend.transforms.point_sampling import MAX_REFINED_POINTS, gather_point_features, select_uncertain_points
from ml_backend.transforms.prompt_encoding import encode_prompts


class CompiledModel:
    """The mask decoder and the point head of one checkpoint, for encoder inputs of `image_size` pixels."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine, image_size: int = IMAGE_SIZE) -> None:
        self.image_size = image_size
        self.cache_key = checkpoint.metadata.sha256
        self._frequencies = checkpoint.state_dict["decoder.sam.frequencies"]

        def build_network() -> Any:
            from ml_backend.modeling.sam.network import SegmenterNetwork

            return SegmenterNetwork.from_state_dict(checkpoint.state_dict)

        pixels = np.zeros((image_size, image_size, 3), np.uint8)
        features = [np.zeros(shape, np.float32) for shape in compute_feature_shapes(image_size)]
        prompt_inputs = encode_prompts(
            (), CropRegion(0, 0, image_size, image_size), None, self._frequencies, image_size
        )
        decoder_inputs = _add_batch_axis(*features, pixels, *prompt_inputs)
        self._decoder = engine.compile(
            f"decoder {self.cache_key}", lambda: build_network().decoder, decoder_inputs, device_outputs=[2]
        )

        logits = np.zeros((image_size, image_size), np.float32)
        map_size = image_size // PROMPT_MAP_STRIDE
        point_features = np.zeros((map_size, map_size, POINT_FEATURE_DIM), np.float32)
        point_inputs = gather_point_features(np.arange(MAX_REFINED_POINTS), pixels, logits)
        head_inputs = _add_batch_axis(point_features, *point_inputs)
        self._point_head = engine.compile(f"head {self.cache_key}", lambda: build_network().head, head_inputs)

    def predict_mask(
        self, embedding: DeviceArrays, crop: CropRegion, prompts: PromptSequence, mask_input: np.ndarray | None
    ) -> MaskPrediction:
        """Run the mask decoder once.

        Args:
            embedding: The result of `EmbeddingCache.get_embedding` for `crop`.
            crop: The image region that was encoded.
            prompts: In image coordinates.
            mask_input: float32 logits (H, W) of the previous prediction, covering `crop`.
        """
        prompt_inputs = _add_batch_axis(*encode_prompts(prompts, crop, mask_input, self._frequencies, self.image_size))
        logits, iou_prediction, point_features = self._decoder(*embedding, *prompt_inputs)
        return MaskPrediction(crop, logits[0], float(iou_prediction[0]), point_features)

    def refine_logits(self, logits: np.ndarray, point_features: Any, pixels: np.ndarray) -> np.ndarray:
        """Upsample `logits`, and predict the uncertain points again with the point head. All arrays cover one crop.

        Args:
            logits: float32 logits of shape (H, W).
            point_features: `MaskPrediction.point_features`.
            pixels: uint8 RGB of shape (S, S, 3).

        Returns:
            float32 logits of shape (S, S).
        """
        logits = cv2.resize(logits, pixels.shape[:2])
        point_indices = select_uncertain_points(logits)
        if len(point_indices):
            padded_indices = np.resize(point_indices, MAX_REFINED_POINTS)  # The graph has a static shape.
            point_inputs = _add_batch_axis(*gather_point_features(padded_indices, pixels, logits))
            (refined_logits,) = self._point_head(point_features, *point_inputs)
            logits.put(point_indices, refined_logits[0, : len(point_indices)])
        return logits


def _add_batch_axis(*arrays: np.ndarray) -> Arrays:
    return tuple(array[None] for array in arrays)


def compile_encoder(engine: Engine, image_size: int = IMAGE_SIZE) -> InferenceFunction:
    """Compile the image encoder, which maps uint8 RGB (B, image_size, image_size, 3) to three `DeviceArrays`."""
    SAM_TINY.get_verified_weights()  # Report missing or corrupt weights even if the converted graph is cached.
    ranges_content = ENCODER_RANGES_PATH.read_bytes()

    def build_encoder() -> Any:
        from ml_backend.modeling.sam.image_encoder import CropEncoder
        from ml_backend.modeling.sam.quantization import quantize_linear_layers

        encoder = CropEncoder(SAM_TINY.load_sam(image_size), image_size)
        if engine.use_int8:
            quantize_linear_layers(encoder, safetensors.numpy.load(ranges_content), engine.use_int8_convolution)
        return encoder

    cache_key = f"encoder {SAM_TINY.sha256} {hashlib.sha256(ranges_content).hexdigest()}"
    example_pixels = np.zeros((1, image_size, image_size, 3), np.uint8)
    return engine.compile(cache_key, build_encoder, [example_pixels], device_outputs=range(3))
