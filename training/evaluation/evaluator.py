"""Evaluation of a pipeline's final polygons, with prompts from simulated annotators."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely
from shapely import Geometry

from ml_backend.errors import InputError
from ml_backend.formats.images import load_input_image
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.baselines.config import BaselineConfig
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.structures.image import InputImage
from ml_backend.structures.prompts import ClickType, PromptSequence
from ml_backend.utils.progress import show_progress_bars
from training.datasets.splits import parse_split_name, select_evaluation_split
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.mask_metrics import (
    MAX_CLICKS,
    compute_boundary_iou,
    compute_iou,
    compute_noc,
    compute_rank_correlation,
    count_manual_vertices,
    iou_to_dice,
)
from training.simulation.annotator import POLICIES, SimulatedAnnotator

logger = logging.getLogger(__name__)
CORRECTION_COUNT = 5
DEFAULT_POLICIES = ("click-deepest", "contour-worst", "stroke")
TARGET_IOU = 0.9
_NOC_POLICY = "click-deepest"
_NOC_TARGETS = {"noc85": 0.85, "noc90": TARGET_IOU}
_EXTRA_EXTREME_CLICKS = 3  # The first point of an IoU curve costs four clicks instead of one.
_CLICK_TYPE_BY_POLICY_PREFIX = {"click": ClickType.POSITIVE, "contour": ClickType.CONTOUR}
_PROGRESS_STAGE = "Evaluating"

PredictFn = Callable[[PromptSequence], np.ndarray]
"""Maps prompts on one image to a bool mask (H, W) of that image."""


@dataclass
class EvaluationSample:
    """One instance. `evaluate_samples` fills in the fields after `seed`."""

    image_record: ImageRecord
    instance: Instance
    seed: int
    prompts: PromptSequence = ()
    """The four extreme clicks."""
    shape: Geometry = field(default_factory=shapely.Polygon)
    """The prediction for `prompts`, in image coordinates."""
    scores: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    """For each policy, the IoU after 0, 1, 2, ... corrections."""
    vertex_corrections: dict[int, tuple[int, float]] = field(default_factory=dict)
    """For models that predict vertices, the click count and the IoU at each correction threshold."""

    def count_manual_clicks(self) -> int:
        return self.instance.source_vertex_count or count_manual_vertices(self.instance.decode_mask())

    def create_annotator(self, jitter: float = 0) -> SimulatedAnnotator:
        valid_mask = self.image_record.compute_valid_mask(self.instance)
        return SimulatedAnnotator(self.instance.decode_mask(), valid_mask, np.random.default_rng(self.seed), jitter)


def select_samples(
    image_records: list[ImageRecord], limit: int, min_area: int, split: str | None = None
) -> list[EvaluationSample]:
    """Select a deterministic random subset of at most `limit` instances (0 for all), in dataset order.

    `split` defaults to the test split, or else the validation split, or else "all".
    """
    split = (parse_split_name(split) or split) if split else (select_evaluation_split(image_records) or "all")
    candidates = [
        (record, instance)
        for record in image_records
        if split in ("all", record.split)
        for instance in record.instances
        if instance.area >= min_area
    ]
    if not candidates:
        raise InputError(f"The split {split!r} has no object of {min_area} pixels or more (--min-area).")
    indices = np.random.default_rng(0).permutation(len(candidates))[: limit or None]
    return [EvaluationSample(candidates[index][0], candidates[index][1], int(index)) for index in sorted(indices)]


def select_policies(requested: Sequence[str], baseline_config: BaselineConfig | None = None) -> tuple[str, ...]:
    """Return those of DEFAULT_POLICIES that the model supports, followed by the `requested` ones."""
    if unknown := set(requested) - {*POLICIES, "all"}:
        raise InputError(f"--policy must be one of {', '.join(POLICIES)} or all, got {min(unknown)!r}.")
    supported = [
        policy
        for policy in POLICIES
        if baseline_config is None
        or _CLICK_TYPE_BY_POLICY_PREFIX.get(policy.partition("-")[0]) in baseline_config.correction_types
    ]
    if unsupported := set(requested) - {*supported, "all"}:
        raise InputError(
            f"This model cannot use --policy {min(unsupported)}. Supported policies: {', '.join(supported) or 'none'}."
        )
    policies = dict.fromkeys([*DEFAULT_POLICIES, *(supported if "all" in requested else requested)])
    return tuple(policy for policy in policies if policy in supported)


def create_predict_fn(pipeline: SegmentationPipeline, image: InputImage, options: PolygonOptions) -> PredictFn:
    return lambda prompts: rasterize_shape(pipeline.segment(image, prompts, options).shape, *image.size)


def simulate_clicks(
    predict: PredictFn, annotator: SimulatedAnnotator, initial_prompts: PromptSequence, policy: str
) -> Iterator[float]:
    """Yield the IoU after `initial_prompts`, if there are any, and then after each correction, indefinitely."""
    prompts = initial_prompts
    pred_mask = predict(prompts) if prompts else np.zeros_like(annotator.gt_mask)
    if prompts:
        yield compute_iou(pred_mask, annotator.gt_mask, annotator.valid_mask)
    while True:
        if correction := POLICIES[policy](annotator, pred_mask, prompts):
            prompts += (correction,)
            pred_mask = predict(prompts)
        yield compute_iou(pred_mask, annotator.gt_mask, annotator.valid_mask)


def collect_until_target_iou(ious: Iterator[float], min_count: int = 0, max_count: int = MAX_CLICKS) -> list[float]:
    """Take `min_count` values, and then more until one reaches TARGET_IOU or there are `max_count`."""
    curve: list[float] = []
    while len(curve) < min_count or (len(curve) < max_count and max(curve, default=0) < TARGET_IOU):
        curve.append(next(ious))
    return curve


def _evaluate_sample(
    pipeline: SegmentationPipeline,
    image: InputImage,
    sample: EvaluationSample,
    options: PolygonOptions,
    policies: Sequence[str],
    jitter: float,
) -> None:
    annotator = sample.create_annotator(jitter)
    sample.prompts = annotator.sample_extreme_clicks()
    prediction = pipeline.segment(image, sample.prompts, options)
    sample.shape = prediction.shape
    pred_mask = rasterize_shape(prediction.shape, *image.size)
    iou = compute_iou(pred_mask, annotator.gt_mask, annotator.valid_mask)
    sample.scores = {
        "iou": iou,
        "dice": iou_to_dice(iou),
        "boundary_iou": compute_boundary_iou(pred_mask, annotator.gt_mask, annotator.valid_mask),
        "vertices": max(0, len(shapely.get_coordinates(prediction.shape)) - 1),
        "score": prediction.score,
    }
    if not policies:
        return

    predict = create_predict_fn(pipeline, image, options)
    primary_policy = policies[0]  # Only this one continues until TARGET_IOU.
    for policy in policies:
        ious = simulate_clicks(predict, annotator, sample.prompts, policy)
        max_count = MAX_CLICKS - _EXTRA_EXTREME_CLICKS if policy == primary_policy else 0
        sample.curves[policy] = collect_until_target_iou(ious, CORRECTION_COUNT + 1, max_count)
    click_count = _EXTRA_EXTREME_CLICKS + compute_noc(sample.curves[primary_policy], TARGET_IOU)
    sample.scores["clicks"] = min(click_count, MAX_CLICKS)
    sample.scores["hand_clicks"] = sample.count_manual_clicks()

    baseline_config = pipeline.model.segmenter.metadata.baseline_config
    if baseline_config is None and _NOC_POLICY in policies:
        curve = collect_until_target_iou(simulate_clicks(predict, annotator, (), _NOC_POLICY))
        sample.scores |= {name: compute_noc(curve, target_iou) for name, target_iou in _NOC_TARGETS.items()}
    elif baseline_config and baseline_config.spec.predicts_vertices:
        from training.baselines.polygon_rnn import evaluate_vertex_corrections  # imports torch

        sample.vertex_corrections = evaluate_vertex_corrections(pipeline, image, sample.prompts, annotator)


def evaluate_samples(
    pipeline: SegmentationPipeline,
    samples: list[EvaluationSample],
    options: PolygonOptions,
    policies: Sequence[str] = DEFAULT_POLICIES,
    jitter: float = 0,
) -> list[EvaluationSample]:
    """Evaluate `samples` in place, and return those whose image could be read.

    With no `policies`, only the prediction from four extreme clicks is evaluated.
    """
    evaluated_samples, image = [], None
    with show_progress_bars() as report_progress:
        for index, sample in enumerate(samples):
            report_progress(_PROGRESS_STAGE, index / len(samples))
            try:
                if image is None or image.cache_key != sample.image_record.path:
                    image = load_input_image(sample.image_record.path)
            except InputError as error:
                logger.warning("Skipped an object: %s", error)
                continue
            _evaluate_sample(pipeline, image, sample, options, policies, jitter)
            evaluated_samples.append(sample)
        report_progress(_PROGRESS_STAGE, 1)
    if not evaluated_samples:
        raise InputError(f"No image of the {len(samples)} selected objects could be read.")
    return evaluated_samples


def summarize_samples(samples: list[EvaluationSample]) -> dict[str, Any]:
    """Aggregate evaluated samples into the metrics of `fourclick evaluate --json`."""
    columns = {name: np.array([sample.scores[name] for sample in samples]) for name in samples[0].scores}
    summary: dict[str, Any] = {"objects": len(samples)} | {name: values.mean() for name, values in columns.items()}
    summary["median_vertices"] = np.median(columns["vertices"])
    summary["score_rank_correlation"] = compute_rank_correlation(columns["score"], columns["iou"])
    if "clicks" in summary:
        summary["speed_up"] = summary["hand_clicks"] / summary["clicks"]
    summary = {name: round(float(value), 4) if isinstance(value, float) else value for name, value in summary.items()}
    summary["iou_after_corrections"] = {
        policy: np.mean([sample.curves[policy][: CORRECTION_COUNT + 1] for sample in samples], 0).round(4).tolist()
        for policy in samples[0].curves
    }
    for threshold in samples[0].vertex_corrections:
        clicks, iou = np.mean([sample.vertex_corrections[threshold] for sample in samples], 0).round(4).tolist()
        speed_up = round(summary["hand_clicks"] / clicks, 2) if clicks else None
        summary.setdefault("vertex_corrections", {})[threshold] = {"clicks": clicks, "iou": iou, "speed_up": speed_up}
    summary["classes"] = _summarize_classes(samples)
    return summary


def _summarize_classes(samples: list[EvaluationSample]) -> dict[str, dict[str, float]]:
    metric_names: list[str] = [name for name in ("iou", "boundary_iou", "clicks") if name in samples[0].scores]
    classes: dict[str, dict[str, float]] = {}
    for label in sorted({sample.instance.label for sample in samples}):
        scores = [sample.scores for sample in samples if sample.instance.label == label]
        means = {name: round(float(np.mean([score[name] for score in scores])), 4) for name in metric_names}
        classes[label] = {"objects": len(scores)} | means
    return classes
