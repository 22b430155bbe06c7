"""Train each baseline model on one class of a dataset, score it on the test split, and print the tables.

python -m benchmarks.accuracy.baselines DATASET

It requires detectron2. An interrupted run resumes.
"""

import logging
import time
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import typer

from benchmarks.accuracy.baseline_tables import Scores, print_tables
from benchmarks.support.experiments import load_or_compute_json, load_splits
from ml_backend.engines import has_cuda
from ml_backend.formats.images import load_input_image
from ml_backend.inference.pipeline import SegmentationPipeline, load_pipeline
from ml_backend.modeling.baselines.config import BaselineConfig, create_baseline_config
from ml_backend.modeling.checkpoint import has_component
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.settings import read_settings
from ml_backend.structures.image import InputImage
from ml_backend.utils.progress import ignore_progress
from training.baselines.polygon_rnn import evaluate_vertex_corrections
from training.baselines.sampler import sample_correction_clicks
from training.core.config import TrainingConfig
from training.core.run import train_model
from training.datasets.structures import ImageRecord
from training.evaluation.evaluator import (
    EvaluationSample,
    create_predict_fn,
    select_samples,
)
from training.evaluation.mask_metrics import compute_iou

MIN_AREA = 100
CPU_STEPS, GPU_STEPS = 300, 1200
_CORRECTION_VARIANTS = [(inputs, clicks) for inputs in ("contour", "posneg") for clicks in (1, 5)]
_PARENT_MODEL = "dextr-extreme"
_FINE_TUNED_CONFIGS = {
    f"{_PARENT_MODEL}-longer": create_baseline_config("dextr", "extreme", None, None, False),
    **{
        f"dextr-{inputs}-{clicks}-{policy}": create_baseline_config("dextr", inputs, clicks, policy, False)
        for inputs, clicks in _CORRECTION_VARIANTS
        for policy in ("random", "smart")
    },
}
"""Fine-tuned from _PARENT_MODEL for a third as many steps. The first is the control for those additional steps."""
BASELINE_CONFIGS = {
    "polygon-rnn": create_baseline_config("polygon-rnn", None, None, None, False),
    **{f"dextr-{inputs}": create_baseline_config("dextr", inputs, None, None, False) for inputs in ("rgb", "extreme")},
    **{
        f"pointrend-{inputs}": create_baseline_config("pointrend", inputs, None, None, False)
        for inputs in ("uncropped", "cropped", "extreme", "contour")
    },
    **_FINE_TUNED_CONFIGS,
}


@dataclass(frozen=True)
class RunConfig:
    dataset: Path
    label: str
    out: Path
    steps: int
    validation: bool
    threads: int
    seed: int


def main(
    dataset: Path,
    label: str = "car",
    out: Path = Path("runs/baselines"),
    steps: int | None = None,
    runs: int = 1,
    jobs: int = 1,
    only: list[str] | None = None,
    validation: bool = False,
) -> None:
    """Train each model --runs times, in --jobs parallel processes (useful on a GPU). --only prints no tables."""
    steps = steps or (GPU_STEPS if has_cuda() else CPU_STEPS)
    threads = max(1, torch.get_num_threads() // jobs)
    run_configs = [
        RunConfig(dataset, label, out / f"seed-{seed}", steps, validation, threads, seed) for seed in range(runs)
    ]
    names = only or [*BASELINE_CONFIGS, "default"]
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:

        def submit_runs(name: str) -> list[Future[Scores]]:
            return [
                pool.submit(_load_or_compute_scores, run_config, name)
                for run_config in (run_configs if name in BASELINE_CONFIGS else run_configs[:1])
            ]

        futures_by_name = {
            name: submit_runs(name)
            for name in dict.fromkeys(_PARENT_MODEL if n in _FINE_TUNED_CONFIGS else n for n in names)
        }
        if fine_tuned_names := [name for name in names if name in _FINE_TUNED_CONFIGS]:
            for parent_future in futures_by_name[_PARENT_MODEL]:
                parent_future.result()
            futures_by_name |= {name: submit_runs(name) for name in fine_tuned_names}
        scores = {name: [run.result() for run in futures] for name, futures in futures_by_name.items()}
    if not only:
        print_tables(scores)


def _load_or_compute_scores(run_config: RunConfig, name: str) -> Scores:
    logging.basicConfig(level=logging.INFO, format=f"{name}, seed {run_config.seed}: %(message)s", force=True)
    torch.set_num_threads(run_config.threads)
    scores = load_or_compute_json(run_config.out / f"{name}.json", partial(_train_and_score, run_config, name))
    logging.info("IoU %.4f", np.mean(scores["extreme"]))
    return scores


def _train_and_score(run_config: RunConfig, name: str) -> Scores:
    training_images, test_images = load_splits(run_config.dataset, run_config.validation)
    baseline_config = BASELINE_CONFIGS.get(name)
    directory = run_config.out / name
    if baseline_config and not has_component(directory, "model"):
        initial_directory, steps = (
            (run_config.out / _PARENT_MODEL, max(1, run_config.steps // 3))
            if name in _FINE_TUNED_CONFIGS
            else (None, run_config.steps)
        )
        config = TrainingConfig(
            initial_directory, max_steps=steps, seed=run_config.seed, cache_gb=2, baseline_config=baseline_config
        )
        train_model(
            _weight_target_class(training_images, run_config.label),
            directory,
            config,
            False,
            time.monotonic(),
            ignore_progress,
        )
    pipeline = load_pipeline(read_settings(), directory if baseline_config else None)
    samples = [
        sample for sample in select_samples(test_images, 0, MIN_AREA) if sample.instance.label == run_config.label
    ]
    rows, image = [], None
    for sample in samples:
        image = (
            image
            if image and image.cache_key == sample.image_record.path
            else load_input_image(sample.image_record.path)
        )
        rows.append(
            _score_sample(pipeline, image, sample, baseline_config)
            | {"image": sample.image_record.filename_hash % 2**31}
        )
    return {column: [row[column] for row in rows] for column in rows[0]}


def _weight_target_class(image_records: list[ImageRecord], label: str) -> list[ImageRecord]:
    """Give other classes a sampling weight of 0. They stay in the records, where they mark ignored pixels."""
    weighted_records = (
        replace(
            record,
            instances=[
                replace(i, sampling_weight=float(i.label == label and i.area >= MIN_AREA)) for i in record.instances
            ],
        )
        for record in image_records
    )
    return [
        image_record
        for image_record in weighted_records
        if any(instance.sampling_weight for instance in image_record.instances)
    ]


def _score_sample(
    pipeline: SegmentationPipeline, image: InputImage, sample: EvaluationSample, baseline_config: BaselineConfig | None
) -> dict[str, float]:
    """Return the IoU from four extreme clicks, and after additional clicks of the random and the smart policy."""
    predict_fn, annotator = create_predict_fn(pipeline, image, PolygonOptions()), sample.create_annotator()

    def score_mask(mask: np.ndarray) -> float:
        return compute_iou(mask, annotator.gt_mask, annotator.valid_mask)

    sample.prompts = annotator.sample_extreme_clicks()
    pred_mask = predict_fn(sample.prompts)
    row = {"extreme": score_mask(pred_mask)}
    variants = (
        {"": baseline_config}
        if baseline_config
        else {f"-{i}-{n}": BaselineConfig(arch="dextr", inputs=i, clicks=n) for i, n in _CORRECTION_VARIANTS}
    )
    for suffix, variant in variants.items():
        if variant.inputs in ("contour", "posneg"):
            in_crop = np.zeros_like(pred_mask)
            in_crop[variant.select_crop(annotator.gt_box, *image.size).slices] = True
            for policy, visible_mask in (("random", None), ("smart", pred_mask)):
                crop_annotator = replace(
                    annotator, valid_mask=annotator.valid_mask & in_crop, rng=np.random.default_rng(sample.seed)
                )
                row[policy + suffix] = score_mask(
                    predict_fn(sample.prompts + sample_correction_clicks(variant, crop_annotator, visible_mask))
                )
    if baseline_config and baseline_config.spec.predicts_vertices:
        row |= {
            "box": score_mask(rasterize_shape(annotator.gt_box.to_polygon(), *image.size)),
            "manual": sample.count_manual_clicks(),
        }
        corrections = evaluate_vertex_corrections(pipeline, image, sample.prompts, sample.create_annotator())
        for threshold, (clicks, iou) in corrections.items():
            row |= {f"clicks-{threshold}": clicks, f"iou-{threshold}": iou}
    return row


if __name__ == "__main__":
    typer.run(main)
