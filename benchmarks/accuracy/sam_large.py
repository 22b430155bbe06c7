"""Score SAM 2.1 Large under each prompting strategy, on the samples that fourclick is scored on."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from rich.progress import track

from ml_backend.engines import create_engine
from ml_backend.formats.images import read_image
from ml_backend.modeling.pretrained import SAM_LARGE
from ml_backend.structures.prompts import Click, ClickType, PromptSequence
from ml_backend.utils.files import write_atomic
from training.evaluation.evaluator import (
    DEFAULT_POLICIES,
    TARGET_IOU,
    EvaluationSample,
    collect_until_target_iou,
    simulate_clicks,
)
from training.evaluation.mask_metrics import MAX_CLICKS, compute_iou, compute_noc
from training.pseudo_labels.sam_predictor import (
    NEGATIVE,
    POSITIVE,
    FullImageSamPredictor,
    ImageEmbedding,
    LabeledPoint,
    box_to_points,
)

Scores = dict[str, dict[str, float]]
"""Metric -> prompting strategy -> value."""


@cache
def _load_predictor() -> FullImageSamPredictor:
    return FullImageSamPredictor(SAM_LARGE, create_engine())


def score_sam_large(samples: list[EvaluationSample], cache_path: Path) -> list[Scores]:
    """Results are written to `cache_path` after each image, since the encoder takes seconds."""
    cached_scores: dict[str, Scores] = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    missing = dict.fromkeys(sample.image_record.path for sample in samples if str(sample.seed) not in cached_scores)
    for path in track(missing, cache_path.stem, disable=not missing):
        embedding = _load_predictor().embed_image(read_image(path))
        for sample in samples:
            if sample.image_record.path == path:
                cached_scores[str(sample.seed)] = {
                    "iou": _score_extreme_clicks(embedding, sample),
                    "noc90": _score_interior_clicks(embedding, sample),
                }
        write_atomic(cache_path, json.dumps(cached_scores).encode())
    return [cached_scores[str(sample.seed)] for sample in samples]


def _predict_best_logits(
    embedding: ImageEmbedding, points: list[LabeledPoint], multimask_output: bool, mask_input: np.ndarray | None = None
) -> np.ndarray:
    logits, scores = _load_predictor().predict(embedding, points, multimask_output, mask_input)
    return logits[scores.argmax()]


def _to_labeled_points(prompts: PromptSequence) -> list[LabeledPoint]:
    return [
        (click.x, click.y, NEGATIVE if click.click_type == ClickType.NEGATIVE else POSITIVE)
        for click in prompts
        if isinstance(click, Click)
    ]


def _score_extreme_clicks(embedding: ImageEmbedding, sample: EvaluationSample) -> dict[str, float]:
    annotator = sample.create_annotator()
    box = box_to_points([value for point in annotator.gt_box.points for value in point])
    box_and_points = box + _to_labeled_points(annotator.sample_extreme_clicks())
    logits_by_strategy = {
        "official": _predict_best_logits(embedding, box, multimask_output=True),
        "box, single mask": _predict_best_logits(embedding, box, multimask_output=False),
        "box and points, best of three": _predict_best_logits(embedding, box_and_points, multimask_output=True),
        "box and points, single mask": _predict_best_logits(embedding, box_and_points, multimask_output=False),
    }
    logits_by_strategy["box, mask fed back"] = _predict_best_logits(
        embedding, box, False, logits_by_strategy["box, single mask"]
    )
    logits_by_strategy["box and points, mask fed back"] = _predict_best_logits(
        embedding, box_and_points, False, logits_by_strategy["box and points, single mask"]
    )
    return {
        name: compute_iou(embedding.logits_to_mask(logits), annotator.gt_mask, annotator.valid_mask)
        for name, logits in logits_by_strategy.items()
    }


def _score_interior_clicks(embedding: ImageEmbedding, sample: EvaluationSample) -> dict[str, float]:
    def count_clicks(best_of_three_until: int, feed_back: bool) -> int:
        mask_input = None

        def predict_fn(prompts: PromptSequence) -> np.ndarray:
            nonlocal mask_input
            logits = _predict_best_logits(
                embedding, _to_labeled_points(prompts), len(prompts) <= best_of_three_until, mask_input
            )
            mask_input = logits if feed_back else None
            return embedding.logits_to_mask(logits)

        return compute_noc(
            collect_until_target_iou(simulate_clicks(predict_fn, sample.create_annotator(), (), DEFAULT_POLICIES[0])),
            TARGET_IOU,
        )

    return {
        "official": count_clicks(MAX_CLICKS, feed_back=False),
        "best of three at first, mask fed back": count_clicks(1, feed_back=True),
        "single mask, mask fed back": count_clicks(0, feed_back=True),
    }
