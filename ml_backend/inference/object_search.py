"""Locate the object of a first inside click or stroke, whose size is unknown, by predicting at several zoom levels.

In the full image, a small object covers too few pixels of the encoder's input, and the decoder predicts its
surroundings instead, often with a high predicted IoU.
"""

from collections.abc import Callable

from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import MaskPrediction
from ml_backend.transforms.crop_selection import crop_has_margin, list_search_crops

# A mask that spans less than this fraction of its crop was too small to predict at the previous zoom level.
_MAX_UNRESOLVED_EXTENT = 0.4
_MIN_UNRESOLVED_SCORE = 0.6
_UNRESOLVED_SCORE_BONUS = 0.3


def locate_object(
    image: InputImage, prompt_box: Box, predict_mask: Callable[[CropRegion], MaskPrediction]
) -> MaskPrediction:
    """Call `predict_mask` on each of `list_search_crops`, and return the best prediction."""
    first_crop, *zoomed_crops = list_search_crops(prompt_box, image)
    best_prediction = predict_mask(first_crop)
    for crop in zoomed_crops:
        prediction = predict_mask(crop)
        mask_box = crop.mask_to_box(prediction.logits > 0)
        if mask_box is None or not crop_has_margin(crop, mask_box, image):
            continue  # The object is larger than this crop.
        score = prediction.iou_prediction
        extent = max(mask_box.width, mask_box.height) / max(crop.width, crop.height)
        if score >= _MIN_UNRESOLVED_SCORE and extent < _MAX_UNRESOLVED_EXTENT:
            score += _UNRESOLVED_SCORE_BONUS
        if score > best_prediction.iou_prediction:
            best_prediction = prediction
    return best_prediction
