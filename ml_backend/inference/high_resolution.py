"""The optional last stage of a prediction: encode the final crop at a larger size, and decode the mask again."""

from functools import cached_property

import cv2
import numpy as np

from ml_backend.engines.base import Engine
from ml_backend.inference.compiled_model import CompiledModel
from ml_backend.inference.embedding_cache import EmbeddingCache
from ml_backend.modeling.checkpoint import Checkpoint
from ml_backend.structures.constants import LARGE_IMAGE_SIZE
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import MaskPrediction
from ml_backend.structures.prompts import PromptSequence

MIN_CROP_SIDE = 128
"""A crop whose longer side has fewer pixels does not gain from the larger size."""
_MIN_AGREEMENT_IOU = 0.5


class HighResolutionStage:
    def __init__(self, checkpoint: Checkpoint, engine: Engine, embedding_cache: EmbeddingCache) -> None:
        """`embedding_cache` must have the input size LARGE_IMAGE_SIZE. The networks are compiled on first use."""
        self._checkpoint, self._engine = checkpoint, engine
        self.embedding_cache = embedding_cache

    @cached_property
    def model(self) -> CompiledModel:
        return CompiledModel(self._checkpoint, self._engine, LARGE_IMAGE_SIZE)

    def refine_mask(
        self, image: InputImage, prediction: MaskPrediction, prompts: PromptSequence
    ) -> MaskPrediction | None:
        """Decode `prompts` with `prediction` as mask input.

        Returns:
            The new prediction for the same crop, or None if the crop is too small or the mask is of another object.
        """
        crop = prediction.crop
        if max(crop.width, crop.height) < MIN_CROP_SIDE:
            return None
        embedding = self.embedding_cache.get_embedding(image, crop)
        refined = self.model.predict_mask(embedding, crop, prompts, prediction.logits)
        mask, refined_mask = prediction.logits > 0, cv2.resize(refined.logits, prediction.logits.shape) > 0
        agrees = np.count_nonzero(mask & refined_mask) > _MIN_AGREEMENT_IOU * np.count_nonzero(mask | refined_mask)
        return refined if agrees else None
