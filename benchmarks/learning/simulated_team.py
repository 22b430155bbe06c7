"""Automatic retraining on the labels of simulated teams that accept most suggestions unchanged.

python -m benchmarks.learning.simulated_team DATASET [--careless]
"""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import shapely
import typer

from benchmarks.support.experiments import load_or_compute_json, load_splits
from benchmarks.support.scoring import MIN_AREA, compute_four_click_iou
from benchmarks.support.tables import print_table
from ml_backend.engines import create_engine
from ml_backend.formats.images import load_input_image
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_model
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import encode_rle, shape_to_rle
from ml_backend.utils.progress import ignore_progress
from training.core.config import TrainingConfig
from training.core.trainer import train_modules
from training.core.weight_interpolation import compute_interpolation_weight, interpolate_weights
from training.datasets.splits import HOLDOUT_FRACTION, select_test_images
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.evaluator import (
    EvaluationSample,
    create_predict_fn,
)
from training.evaluation.mask_metrics import compute_iou
from training.retraining.segmenter_gate import evaluate_segmenter_gate
from training.segmenter.module import SegmenterTrainingModule

ACCEPT_IOU = 0.75
"""The attentive team accepts a suggestion with at least this IoU."""
UNCHECKED_FRACTION = 0.7
"""The careless team accepts this fraction of the suggestions unchecked. It labels convex hulls with a margin."""
CORRECTED_IOU = 0.85
"""Corrections continue up to this IoU. If five clicks do not reach it, the ground-truth mask is used."""


def _apply_convex_convention(image_record: ImageRecord) -> ImageRecord:
    def convert_instance(instance: Instance) -> Instance:
        hull = mask_to_polygons(instance.decode_mask()).convex_hull
        shape = hull.buffer(0.08 * hull.area**0.5).intersection(
            shapely.box(0, 0, image_record.width, image_record.height)
        )
        return replace(instance, rle=shape_to_rle(shape, image_record.width, image_record.height))

    return replace(image_record, instances=list(map(convert_instance, image_record.instances)))


def _annotate_instance(
    pipeline: SegmentationPipeline,
    image_record: ImageRecord,
    instance: Instance,
    accept_iou: float,
    corrected_iou: float,
) -> Instance:
    annotator = EvaluationSample(image_record, instance, 0).create_annotator()
    predict_fn = create_predict_fn(pipeline, load_input_image(image_record.path), PolygonOptions())
    prompts = annotator.sample_extreme_clicks()
    for corrections in range(6):
        pred_mask = predict_fn(prompts)
        if compute_iou(pred_mask, annotator.gt_mask, annotator.valid_mask) >= (
            corrected_iou if corrections else accept_iou
        ):
            return replace(instance, rle=encode_rle(pred_mask), model_labelled=True, accepted=not corrections)
        prompts += tuple(filter(None, [annotator.sample_deepest_click(pred_mask, prompts)]))
    return instance


def annotate_images(
    active_pipeline: SegmentationPipeline,
    image_records: list[ImageRecord],
    careless: bool = False,
    accept_iou: float = ACCEPT_IOU,
    corrected_iou: float = CORRECTED_IOU,
) -> list[ImageRecord]:
    """Return `image_records` with a team's labels, and with the hold-out as their test split."""
    rng = np.random.default_rng(0)

    def annotate(image_record: ImageRecord, instance: Instance) -> Instance:
        min_iou = (0 if rng.random() < UNCHECKED_FRACTION else corrected_iou) if careless else accept_iou
        return _annotate_instance(active_pipeline, image_record, instance, min_iou, corrected_iou)

    return [
        replace(
            image_record,
            split="test" if image_record.filename_hash < HOLDOUT_FRACTION * 2**64 else "train",
            instances=[
                annotate(image_record, instance) for instance in image_record.instances if instance.area >= MIN_AREA
            ],
        )
        for image_record in image_records
    ]


def _shuffle_labels(image_records: list[ImageRecord]) -> list[ImageRecord]:
    """Give each image the ground-truth instances of the next image of the same size."""
    images_by_size = {
        (record.width, record.height): [
            other_record
            for other_record in image_records
            if (other_record.width, other_record.height) == (record.width, record.height)
        ]
        for record in image_records
    }
    pairs = [
        pair
        for group in images_by_size.values()
        if len(group) > 1
        for pair in zip(group, group[1:] + group[:1], strict=True)
    ]
    return [replace(image_record, instances=other.instances, ignore=None) for image_record, other in pairs]


def _train_and_evaluate(
    active_pipeline: SegmentationPipeline, image_records: list[ImageRecord], test_images: list[ImageRecord], steps: int
) -> list[list[str]]:
    """Return a row for the interpolated and the fully trained model: weight, test IoU and gate result."""
    rows, holdout_images = [], select_test_images(image_records)
    with TemporaryDirectory() as trained_directory, TemporaryDirectory() as candidate_directory:
        train_modules(
            [(SegmenterTrainingModule(image_records, TrainingConfig(DEFAULT_MODEL_DIRECTORY, max_steps=steps)), 1)],
            Path(trained_directory),
            time.monotonic(),
        )
        for weight in dict.fromkeys([compute_interpolation_weight(image_records), 1.0]):
            interpolate_weights(DEFAULT_MODEL_DIRECTORY, Path(trained_directory), weight, Path(candidate_directory))
            outcome = "Not evaluated."
            if weight == compute_interpolation_weight(image_records):
                gate_result = evaluate_segmenter_gate(
                    active_pipeline,
                    active_pipeline.with_model(load_model(Path(candidate_directory))),
                    holdout_images,
                    ignore_progress,
                )
                outcome = f"{'Passed' if gate_result.passed else 'Rejected'}. {gate_result.reason}"
            rows.append(
                [
                    f"{weight:.2f}",
                    f"{100 * compute_four_click_iou(Path(candidate_directory), test_images):.1f}",
                    outcome,
                ]
            )
    return rows


def main(
    directory: Path,
    images: int = 70,
    steps: int = 300,
    careless: bool = False,
    output_directory: Path = Path("runs/team"),
) -> None:
    active_pipeline, (training_images, test_images) = SegmentationPipeline(create_engine()), load_splits(directory)
    if careless:
        training_images, test_images = (
            list(map(_apply_convex_convention, image_records)) for image_records in (training_images, test_images)
        )
    annotated_images = annotate_images(active_pipeline, training_images[:images], careless)
    accepted = [instance.accepted for record in annotated_images for instance in record.instances]
    print(f"Accepted unchanged: {np.mean(accepted):.0%}")
    gt_images = [
        replace(annotated, instances=image_record.instances)
        for annotated, image_record in zip(annotated_images, training_images, strict=False)
    ]
    unfiltered_images = [
        replace(record, instances=[replace(i, accepted=False, model_labelled=False) for i in record.instances])
        for record in annotated_images
    ]
    rows = [
        ["None: the default model", "", f"{100 * compute_four_click_iou(DEFAULT_MODEL_DIRECTORY, test_images):.1f}", ""]
    ]
    for name, image_records in (
        ("retraining", annotated_images),
        ("unfiltered", unfiltered_images),
        ("shuffled", _shuffle_labels(gt_images)),
    )[: 2 if careless else 3]:
        runs = load_or_compute_json(
            output_directory / f"{directory.name}{'-careless' * careless}-{name}.json",
            partial(_train_and_evaluate, active_pipeline, image_records, test_images, steps),
        )
        rows += [[name, *row] for row in runs]
    print_table("Labels|Interpolation weight|IoU on the test split|Gate", rows)


if __name__ == "__main__":
    typer.run(main)
