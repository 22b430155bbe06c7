"""The entry point for inference with a model of any architecture.

A prediction depends only on the model, the image, the ordered prompts and the polygon being corrected.
"""

import copy
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import shapely

from ml_backend.engines import create_engine
from ml_backend.engines.base import Engine
from ml_backend.errors import InputError
from ml_backend.inference.compiled_model import CompiledModel
from ml_backend.inference.embedding_cache import EmbeddingCache
from ml_backend.inference.high_resolution import HighResolutionStage
from ml_backend.inference.idle_executor import IdleExecutor, IdleTask
from ml_backend.inference.sam_predictor import SamCropPredictor
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, Checkpoint, ModelBundle, load_model
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.settings import MEGABYTE, Quality, Settings
from ml_backend.structures.boxes import Box
from ml_backend.structures.constants import IMAGE_SIZE, LARGE_IMAGE_SIZE
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import ExistingPolygon, MaskPrediction, PolygonPrediction
from ml_backend.structures.prompts import PromptSequence, validate_prompts
from ml_backend.utils.cache import SizeBoundedCache

# More threads would only contend for the GIL, and starve the thread that accepts requests.
MAX_CONCURRENT_INFERENCES = 3
_BATCH_EMBEDDING_BYTES = 20 * MEGABYTE  # A batch uses each large embedding for one object only.
_IMAGE_TTL_SECONDS = 600
_IMAGE_OVERHEAD_BYTES = 1000


class Predictor(Protocol):
    """The architecture-specific part of `SegmentationPipeline`."""

    def predict(
        self,
        image: InputImage,
        prompts: PromptSequence,
        options: PolygonOptions,
        existing_polygon: ExistingPolygon | None,
    ) -> PolygonPrediction: ...

    def predict_in_shared_crop(
        self, image: InputImage, box: Box, crop: CropRegion, options: PolygonOptions
    ) -> PolygonPrediction: ...

    def prefetch_image(self, image: InputImage) -> None: ...

    def prefetch_crops(self, image: InputImage, clicks: PromptSequence) -> Sequence[IdleTask]:
        """Locate the object from three extreme clicks, and return tasks that encode the likeliest final crops."""

    def warm_up(self, image: InputImage, box: Box) -> None: ...


class SegmentationPipeline:
    def __init__(
        self, engine: Engine, model: ModelBundle | None = None, cache_bytes: int = 512 << 20, quality: Quality = "auto"
    ) -> None:
        """Load `model`, or the default model. Embeddings get 5/6 of `cache_bytes`, and mask predictions the rest.

        With `quality` "high", `segment` ends with the high-resolution stage. With "auto", it does so on a GPU and in
        `batch_pipeline`.
        """
        self.model = model or load_model(DEFAULT_MODEL_DIRECTORY)
        self.engine = engine
        self._quality = "high" if quality == "auto" and engine.is_gpu else quality
        embedding_bytes = cache_bytes * 5 // 6 // (2 if self._quality == "high" else 1)
        self.embedding_cache = EmbeddingCache(engine, embedding_bytes)
        large_embedding_bytes = embedding_bytes if self._quality == "high" else _BATCH_EMBEDDING_BYTES
        self._large_embedding_cache = EmbeddingCache(engine, large_embedding_bytes, LARGE_IMAGE_SIZE)
        self._batch_pipeline: SegmentationPipeline | None = None
        self.idle_executor = IdleExecutor()
        self._prediction_cache = SizeBoundedCache[MaskPrediction](
            cache_bytes // 6, lambda prediction: prediction.logits.nbytes + prediction.point_features.nbytes
        )
        self._inference_slots = threading.Semaphore(MAX_CONCURRENT_INFERENCES)
        self.predictor = self._create_predictor(self.model.segmenter)

    def with_model(self, model: ModelBundle) -> "SegmentationPipeline":
        """Return a pipeline for `model` that shares this one's image encoder, caches and concurrency limit."""
        pipeline = copy.copy(self)
        pipeline.model, pipeline._batch_pipeline = model, None
        if model.segmenter.metadata.sha256 != self.model.segmenter.metadata.sha256:
            pipeline.predictor = self._create_predictor(model.segmenter)
        return pipeline

    @property
    def batch_pipeline(self) -> "SegmentationPipeline":
        """The pipeline for predictions that no annotator waits for."""
        if self._quality == "auto" and self._batch_pipeline is None and isinstance(self.predictor, SamCropPredictor):
            pipeline = copy.copy(self)
            pipeline._quality = "high"
            pipeline.predictor = self._add_high_resolution_stage(self.predictor, self.model.segmenter)
            self._batch_pipeline = pipeline
        return self._batch_pipeline or self

    def segment(
        self,
        image: InputImage,
        prompts: PromptSequence,
        options: PolygonOptions,
        existing_polygon: ExistingPolygon | None = None,
    ) -> PolygonPrediction:
        """Segment the object that `prompts` select, or correct `existing_polygon`. All are in image coordinates."""
        validate_prompts(prompts, *image.size)
        if existing_polygon:
            shape = existing_polygon.shape
            if not (shape.is_valid and shape.intersection(shapely.box(0, 0, *image.size)).area):
                raise InputError("The polygon to correct must overlap the image, and must not cross itself.")
        with self.idle_executor.preempt(image.cache_key), self.acquire_inference_slot():
            return self.predictor.predict(image, prompts, options, existing_polygon)

    def predict_in_shared_crop(
        self, image: InputImage, box: Box, crop: CropRegion, options: PolygonOptions
    ) -> PolygonPrediction:
        """Segment the object in `box` within a `crop` that its neighbors share, which saves an encoder pass each."""
        with self.acquire_inference_slot():
            return self.predictor.predict_in_shared_crop(image, box, crop, options)

    def prefetch_image(self, image: InputImage) -> None:
        """Do the encoding that is possible before the first click."""
        with self.acquire_inference_slot():
            self.predictor.prefetch_image(image)

    def prefetch_crops(self, image: InputImage, clicks: PromptSequence) -> None:
        """Schedule the encoding of likely crops for the fourth of three extreme `clicks`. `segment` preempts it."""
        task = partial(self.predictor.prefetch_crops, image, clicks)
        self.idle_executor.schedule(image.cache_key, partial(self._run_idle_task, task))

    def warm_up(self) -> None:
        """Run the networks once, since an engine's first call is slow."""
        pixels = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        pixels[100:300, 100:300] = 255
        with self.acquire_inference_slot():
            self.predictor.warm_up(InputImage("warm-up", pixels), Box(100, 100, 300, 300))

    def acquire_inference_slot(self) -> AbstractContextManager[bool]:
        """Wait for one of the slots that limit concurrent inference. It is not reentrant."""
        return self._inference_slots

    def _run_idle_task(self, task: IdleTask) -> Sequence[IdleTask]:
        """Run `task` in an inference slot, and wrap its follow-up tasks likewise. Cancellation releases the slot."""
        with self.acquire_inference_slot():
            return [partial(self._run_idle_task, follow_up) for follow_up in task()]

    def _create_predictor(self, checkpoint: Checkpoint) -> Predictor:
        if baseline_config := checkpoint.metadata.baseline_config:
            from ml_backend.inference.baseline_predictor import BaselinePredictor  # imports torch

            return BaselinePredictor(baseline_config, checkpoint.state_dict, self.engine)
        self.embedding_cache.encoder  # noqa: B018  (Missing weights must fail at startup, not at the first click.)
        model = CompiledModel(checkpoint, self.engine)
        predictor = SamCropPredictor(model, self.embedding_cache, self._prediction_cache, None)
        return self._add_high_resolution_stage(predictor, checkpoint) if self._quality == "high" else predictor

    def _add_high_resolution_stage(self, predictor: SamCropPredictor, checkpoint: Checkpoint) -> SamCropPredictor:
        stage = HighResolutionStage(checkpoint, self.engine, self._large_embedding_cache)
        return predictor.with_high_resolution_stage(stage)


def create_image_cache(settings: Settings) -> SizeBoundedCache[InputImage]:
    return SizeBoundedCache(
        settings.fourclick_image_cache_mb * MEGABYTE,
        lambda image: image.pixels.nbytes + _IMAGE_OVERHEAD_BYTES,
        _IMAGE_TTL_SECONDS,
    )


def load_pipeline(settings: Settings, model_directory: Path | None) -> SegmentationPipeline:
    """Create a pipeline for the model in `model_directory`, or for the default model if it is None."""
    return SegmentationPipeline(
        create_engine(settings.device),
        load_model(model_directory or DEFAULT_MODEL_DIRECTORY),
        settings.fourclick_feature_cache_mb * MEGABYTE,
        settings.fourclick_quality,
    )
