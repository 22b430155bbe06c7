"""The detector's gate: a running estimate of the clicks saved per class, and the class settings that follow from it.

Each image is scored before the detector is fitted to it, so no hold-out is needed.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ml_backend.preannotation.few_shot.labels import LabeledObject
from ml_backend.preannotation.instances import InstancePrediction
from ml_backend.projects.gate_state import CANDIDATE_THRESHOLDS, ClassEstimate, GateState
from ml_backend.structures.boxes import Box, boxes_to_array
from training.evaluation.box_metrics import MANUAL_CLICK_COUNT, estimate_clicks_saved

DECAY = 0.85
"""The factor by which each new image reduces the weight of earlier ones, which scored an older detector."""
MIN_CLICKS_SAVED = -1.0
"""A class is withheld below this weighted sum, so a single false positive does not withhold it."""
# A threshold that differs from the default by 0.1 must save 2 more clicks, and one that differs by 0.2 must save 8.
_THRESHOLD_PENALTY = 200


def add_scored_image(
    state: GateState,
    predictions: Sequence[InstancePrediction],
    objects: Sequence[LabeledObject],
    class_thresholds: Mapping[str, float],
) -> None:
    """Update `state` with one exhaustively annotated image.

    Args:
        state: Modified in place.
        predictions: The detector's output down to the lowest of CANDIDATE_THRESHOLDS, in image pixels.
        objects: The annotated objects, in image pixels.
        class_thresholds: The threshold in use for each class that was predicted. Other classes are not updated.
    """
    predictions = sorted(predictions, key=lambda prediction: -prediction.score)
    scores = np.array([prediction.score for prediction in predictions])
    labels = np.array([prediction.label for prediction in predictions], object)
    object_labels = np.array([labeled.label for labeled in objects], object)
    clicks_saved = estimate_clicks_saved(
        boxes_to_array([Box(*prediction.polygon.shape.bounds) for prediction in predictions]),
        labels,
        boxes_to_array([labeled.box for labeled in objects]),
        object_labels,
    )
    for label, threshold in class_thresholds.items():
        is_class, object_count = labels == label, int((object_labels == label).sum())
        has_evidence = bool(object_count or is_class.any())
        if not has_evidence and label not in state.estimates:
            continue
        previous = state.estimates.get(label, ClassEstimate())
        is_kept = scores[is_class] >= np.array(CANDIDATE_THRESHOLDS)[:, None]
        saved_by_threshold = DECAY * np.array(previous.clicks_saved_by_threshold) + is_kept @ clicks_saved[is_class]
        state.estimates[label] = ClassEstimate(
            image_count=previous.image_count + has_evidence,
            manual_clicks=DECAY * previous.manual_clicks + MANUAL_CLICK_COUNT * object_count,
            clicks_saved=DECAY * previous.clicks_saved + clicks_saved[is_class & (scores >= threshold)].sum(),
            clicks_saved_by_threshold=saved_by_threshold.tolist(),
        )


def select_class_settings(
    state: GateState, default_threshold: float, fixed_threshold: float | None = None
) -> tuple[dict[str, float], list[str]]:
    """Return the threshold of each class that has an estimate, and the classes to withhold.

    Args:
        state: The estimates.
        default_threshold: The threshold to stay near unless another saves clearly more.
        fixed_threshold: The project's `threshold` option. If set, it is the only candidate.
    """
    candidates = np.array(CANDIDATE_THRESHOLDS if fixed_threshold is None else [fixed_threshold])
    penalties = _THRESHOLD_PENALTY * (candidates - default_threshold) ** 2
    class_thresholds, withheld_classes = {}, []
    for label, estimate in state.estimates.items():
        clicks_saved = np.interp(candidates, CANDIDATE_THRESHOLDS, estimate.clicks_saved_by_threshold)
        best_index = (clicks_saved - penalties).argmax()
        class_thresholds[label] = float(candidates[best_index])
        if clicks_saved[best_index] < MIN_CLICKS_SAVED:
            withheld_classes.append(label)
    return class_thresholds, withheld_classes
