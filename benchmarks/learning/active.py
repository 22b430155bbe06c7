"""Compare active learning's task order with a random order: box AP50 by the images and clicks that were labeled.

python -m benchmarks.learning.active DATASET [DATASET ...]

Each seed draws a project from the train split, and both orders label that project. Every object counts four clicks.
Results are stored in the output directory, so an interrupted run resumes.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from typer import Option

from benchmarks.learning.preannotation import shuffle_images
from benchmarks.support.detectors import MIN_CLASS_INSTANCES
from benchmarks.support.experiments import load_or_compute_json, load_splits
from benchmarks.support.fixed_proposals import compute_fixed_proposals
from benchmarks.support.tables import print_table
from ml_backend.engines import create_engine
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.preannotation.coverage.regions import ImageRegions, extract_regions
from ml_backend.preannotation.coverage.selection import LabeledRegions, select_images
from ml_backend.preannotation.few_shot.detector import FewShotDetector
from ml_backend.preannotation.few_shot.features import get_feature_extractor
from ml_backend.preannotation.few_shot.fitting import fit_detector
from ml_backend.preannotation.few_shot.labels import LabeledImage
from ml_backend.preannotation.few_shot.tiles import select_tile_size
from ml_backend.structures.boxes import boxes_to_array, pairwise_iou
from ml_backend.structures.predictions import Detection
from training.detector import to_labeled_image
from training.evaluation.box_metrics import MANUAL_CLICK_COUNT, compute_average_precision, match_greedily

ORDERS = ("random", "coverage")
PROJECT_FRACTION = 0.8
"""A project has this fraction of the pool. The coverage order is deterministic, so its seeds differ only in this."""


def order_by_coverage(images: Sequence[LabeledRegions], count: int) -> list[int]:
    """Select as the server does for one annotator: from the fourth task on, the two preceding tasks are unlabeled."""
    order: list[int] = []
    while len(order) < count:
        labeled_count = 1 if len(order) == 2 else max(len(order) - 2, 0)
        free_indices = [index for index in range(len(images)) if index not in order]
        (position,) = select_images(
            [images[index].regions for index in free_indices],
            [images[index] for index in order[:labeled_count]],
            [images[index].regions for index in order[labeled_count:]],
            1,
        )
        order.append(free_indices[position])
    return order


def compute_class_ap50(images: Sequence[LabeledImage], detections: Sequence[list[Detection]], label: str) -> float:
    """`detections` has one list for each image, by descending score."""
    scores, matches, object_count = [], [], 0
    for image, image_detections in zip(images, detections, strict=True):
        class_detections = [detection for detection in image_detections if detection.label == label]
        gt_boxes = boxes_to_array([item.box for item in image.objects if item.label == label])
        ious = pairwise_iou(boxes_to_array([detection.box for detection in class_detections]), gt_boxes)
        scores += [detection.score for detection in class_detections]
        matches += list(match_greedily(ious) >= 0)
        object_count += len(gt_boxes)
    return compute_average_precision(np.array(scores), np.array(matches, bool), object_count)


def interpolate_clicks(clicks: np.ndarray, ap50: np.ndarray, target_ap50: float) -> float | None:
    """Return the clicks at which a learning curve first reaches `target_ap50`. The curve is not extrapolated."""
    if not (ap50 >= target_ap50).any():
        return None
    end = int((ap50 >= target_ap50).argmax()) + 1
    return float(np.interp(target_ap50, ap50[:end][-2:], clicks[:end][-2:]))


class Experiment:
    def __init__(
        self, pipeline: SegmentationPipeline, pool: list[LabeledImage], test_images: list[LabeledImage], directory: Path
    ) -> None:
        self._pipeline, self._pool, self._test_images, self._directory = pipeline, pool, test_images, directory
        self._extractor = get_feature_extractor(pipeline)
        objects = [item for image in pool for item in image.objects]
        test_classes = {item.label for image in test_images for item in image.objects}
        class_sizes = Counter(item.label for item in objects)
        self._classes = [label for label in test_classes if class_sizes[label] >= MIN_CLASS_INSTANCES]
        tile_size = select_tile_size(boxes_to_array([item.box for item in objects]))
        self._get_proposals = cache(
            lambda index: compute_fixed_proposals(self._extractor, test_images[index], tile_size)
        )
        self._get_regions = cache(self._extract_regions)

    def run_seed(self, seed: int, sizes: list[int], full_detector: bool) -> dict[str, list[tuple[int, float]]]:
        """Return the clicks and the AP50 of each order at each of `sizes`."""
        project = np.random.default_rng(seed).permutation(len(self._pool))[: int(PROJECT_FRACTION * len(self._pool))]
        images = [LabeledRegions(self._get_regions(index), self._pool[index].objects) for index in project]
        orders = (project, project[order_by_coverage(images, max(sizes))])
        return {
            name: [
                self._score_images([self._pool[index] for index in order[:size]], seed, full_detector) for size in sizes
            ]
            for name, order in zip(ORDERS, orders, strict=True)
        }

    def _extract_regions(self, index: int) -> ImageRegions:
        return extract_regions(self._extractor, self._pool[index].load_image())

    def _score_images(self, images: list[LabeledImage], seed: int, full_detector: bool) -> tuple[int, float]:
        checkpoint = fit_detector(self._pipeline, images, self._directory / "samples", seed)
        detector = FewShotDetector(checkpoint, self._extractor)
        detections = [
            detector.detect(image.load_image()) if full_detector else self._get_proposals(index).rank(detector)
            for index, image in enumerate(self._test_images)
        ]
        ap50 = np.mean([compute_class_ap50(self._test_images, detections, label) for label in self._classes])
        return MANUAL_CLICK_COUNT * sum(len(image.objects) for image in images), 100 * float(ap50)


def format_rows(runs: list[dict[str, list[tuple[int, float]]]]) -> list[list[str]]:
    """Return a row for each order, and one with the mean and standard error of the paired differences."""
    clicks, ap50 = np.array([[run[name] for run in runs] for name in ORDERS]).transpose(3, 0, 1, 2)
    rows = []
    for name, mean_clicks, mean_ap50 in zip(ORDERS, clicks.mean(1), ap50.mean(1), strict=True):
        needed_clicks = interpolate_clicks(mean_clicks, mean_ap50, ap50.mean(1)[0, -1])
        cells = (f"{value:.1f} ({count:.0f})" for value, count in zip(mean_ap50, mean_clicks, strict=True))
        rows.append([name, *cells, "not reached" if needed_clicks is None else f"{needed_clicks:.0f}"])
    differences = (ap50[1] - ap50[0]).T
    cells = (f"{values.mean():+.1f} ± {values.std(ddof=1) / len(runs) ** 0.5:.1f}" for values in differences)
    return [*rows, ["difference", *cells, ""]]


def main(
    datasets: list[Path],
    sizes: Annotated[str, Option(help="Ascending numbers of labeled images.")] = "10,15,20",
    seeds: Annotated[int, Option(min=2)] = 10,
    pool: Annotated[int, Option(min=0, help="Draw projects from only this many training images. 0 takes all.")] = 0,
    test_images: Annotated[int, Option(min=0, help="Score only this many images. 0 takes all.")] = 0,
    full_detector: Annotated[bool, Option(help="Run each detector, instead of ranking fixed proposals.")] = False,
    validation: Annotated[bool, Option(help="Score every fifth training image.")] = False,
    output_directory: Path = Path("runs/active"),
) -> None:
    pipeline = SegmentationPipeline(create_engine(), cache_bytes=1 << 30)
    image_counts, rows = [int(size) for size in sizes.split(",")], []
    for dataset in datasets:
        splits = load_splits(dataset, validation, require_masks=False)
        pool_images, scored_images = (
            [to_labeled_image(record) for record in shuffle_images(split)[: limit or None]]
            for split, limit in zip(splits, (pool, test_images), strict=True)
        )
        if max(image_counts) > (project_size := int(PROJECT_FRACTION * len(pool_images))):
            raise typer.BadParameter(f"--sizes must be at most {project_size}, got {sizes}.")
        directory = output_directory / dataset.name
        experiment = Experiment(pipeline, pool_images, scored_images, directory)
        name = f"{sizes}-{pool}-{test_images}{'-full' * full_detector}{'-validation' * validation}"
        runs = [
            load_or_compute_json(
                directory / f"{name}-seed-{seed}.json", partial(experiment.run_seed, seed, image_counts, full_detector)
            )
            for seed in range(seeds)
        ]
        rows += [[dataset.name, *row] for row in format_rows(runs)]
    columns = [*(f"{size} images" for size in image_counts), "Clicks to random's last AP50"]
    print_table("|".join(["Box AP50 (clicks)", "Order", *columns]), rows)


if __name__ == "__main__":
    typer.run(main)
