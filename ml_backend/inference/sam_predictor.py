"""Inference with the default architecture: prompts -> crop -> image encoder -> mask decoder -> point head -> polygon.

Prompts are applied one at a time, each with the previous logits as mask input. Caching never changes the result.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import shapely

from ml_backend.inference.compiled_model import CompiledModel
from ml_backend.inference.crop_prefetch import rank_candidate_crops, select_search_crop
from ml_backend.inference.embedding_cache import EmbeddingCache
from ml_backend.inference.high_resolution import HighResolutionStage
from ml_backend.inference.idle_executor import IdleTask
from ml_backend.inference.object_search import locate_object
from ml_backend.polygons.contours import extract_contours
from ml_backend.polygons.postprocess import PolygonOptions, postprocess_polygon
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.structures.boxes import Box
from ml_backend.structures.constants import BACKGROUND_LOGIT, PROMPT_MAP_SIZE
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import ExistingPolygon, MaskPrediction, PolygonPrediction
from ml_backend.structures.prompts import (
    Click,
    ClickType,
    PromptSequence,
    compute_prompt_box,
    defines_bounding_box,
    has_foreground_prompt,
    is_negative,
    prompt_to_geometry,
)
from ml_backend.transforms.crop_selection import crop_has_margin, select_crop
from ml_backend.transforms.logit_filters import (
    clip_logits_to_box,
    is_deep_negative_prompt,
    localize_correction,
    remove_distant_components,
    smooth_uncertain_logits,
)
from ml_backend.utils.cache import SizeBoundedCache

_MAX_PREFETCHED_CROPS = 10
_MAX_RECROPS_PER_PROMPT = 3
_MIN_RETAINED_AREA_RATIO = 0.05
_RESTART_CROP_MARGIN = 0.05
# Logits are refined to a resolution only if the crop's longer side exceeds this fraction of it.
_MIN_REFINEMENT_SIZE_RATIO = 0.7


class SamCropPredictor:
    def __init__(
        self,
        model: CompiledModel,
        embedding_cache: EmbeddingCache,
        prediction_cache: SizeBoundedCache[MaskPrediction],
        high_resolution_stage: HighResolutionStage | None,
    ) -> None:
        self._model = model
        self._embedding_cache = embedding_cache
        self._prediction_cache = prediction_cache
        self._high_resolution_stage = high_resolution_stage

    def with_high_resolution_stage(self, stage: HighResolutionStage) -> "SamCropPredictor":
        """Return a predictor that shares this one's compiled networks and caches."""
        return SamCropPredictor(self._model, self._embedding_cache, self._prediction_cache, stage)

    def predict(
        self,
        image: InputImage,
        prompts: PromptSequence,
        options: PolygonOptions,
        existing_polygon: ExistingPolygon | None,
    ) -> PolygonPrediction:
        if existing_polygon is not None:
            prediction = self._predict_correction(image, prompts, existing_polygon)
        elif has_foreground_prompt(prompts):
            prediction = self._predict_iteratively(image, prompts)
        else:
            return PolygonPrediction(shapely.Polygon(), 0.0)
        stage = self._high_resolution_stage
        if stage and (refined := stage.refine_mask(image, prediction, prompts)):
            prediction = _filter_components(refined, prompts) if existing_polygon is None else refined
            logits = _upsample_logits(stage.model, stage.embedding_cache, image, prediction)
        else:
            logits = _upsample_logits(self._model, self._embedding_cache, image, prediction)
        return _convert_to_polygon(image, replace(prediction, logits=logits), prompts, options, existing_polygon)

    def predict_in_shared_crop(
        self, image: InputImage, box: Box, crop: CropRegion, options: PolygonOptions
    ) -> PolygonPrediction:
        prediction = self._decode_mask(image, crop, (box,), None)
        prediction = replace(prediction, logits=clip_logits_to_box(prediction.logits, crop, box))
        logits = _upsample_logits(self._model, self._embedding_cache, image, prediction)
        return _convert_to_polygon(image, replace(prediction, logits=logits), (box,), options, None)

    def prefetch_image(self, image: InputImage) -> None:
        self._embedding_cache.get_embedding(image, image.full_crop)

    def prefetch_crops(self, image: InputImage, clicks: PromptSequence) -> Sequence[IdleTask]:
        search_crop = select_search_crop(clicks, image.size)
        center_click = Click(ClickType.POSITIVE, *np.mean([click.points[0] for click in clicks], 0).tolist())
        prompts = (center_click, *(Click(ClickType.CONTOUR, *click.points[0]) for click in clicks))
        embedding = self._embedding_cache.prefetch_embedding(image, search_crop)
        logits = self._model.predict_mask(embedding, search_crop, prompts, None).logits
        predicted_box = search_crop.mask_to_box(remove_distant_components(logits, search_crop, prompts) > 0)

        def prefetch_crop(crop: CropRegion) -> Sequence[IdleTask]:
            self._embedding_cache.prefetch_embedding(image, crop)
            return ()

        candidate_crops = rank_candidate_crops(clicks, predicted_box, image.size)
        return [partial(prefetch_crop, crop) for crop in candidate_crops[:_MAX_PREFETCHED_CROPS]]

    def warm_up(self, image: InputImage, box: Box) -> None:
        center_click = Click(ClickType.POSITIVE, *np.mean(box.points, 0).tolist())
        self.predict(image, (box, center_click), PolygonOptions(), None)

    def _predict_iteratively(self, image: InputImage, prompts: PromptSequence) -> MaskPrediction:
        """Predict for each prefix of the prompts in turn, resuming after the longest cached one."""
        # The prompts that define the box form the first step. Sorting makes the result independent of their order.
        box_prompts = tuple(sorted(filter(defines_bounding_box, prompts), key=lambda prompt: prompt.points))
        ordered = box_prompts + tuple(prompt for prompt in prompts if not defines_bounding_box(prompt))
        prefixes = [ordered[:length] for length in range(len(box_prompts) or 1, len(ordered) + 1)]
        key_prefix = (self._model.cache_key, image.cache_key)

        prediction, pending_prefixes = None, []
        for prefix in reversed(prefixes):
            if not (box_prompts or has_foreground_prompt(prefix)):
                break
            if prediction := self._prediction_cache.peek((*key_prefix, prefix)):
                break
            pending_prefixes.append(prefix)
        for prefix in reversed(pending_prefixes):
            predict_step = partial(self._predict_step, image, prefix, prediction)
            prediction = self._prediction_cache.get_or_compute((*key_prefix, prefix), predict_step)
        assert prediction is not None
        return prediction

    def _predict_step(
        self, image: InputImage, prompts: PromptSequence, previous: MaskPrediction | None
    ) -> MaskPrediction:
        """Predict for `prompts`, given the prediction for all but the last of them."""
        prompt_box = compute_prompt_box(prompts)
        if defines_bounding_box(prompts[0]):
            if previous and crop_has_margin(previous.crop, prompt_box, image):
                return _localize_change(previous, self._decode_mask(image, previous.crop, prompts, previous), prompts)
            return self._decode_mask(image, CropRegion.from_box_snapped(prompt_box, *image.size), prompts, previous)

        if previous is None:
            # This prediction only locates the object. It is too coarse to use as mask input.
            prediction = locate_object(image, prompt_box, lambda crop: self._decode_mask(image, crop, prompts, None))
            crop = _select_next_crop(image, prediction, prompt_box)
            if crop != prediction.crop:
                prediction = self._decode_mask(image, crop, prompts, None)
            return self._recrop_until_stable(image, prediction, prompts, prompt_box)

        prediction = self._decode_mask(image, _select_next_crop(image, previous, prompt_box), prompts, previous)
        prediction = self._recrop_until_stable(image, prediction, prompts, prompt_box)
        if not is_deep_negative_prompt(prompts[-1], previous.logits, previous.crop):
            return prediction
        # The object may be a small part of the previous mask. Restart without mask input, in a crop that extends to the
        # nearest negative prompt, and keep the prediction with the higher predicted IoU.
        restarted = self._decode_mask(image, _select_restart_crop(image, prompts, prompt_box), prompts, None)
        restarted = self._recrop_until_stable(image, restarted, prompts, prompt_box)
        return max(prediction, restarted, key=lambda candidate: candidate.iou_prediction)

    def _predict_correction(
        self, image: InputImage, prompts: PromptSequence, existing_polygon: ExistingPolygon
    ) -> MaskPrediction:
        prompt_box = compute_prompt_box((Box(*existing_polygon.shape.bounds), *prompts))
        stored_crop = existing_polygon.crop
        is_crop_valid = stored_crop and image.full_crop.contains(stored_crop)
        crop = select_crop(stored_crop if is_crop_valid else None, prompt_box, image)
        size = 2 * PROMPT_MAP_SIZE
        shape_in_crop = shapely.transform(existing_polygon.shape, lambda points: crop.normalize_coords(points) * size)
        existing_mask = rasterize_shape(shape_in_crop, size, size)
        mask_input = np.where(existing_mask, -BACKGROUND_LOGIT, BACKGROUND_LOGIT).astype(np.float32)
        embedding = self._embedding_cache.get_embedding(image, crop)
        prediction = self._model.predict_mask(embedding, crop, prompts, mask_input)
        retained_area = (prediction.logits[existing_mask] > 0).sum()
        if retained_area < _MIN_RETAINED_AREA_RATIO * existing_mask.sum():
            # With only negative prompts, the decoder can predict an almost empty mask. Fall back to `mask_input`, so
            # that postprocessing removes only the area around each negative prompt.
            return replace(prediction, logits=mask_input)
        return self._recrop_until_stable(image, prediction, prompts, prompt_box)

    def _recrop_until_stable(
        self, image: InputImage, prediction: MaskPrediction, prompts: PromptSequence, prompt_box: Box
    ) -> MaskPrediction:
        for _ in range(_MAX_RECROPS_PER_PROMPT):
            crop = _select_next_crop(image, prediction, prompt_box)
            if crop == prediction.crop:
                break
            prediction = self._decode_mask(image, crop, prompts, prediction)
        return prediction

    def _decode_mask(
        self, image: InputImage, crop: CropRegion, prompts: PromptSequence, previous: MaskPrediction | None
    ) -> MaskPrediction:
        mask_input = crop.resample_logits(previous.logits, previous.crop) if previous else None
        embedding = self._embedding_cache.get_embedding(image, crop)
        return _filter_components(self._model.predict_mask(embedding, crop, prompts, mask_input), prompts)


def _filter_components(prediction: MaskPrediction, prompts: PromptSequence) -> MaskPrediction:
    """Remove the components that are far from every click, unless the prompts give the object's box."""
    if any(map(defines_bounding_box, prompts)):
        return prediction
    return replace(prediction, logits=remove_distant_components(prediction.logits, prediction.crop, prompts))


def _localize_change(previous: MaskPrediction, prediction: MaskPrediction, prompts: PromptSequence) -> MaskPrediction:
    """Limit the effect of the last of `prompts`. Both predictions are for one crop."""
    correction = prompts[-1]
    assert not isinstance(correction, Box)
    score_change = prediction.iou_prediction - previous.iou_prediction
    logits = localize_correction(previous.logits, prediction.logits, previous.crop, correction, score_change)
    return replace(prediction, logits=logits)


def _upsample_logits(
    model: CompiledModel, embedding_cache: EmbeddingCache, image: InputImage, prediction: MaskPrediction
) -> np.ndarray:
    """Return float32 logits (S, S) that cover the crop, refined by the point head if the image has the detail."""
    logits, crop = smooth_uncertain_logits(prediction.logits), prediction.crop
    for size in (model.image_size, 2 * model.image_size):
        if max(crop.width, crop.height) > _MIN_REFINEMENT_SIZE_RATIO * size:
            pixels = embedding_cache.get_crop_pixels(image, crop, size)
            logits = model.refine_logits(logits, prediction.point_features, pixels)
    return logits


def _convert_to_polygon(
    image: InputImage,
    prediction: MaskPrediction,
    prompts: PromptSequence,
    options: PolygonOptions,
    existing_polygon: ExistingPolygon | None,
) -> PolygonPrediction:
    contours = extract_contours(prediction.logits, prediction.crop)
    existing_shape = existing_polygon.shape if existing_polygon else None
    shape = postprocess_polygon(contours, image.size, prompts, options, existing_shape)
    return PolygonPrediction(shape, prediction.iou_prediction, prediction.crop)


def _select_next_crop(image: InputImage, prediction: MaskPrediction, prompt_box: Box) -> CropRegion:
    """Select a crop for the predicted mask and the prompts. It is `prediction.crop` if that still fits them."""
    mask_box = prediction.crop.mask_to_box(prediction.logits > 0) or prompt_box
    return select_crop(prediction.crop, compute_prompt_box((prompt_box, mask_box)), image)


def _select_restart_crop(image: InputImage, prompts: PromptSequence, box: Box) -> CropRegion:
    """Select a crop that extends from `box` as far as the nearest negative prompt."""
    distance = min(box.to_polygon().distance(prompt_to_geometry(prompt)) for prompt in prompts if is_negative(prompt))
    search_box = Box(box.left - distance, box.top - distance, box.right + distance, box.bottom + distance)
    return CropRegion.from_box(search_box, _RESTART_CROP_MARGIN, *image.size)
