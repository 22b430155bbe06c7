"""Mask AP50 of the few-shot detector's polygons and the clicks that they save, by the number of training images.

python -m benchmarks.learning.preannotation DATASET [DATASET ...]

Each detector and each image's result is stored in the output directory, so an interrupted run resumes.
"""

import multiprocessing
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Option

from benchmarks.support.clicks_saved import compute_clicks_saved
from benchmarks.support.detectors import select_frequent_classes
from benchmarks.support.experiments import load_or_compute_json, load_splits
from benchmarks.support.mask_ap import compute_mask_ap50, to_scored_masks
from benchmarks.support.tables import print_table
from ml_backend.formats.images import load_input_image
from ml_backend.inference.pipeline import load_pipeline
from ml_backend.modeling.checkpoint import (
    DEFAULT_MODEL_DIRECTORY,
    has_component,
    load_checkpoint,
    load_model,
    write_checkpoint,
)
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.coco_detector import COCO_SCORE_THRESHOLD
from ml_backend.preannotation.detector_router import DetectorRouter, assign_classes
from ml_backend.preannotation.few_shot.fitting import DEFAULT_THRESHOLD, fit_detector
from ml_backend.preannotation.few_shot.tiles import select_tile_size
from ml_backend.preannotation.instances import predict_instances
from ml_backend.settings import read_settings
from ml_backend.structures.boxes import boxes_to_array
from training.datasets.structures import ImageRecord
from training.detector import to_labeled_image
from training.evaluation.box_metrics import MANUAL_CLICK_COUNT

MIN_SCORE = 0.1
THRESHOLDS = np.arange(0.3, 0.9, 0.05).round(2).tolist()
Run = tuple[str, int]
"""The number of training images or `all`, and the index of the draw."""


@dataclass(frozen=True)
class Experiment:
    training_images: list[ImageRecord]
    test_images: list[ImageRecord]
    pool_size: int
    """Draws are taken from this many of the first `training_images`."""
    max_simulated_objects: int
    directory: Path

    def draw_images(self, size: str, draw: int) -> list[ImageRecord]:
        """A larger draw extends the smaller one with the same seed."""
        if size == "all":
            return self.training_images
        pool = self.training_images[: self.pool_size]
        return shuffle_images(pool, draw)[: int(size)]

    def get_run_directory(self, run: Run) -> Path:
        return self.directory / "{}-images-draw-{}".format(*run)

    def count_simulated_images(self) -> int:
        """Return the number of first test images that contain `max_simulated_objects` objects."""
        object_counts = np.cumsum([len(record.instances) for record in self.test_images])
        return min(len(self.test_images), int(np.searchsorted(object_counts, self.max_simulated_objects)) + 1)


def shuffle_images(image_records: list[ImageRecord], seed: int = 0) -> list[ImageRecord]:
    return [image_records[index] for index in np.random.default_rng(seed).permutation(len(image_records))]


def evaluate_image(
    run_directory: Path, image_record: ImageRecord, classes: list[str], simulate_annotator: bool
) -> dict[str, Any]:
    router, image = get_run_router(run_directory), load_input_image(image_record.path)
    predictions = predict_instances(router, image, dict.fromkeys(classes, ()), MIN_SCORE, PolygonOptions()).instances
    simulated = [prediction for prediction in predictions if simulate_annotator and prediction.score >= THRESHOLDS[0]]
    return {
        "masks": to_scored_masks(predictions, image_record),
        "savings": compute_clicks_saved(router.pipeline, image_record, simulated),
    }


@cache
def get_base_router() -> DetectorRouter:
    """Return this process's router for the default model."""
    return DetectorRouter(load_pipeline(read_settings(), None))


@cache
def get_run_router(run_directory: Path) -> DetectorRouter:
    """Return a router for the detector in `run_directory`. Without one, it detects with DETR alone."""
    router = get_base_router()
    detector = load_checkpoint(run_directory, "detector") if has_component(run_directory, "detector") else None
    return router.with_model(replace(router.pipeline.model, detector=detector))


def fit_run(experiment: Experiment, run: Run) -> None:
    image_records, run_directory = experiment.draw_images(*run), experiment.get_run_directory(run)
    if image_records and not has_component(run_directory, "detector"):
        # Runs share samples only at equal tile sizes, so that each equals a run with an empty cache.
        boxes = boxes_to_array([instance.box for record in image_records for instance in record.instances])
        cache_directory = run_directory.with_name(f"samples-{select_tile_size(boxes)}")
        images = [to_labeled_image(record) for record in image_records]
        write_checkpoint(run_directory, fit_detector(get_base_router().pipeline, images, cache_directory, run[1]))


def evaluate_runs(experiment: Experiment, runs: list[Run], image_index: int) -> list[dict[str, Any]]:
    """Return the result of each run on one test image, which is encoded once for all of them."""
    image_record, is_simulated = experiment.test_images[image_index], image_index < experiment.count_simulated_images()
    classes = sorted({instance.label for record in experiment.training_images for instance in record.instances})
    return [
        load_or_compute_json(
            directory / f"{image_record.path.name}{'-simulated' if is_simulated else ''}.json",
            partial(evaluate_image, directory, image_record, classes, is_simulated),
        )
        for directory in map(experiment.get_run_directory, runs)
    ]


def run_experiment(executor: Executor, experiment: Experiment, runs: list[Run]) -> dict[Run, dict[str, Any]]:
    """Return AP50 by class, and work saved by threshold, for each run."""
    list(executor.map(partial(fit_run, experiment), runs[::-1]))  # largest first
    results_by_image = executor.map(partial(evaluate_runs, experiment, runs), range(len(experiment.test_images)))
    results = dict(zip(runs, zip(*results_by_image, strict=True), strict=True))

    simulated_image_count = experiment.count_simulated_images()
    present_classes = {instance.label for record in experiment.test_images for instance in record.instances}
    scored_classes = [name for name in select_frequent_classes(experiment.training_images) if name in present_classes]
    object_count = sum(len(record.instances) for record in experiment.test_images[:simulated_image_count])
    summaries = {}
    for run, image_results in results.items():
        scores, savings = np.reshape([row for result in image_results for row in result["savings"]], (-1, 2)).T
        masks = [result["masks"] for result in image_results]
        summaries[run] = {
            "ap50": compute_mask_ap50(experiment.test_images, masks, scored_classes),
            "work_saved": [
                savings[scores >= value].sum() / (MANUAL_CLICK_COUNT * object_count) for value in THRESHOLDS
            ],
        }
    return summaries


def format_draws(summaries: list[dict[str, Any]], default_threshold: float) -> list[str]:
    """Format the means over the draws of one training set size, as the last four columns of the table."""
    class_names = list(summaries[0]["ap50"])
    ap50 = 100 * np.array([[summary["ap50"][name] for name in class_names] for summary in summaries])
    work_saved = np.mean([summary["work_saved"] for summary in summaries], 0)
    return [
        f"{ap50.mean():.1f} ({ap50.mean(1).min():.0f} to {ap50.mean(1).max():.0f})",
        ", ".join(f"{name} {value:.1f}" for name, value in zip(class_names, ap50.mean(0), strict=True)),
        f"{work_saved[THRESHOLDS.index(default_threshold)]:.0%}",
        f"{work_saved.max():.0%} at {THRESHOLDS[work_saved.argmax()]:.2f}",
    ]


def main(
    datasets: list[Path],
    sizes: Annotated[str, Option(help="Numbers of training images, or `all`. 0 is DETR alone.")] = "0,1,5,20,all",
    draws: Annotated[int, Option(min=1, help="Random draws of the training images for each size.")] = 3,
    pool: Annotated[int, Option(min=0, help="Draw from only this many training images. 0 takes all.")] = 0,
    test_images: Annotated[int, Option(min=0, help="Score only this many images. 0 takes all.")] = 0,
    containing: Annotated[str | None, Option(help="Score only images that contain this class.")] = None,
    simulated_objects: Annotated[int, Option(min=1, help="Count clicks on about this many objects.")] = 300,
    validation: Annotated[bool, Option(help="Score the last fifth of the shuffled train split.")] = False,
    processes: Annotated[int, Option(min=1, help="Worker processes. They can share a GPU.")] = 1,
    output_directory: Path = Path("runs/preannotation"),
) -> None:
    spawn_context = multiprocessing.get_context("spawn")
    executor = ProcessPoolExecutor(processes, spawn_context) if processes > 1 else ThreadPoolExecutor(1)
    rows = []
    for dataset in datasets:
        training_split, test_split = map(shuffle_images, load_splits(dataset))
        if validation:
            boundary = len(training_split) * 4 // 5
            training_split, test_split = training_split[:boundary], training_split[boundary:][::-1]
        if containing:
            test_split = [record for record in test_split if any(item.label == containing for item in record.instances)]
        pool_size = min(pool or len(training_split), len(training_split))
        experiment = Experiment(
            training_split,
            test_split[: test_images or None],
            pool_size,
            simulated_objects,
            output_directory / f"{dataset.name}-{'validation' if validation else 'test'}-pool-{pool_size}",
        )
        classes = dict.fromkeys(select_frequent_classes(training_split), ())
        has_coco_class = bool(assign_classes(load_model(DEFAULT_MODEL_DIRECTORY), classes).coco_classes)
        draws_by_size = {
            size: range(1 if size in ("0", "all") else draws)
            for size in sizes.split(",")
            if size != "0" or has_coco_class
        }
        runs = [(size, draw) for size, size_draws in draws_by_size.items() for draw in size_draws]
        summaries = run_experiment(executor, experiment, runs)
        for size, size_draws in draws_by_size.items():
            default_threshold = COCO_SCORE_THRESHOLD if size == "0" else DEFAULT_THRESHOLD
            columns = format_draws([summaries[size, draw] for draw in size_draws], default_threshold)
            rows.append([dataset.name, size, *columns])
    executor.shutdown()
    print_table("Dataset|Training images|Mask AP50 (range of draws)|By class|Work saved|At the best threshold", rows)


if __name__ == "__main__":
    typer.run(main)
