"""The segmenter's gate: compares a candidate with the active model on the hold-out.

A polygon that a person drew or corrected is ground truth. An accepted prediction only shows that the ground truth is
near it. Scoring against it would favor the model that predicted it, and skipping it would evaluate the active model on
its failures alone. So on accepted instances, IoU is capped at the 10th percentile of the active model's IoU on ground
truth, and the gain on ground truth must grow with the candidate's deviation from the accepted polygons.
"""

import math
from dataclasses import dataclass
from itertools import islice

import cv2
import numpy as np

from ml_backend.formats.images import load_input_image, read_image
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.projects.schemas import GateResult
from ml_backend.structures.image import InputImage
from ml_backend.utils.progress import ProgressCallback
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.evaluator import EvaluationSample, create_predict_fn, simulate_clicks
from training.retraining.significance import (
    MIN_GROUPS,
    count_groups,
    get_group_key,
    run_paired_t_test,
    select_holdout_images,
)

MIN_IOU_GAIN = 0.003
# Corrected instances are selected for being errors of the active model, so nearly any change of weights improves them.
# This fraction of the mean IoU drop on accepted instances is added to MIN_IOU_GAIN to offset that bias.
_SELECTION_BIAS_FACTOR = 1 / 3
_TARGET_INSTANCE_COUNT = 100  # of human-edited instances, and again of accepted instances
_MAX_SANITY_CHECK_IMAGES = 30
_NEGLIGIBLE_CORRECTION_IOU = 0.95  # a corrected prediction that four clicks match this well counts as accepted
_MIN_IMAGE_DEPENDENCE = 0.02  # required IoU gain of the correct image over an unrelated image
_MAX_INTERIOR_CLICK_IOU_DROP = 0.02
_INTERIOR_CLICK_COUNT = 3


@dataclass(frozen=True)
class _InstanceComparison:
    image_record: ImageRecord
    instance: Instance
    weight: float
    """The fraction of its image's instances that this sampled instance represents."""
    active_iou: float
    candidate_iou: float

    @property
    def is_ground_truth(self) -> bool:
        is_negligible_correction = self.instance.model_labelled and self.active_iou > _NEGLIGIBLE_CORRECTION_IOU
        return not (self.instance.accepted or is_negligible_correction)

    def compute_weighted_gain(self, accepted_iou_cap: float) -> float:
        iou_cap = 1 if self.is_ground_truth else accepted_iou_cap
        return self.weight * (min(self.candidate_iou, iou_cap) - min(self.active_iou, iou_cap))


def check_holdout_size(holdout_images: list[ImageRecord]) -> GateResult | None:
    """Return a rejection if no candidate can pass the gate on `holdout_images`, so that none needs to be trained."""
    edited_images = [record for record in holdout_images if not all(instance.accepted for instance in record.instances)]
    return _check_group_count(edited_images)


def _check_group_count(edited_images: list[ImageRecord]) -> GateResult | None:
    if (group_count := count_groups(edited_images)) >= MIN_GROUPS:
        return None
    return GateResult(
        component="model",
        reason=f"Too few tasks: the hold-out has {group_count} images or groups with polygons that a person "
        f"drew or corrected, and needs {MIN_GROUPS}.",
    )


def evaluate_segmenter_gate(
    active: SegmentationPipeline,
    candidate: SegmentationPipeline,
    holdout_images: list[ImageRecord],
    report_progress: ProgressCallback,
) -> GateResult:
    records = select_holdout_images([record for record in holdout_images if record.instances])
    comparisons_by_image = []
    for index, record in enumerate(records):
        report_progress("Evaluating the segmenter", index / len(records))
        max_instances = math.ceil(_TARGET_INSTANCE_COUNT / len(records))
        comparisons_by_image.append(_compare_on_image(active, candidate, record, max_instances))
    comparisons = [comparison for image_comparisons in comparisons_by_image for comparison in image_comparisons]
    gt_comparisons = [comparison for comparison in comparisons if comparison.is_ground_truth]
    if rejection := _check_group_count([comparison.image_record for comparison in gt_comparisons]):
        return rejection

    active_ious = [comparison.active_iou for comparison in gt_comparisons]
    active_score = float(np.mean(active_ious))
    candidate_score = float(np.mean([comparison.candidate_iou for comparison in gt_comparisons]))
    accepted_iou_cap = float(np.quantile(active_ious, 0.1))
    gain = run_paired_t_test(
        [
            (record, sum(comparison.compute_weighted_gain(accepted_iou_cap) for comparison in image_comparisons))
            for record, image_comparisons in zip(records, comparisons_by_image, strict=True)
        ]
    )
    accepted_iou_drop = sum(
        comparison.weight * max(comparison.active_iou - comparison.candidate_iou, 0)
        for comparison in comparisons
        if not comparison.is_ground_truth
    ) / len(records)
    one_per_image = {comparison.image_record.path: comparison for comparison in gt_comparisons}
    check_comparisons = list(one_per_image.values())[:_MAX_SANITY_CHECK_IMAGES]

    summary = f"IoU {candidate_score:.3f} (active: {active_score:.3f}) on {len(gt_comparisons)} human-edited polygons"
    passed = False
    if candidate_score < active_score + MIN_IOU_GAIN:
        reason = f"No improvement: {summary}."
    elif candidate_score < active_score + MIN_IOU_GAIN + _SELECTION_BIAS_FACTOR * accepted_iou_drop:
        reason = f"The gain is too small for the IoU drop of {accepted_iou_drop:.3f} on accepted polygons: {summary}."
    elif not gain.is_significant:
        reason = f"The gain is not significant: {summary}. Over all objects it is {gain.mean:+.3f} ± {gain.margin:.3f}."
    elif not any(_depends_on_image(pipeline, check_comparisons) for pipeline in (active, candidate)):
        reason = (
            "The polygons do not match their images: the IoU is as high on unrelated images. "
            "Check that the annotations belong to these images."
        )
    elif _regresses_on_interior_clicks(active, candidate, check_comparisons):
        reason = f"Lower IoU with positive and negative clicks, despite a four-click {summary}."
    else:
        passed, reason = True, f"{summary}."
    return GateResult(
        component="model",
        passed=passed,
        reason=reason,
        active_score=round(active_score, 4),
        candidate_score=round(candidate_score, 4),
    )


def _compare_on_image(
    active: SegmentationPipeline, candidate: SegmentationPipeline, record: ImageRecord, max_instances: int
) -> list[_InstanceComparison]:
    """Evaluate both models on up to `max_instances` human-edited and `max_instances` accepted instances."""
    image = load_input_image(record.path)
    comparisons = []
    for accepted in (False, True):
        stratum = [instance for instance in record.instances if instance.accepted == accepted]
        sampled = [stratum[index] for index in np.random.default_rng(0).permutation(len(stratum))[:max_instances]]
        for instance in sampled:
            weight = len(stratum) / len(sampled) / len(record.instances)
            ious = (_compute_four_click_iou(pipeline, image, record, instance) for pipeline in (active, candidate))
            comparisons.append(_InstanceComparison(record, instance, weight, *ious))
    return comparisons


def _compute_four_click_iou(
    pipeline: SegmentationPipeline, image: InputImage, record: ImageRecord, instance: Instance
) -> float:
    annotator = EvaluationSample(record, instance, 0).create_annotator()
    predict_fn = create_predict_fn(pipeline, image, PolygonOptions())
    return next(simulate_clicks(predict_fn, annotator, annotator.sample_extreme_clicks(), "click-deepest"))


def _depends_on_image(pipeline: SegmentationPipeline, comparisons: list[_InstanceComparison]) -> bool:
    """Test whether the IoU is higher on the correct image than on an image of another group.

    If annotations are attached to the wrong images, a model that ignores the image and connects the clicks would win.
    """
    records = [comparison.image_record for comparison in comparisons]
    differences = []
    for index, (record, comparison) in enumerate(zip(records, comparisons, strict=True)):
        rotated_records = records[index:] + records[:index]
        unrelated = next((other for other in rotated_records if get_group_key(other) != get_group_key(record)), None)
        if unrelated:
            unrelated_pixels = cv2.resize(read_image(unrelated.path), (record.width, record.height))
            correct_iou, unrelated_iou = (
                _compute_four_click_iou(pipeline, image, record, comparison.instance)
                for image in (
                    load_input_image(record.path),
                    InputImage((unrelated.path, record.path), unrelated_pixels),
                )
            )
            differences.append((record, correct_iou - unrelated_iou))
    gain = run_paired_t_test(differences)
    return gain.is_significant and gain.mean > _MIN_IMAGE_DEPENDENCE


def _regresses_on_interior_clicks(
    active: SegmentationPipeline, candidate: SegmentationPipeline, comparisons: list[_InstanceComparison]
) -> bool:
    def compute_mean_iou(pipeline: SegmentationPipeline, comparison: _InstanceComparison) -> float:
        predict_fn = create_predict_fn(pipeline, load_input_image(comparison.image_record.path), PolygonOptions())
        annotator = EvaluationSample(comparison.image_record, comparison.instance, 0).create_annotator()
        ious = simulate_clicks(predict_fn, annotator, (), "click-deepest")
        return float(np.mean(list(islice(ious, _INTERIOR_CLICK_COUNT))))

    drop = run_paired_t_test(
        [
            (comparison.image_record, compute_mean_iou(active, comparison) - compute_mean_iou(candidate, comparison))
            for comparison in comparisons
        ]
    )
    return drop.is_significant and drop.mean > _MAX_INTERIOR_CLICK_IOU_DROP
