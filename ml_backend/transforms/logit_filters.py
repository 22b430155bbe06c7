"""Filters on mask logits. `logits` is a float32 (S, S) array that covers `crop`; positive values are foreground.

Prompts and boxes are in image coordinates.
"""

import cv2
import numpy as np

from ml_backend.structures.boxes import Box
from ml_backend.structures.constants import BACKGROUND_LOGIT
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import Click, ClickType, Prompt, PromptSequence, Stroke, is_negative

_MIN_DEPTH_RATIO = 0.3  # of the maximum of the mask's distance transform
_MAX_GAP_RATIO = 0.2  # widest occlusion between parts of one object, relative to the clicked components' longer side
_MIN_CHANGE_WIDTH = 5  # cells. Thinner changes follow the whole boundary, and would connect all others.
_CORRECTION_RADIUS_RATIO = 0.12  # of the crop's side
_MAX_SCORE_DROP = 0.005
_CLIP_MARGIN = 0.1
_SMOOTHING_LOGIT_THRESHOLD = 2
_SMOOTHING_SIGMA = 2


def is_deep_negative_prompt(prompt: Prompt, logits: np.ndarray, crop: CropRegion) -> bool:
    """Return whether `prompt` is negative and so far inside the mask that the error is not just at the boundary."""
    if not is_negative(prompt):
        return False
    depths = cv2.distanceTransform(np.pad(logits > 0, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    return bool(depths[_prompts_to_indices((prompt,), logits, crop)].max() > _MIN_DEPTH_RATIO * depths.max())


def remove_distant_components(logits: np.ndarray, crop: CropRegion, prompts: PromptSequence) -> np.ndarray:
    """Set connected components far from every clicked one to BACKGROUND_LOGIT. They are other, similar objects."""
    label_count, raw_labels = cv2.connectedComponents((logits > 0).view(np.uint8))
    labels = np.asarray(raw_labels, int)  # 0 is the background
    foreground_prompts = tuple(prompt for prompt in prompts if not is_negative(prompt))
    is_clicked = np.zeros(label_count, bool)
    is_clicked[labels[_prompts_to_indices(foreground_prompts, logits, crop)]] = True
    is_clicked[0] = False
    if not is_clicked.any() or is_clicked[1:].all():
        return logits

    clicked_mask = is_clicked[labels]
    max_gap = _MAX_GAP_RATIO * max(cv2.boundingRect(clicked_mask.view(np.uint8))[2:])
    distances = cv2.distanceTransform((~clicked_mask).view(np.uint8), cv2.DIST_L2, 3)
    is_distant = np.ones(label_count, bool)
    is_distant[0] = False
    is_distant[labels[distances <= max_gap]] = False
    return np.where(is_distant[labels], np.float32(BACKGROUND_LOGIT), logits)


def localize_correction(
    previous_logits: np.ndarray, logits: np.ndarray, crop: CropRegion, prompt: Click | Stroke, score_change: float
) -> np.ndarray:
    """Return `logits` near `prompt` and in the thick changed region that it touches, and `previous_logits` far away.

    Elsewhere, a new prediction is no more likely to be right than the one that the annotator left uncorrected. A
    positive prompt only adds to the mask, and a negative one only removes from it. A contour click does not say which
    side is the object, so its effect is halved if `score_change`, the change of the predicted IoU, is a drop.
    """
    if prompt.click_type == ClickType.POSITIVE:
        logits = np.maximum(logits, previous_logits)
    elif prompt.click_type == ClickType.NEGATIVE:
        logits = np.minimum(logits, previous_logits)
    elif score_change < -_MAX_SCORE_DROP:
        logits = (logits + previous_logits) / 2
    rows, columns = _prompts_to_indices((prompt,), logits, crop)
    changed_mask = ((logits > 0) != (previous_logits > 0)).view(np.uint8)
    regions = cv2.morphologyEx(changed_mask, cv2.MORPH_OPEN, np.ones((_MIN_CHANGE_WIDTH,) * 2, np.uint8))
    path = np.stack([columns, rows], 1).astype(np.int32)
    cv2.polylines(regions, [np.concatenate([path[:1], path])], False, 1, _MIN_CHANGE_WIDTH)
    cv2.floodFill(regions, None, path[0].tolist(), 2)
    distances = cv2.distanceTransform((regions != 2).view(np.uint8), cv2.DIST_L2, 3)
    weights = np.exp(-np.square(np.minimum(distances / (_CORRECTION_RADIUS_RATIO * len(logits)), 4)))
    return previous_logits + weights * (logits - previous_logits)


def clip_logits_to_box(logits: np.ndarray, crop: CropRegion, box: Box) -> np.ndarray:
    """Set the logits outside `box` and a margin to BACKGROUND_LOGIT, to exclude neighboring objects."""
    corners = crop.normalize_coords(np.array(box.expand(_CLIP_MARGIN).points)) * len(logits)
    # One more cell on each side. The stop index gets 2, because it is truncated and exclusive.
    (left, top), (right, bottom) = np.maximum(corners + np.array([[-1], [2]]), 0).astype(int)
    clipped_logits = np.full_like(logits, BACKGROUND_LOGIT)
    clipped_logits[top:bottom, left:right] = logits[top:bottom, left:right]
    return clipped_logits


def smooth_uncertain_logits(logits: np.ndarray) -> np.ndarray:
    """Apply a Gaussian blur in wide regions where `abs(logits) < _SMOOTHING_LOGIT_THRESHOLD`.

    The zero contour is noisy in these regions, which adds polygon vertices. Sharp edges are unchanged.
    """
    is_uncertain = np.abs(logits) < _SMOOTHING_LOGIT_THRESHOLD
    uncertain_fraction = cv2.GaussianBlur(is_uncertain.astype(np.float32), (0, 0), _SMOOTHING_SIGMA)
    blend_weight = np.clip(2 * uncertain_fraction - 0.5, 0, 1)
    return logits + blend_weight * (cv2.GaussianBlur(logits, (0, 0), _SMOOTHING_SIGMA) - logits)


def _prompts_to_indices(prompts: PromptSequence, logits: np.ndarray, crop: CropRegion) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices into `logits` of all the prompts' points, clipped to the array."""
    points = np.array([point for prompt in prompts for point in prompt.points]).reshape(-1, 2)
    columns, rows = np.clip(crop.normalize_coords(points) * len(logits), 0, len(logits) - 1).astype(int).T
    return rows, columns
