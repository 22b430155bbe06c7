"""The search for similar objects: mask AP50 beside a nearest-prototype baseline, and the clicks to finish an image.

python -m benchmarks.learning.similar DATASET [DATASET ...]

A case is one class with at least five objects in one test image, and its examples are drawn at random. Each case's
result is stored in the output directory, so an interrupted run resumes.
"""

import math
import time
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import typer
from pycocotools import mask as coco_mask
from typer import Option

from benchmarks.support.clicks_saved import count_correction_clicks
from benchmarks.support.experiments import load_or_compute_json, load_splits
from benchmarks.support.similar_annotator import match_polygons, simulate_annotator
from benchmarks.support.tables import print_table
from ml_backend.formats.images import load_input_image
from ml_backend.inference.pipeline import SegmentationPipeline, load_pipeline
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import shape_to_rle
from ml_backend.preannotation.few_shot.mlp import sigmoid
from ml_backend.preannotation.instances import InstancePrediction
from ml_backend.preannotation.similar.appearance import normalize_rows
from ml_backend.preannotation.similar.candidates import compute_canvas_scale, compute_overlaps
from ml_backend.preannotation.similar.finder import SimilarObjectFinder, remove_duplicate_polygons
from ml_backend.preannotation.similar.proposal_search import ProposalSearch
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.preannotation.similar.ranking import Ranking, suppress_duplicates
from ml_backend.settings import read_settings
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import PolygonPrediction
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.box_metrics import MANUAL_CLICK_COUNT, compute_average_precision

MIN_OBJECT_COUNT = 5
EXAMPLE_COUNTS = (1, 3)
_CORRECTED_SAMPLE_SIZE = 6  # accepted suggestions of each case whose corrections are simulated
_ResultT = TypeVar("_ResultT")


@dataclass(frozen=True)
class Case:
    dataset: str
    image_record: ImageRecord
    instances: list[Instance]
    """The objects of one class, in random order. The first ones are the examples."""


def list_cases(dataset: Path, validation: bool, excluded_classes: list[str]) -> list[Case]:
    """List the cases in a random order, so that any prefix is a sample."""
    cases = []
    for image_record in load_splits(dataset, validation)[1]:
        for label, count in sorted(Counter(instance.label for instance in image_record.instances).items()):
            if count >= MIN_OBJECT_COUNT and label not in excluded_classes:
                instances = [instance for instance in image_record.instances if instance.label == label]
                order = np.random.default_rng(image_record.filename_hash).permutation(count)
                cases.append(Case(dataset.name, image_record, [instances[index] for index in order]))
    return [cases[index] for index in np.random.default_rng(0).permutation(len(cases))]


def find_nearest_prototype(
    finder: SimilarObjectFinder, pipeline: SegmentationPipeline, image: InputImage, query: SimilarQuery
) -> list[PolygonPrediction]:
    """Rank the same proposals by their cosine similarity to the mean example, times SAM's predicted IoU."""
    query = query.clip_to_image(image.size)
    search = exhaust_steps(ProposalSearch(pipeline, finder.proposal_cache, image, query, np.zeros((0, 4))).run_steps())
    candidates = search.candidates[search.candidates.occupied_fractions < 0.5]
    similarities = candidates.features.contrast @ normalize_rows(search.examples.contrast.mean(0))
    overlaps = compute_overlaps(candidates, compute_canvas_scale(candidates))
    indices, logits = suppress_duplicates(overlaps, 8 * (similarities * candidates.iou_predictions - 0.4))
    ranking = Ranking(candidates[indices], sigmoid(logits))
    polygons = exhaust_steps(finder.segment_candidates(pipeline, image, ranking, PolygonOptions(), 0))
    return remove_duplicate_polygons(polygons, query)


def exhaust_steps(steps: Generator[float, None, _ResultT]) -> _ResultT:
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value


def list_matches(polygons: list[PolygonPrediction], case: Case, example_count: int) -> list[tuple[float, bool]]:
    """Return each polygon's score and whether it is correct. As in COCO, a miss in an ignored region is omitted."""
    record, rows = case.image_record, []
    for polygon, index in zip(polygons, match_polygons(polygons, case.instances[example_count:]), strict=True):
        rle = shape_to_rle(polygon.shape, record.width, record.height)
        if index >= 0 or not record.ignore or coco_mask.iou([rle], [record.ignore], [1])[0, 0] < 0.5:
            rows.append((polygon.score, bool(index >= 0)))
    return rows


def evaluate_case(
    finder: SimilarObjectFinder, pipeline: SegmentationPipeline, case: Case, is_simulated: bool
) -> dict[str, Any]:
    image = load_input_image(case.image_record.path)
    find_similar = partial(finder.find, pipeline, image, options=PolygonOptions())
    result: dict[str, Any] = {"objects": len(case.instances)}
    for count in EXAMPLE_COUNTS:
        query = SimilarQuery([mask_to_polygons(instance.decode_mask()) for instance in case.instances[:count]])
        result[f"search-{count}"] = list_matches(find_similar(query, min_score=0), case, count)
        result[f"baseline-{count}"] = list_matches(find_nearest_prototype(finder, pipeline, image, query), case, count)
    if not is_simulated:
        return result
    log = simulate_annotator(find_similar, case.instances)
    correction_counts = []
    for index in np.random.default_rng(0).permutation(len(log.accepted))[:_CORRECTED_SAMPLE_SIZE]:
        polygon, instance = log.accepted[index]
        prediction = InstancePrediction(instance.label, polygon, polygon.score)
        correction_counts.append(count_correction_clicks(pipeline, image, case.image_record, instance, prediction))
    correction_count = len(log.accepted) * sum(correction_counts) / max(len(correction_counts), 1)
    return result | {"clicks": log.click_count, "keys": log.key_count, "corrections": correction_count}


def summarize_results(results: list[dict[str, Any]]) -> list[float]:
    """Return the columns of the table in percent."""

    def compute_ap(group: list[dict[str, Any]], method: str, count: int) -> float:
        scores, is_correct = np.reshape([row for result in group for row in result[f"{method}-{count}"]], (-1, 2)).T
        return compute_average_precision(scores, is_correct, sum(result["objects"] - count for result in group))

    settings = [(method, count) for method in ("search", "baseline") for count in EXAMPLE_COUNTS]
    mean_aps = [np.mean([compute_ap([result], *setting) for result in results]) for setting in settings]
    pooled_aps = [compute_ap(results, "search", count) for count in EXAMPLE_COUNTS]
    object_count, clicks, keys, corrections = (
        sum(result[key] for result in results if "clicks" in result)
        for key in ("objects", "clicks", "keys", "corrections")
    )
    click_ratios = np.array([clicks, clicks + keys, clicks + corrections]) / (MANUAL_CLICK_COUNT * object_count)
    return (100 * np.concatenate([mean_aps, pooled_aps, click_ratios])).tolist()


def main(
    datasets: list[Path],
    output_directory: Path = Path("runs/similar"),
    validation: Annotated[bool, Option(help="Use images of the training split.")] = False,
    excluded_classes: Annotated[str, Option(help="Comma-separated.")] = "person,bicycle",
    max_cases: Annotated[int | None, Option(help="Of each dataset.")] = None,
    simulated_cases: Annotated[int, Option(min=1, help="The first cases of each dataset, whose clicks count.")] = 100,
    seconds: Annotated[float, Option(help="After this time, only stored results are used.")] = math.inf,
) -> None:
    deadline = time.monotonic() + seconds
    pipeline, finder = load_pipeline(read_settings(), None), SimilarObjectFinder()
    cases = [list_cases(dataset, validation, excluded_classes.split(","))[:max_cases] for dataset in datasets]
    results: dict[str, list[dict[str, Any]]] = {}
    for index, case in enumerate(chain.from_iterable(zip_longest(*cases))):
        if case is None:
            continue
        file_name = f"{case.image_record.path.name}-{case.instances[0].label}.json"
        path = output_directory / f"{case.dataset}-{'validation' if validation else 'test'}" / file_name
        if path.exists() or time.monotonic() < deadline:
            is_simulated = index < simulated_cases * len(datasets)
            result = load_or_compute_json(path, partial(evaluate_case, finder, pipeline, case, is_simulated))
            results.setdefault(case.dataset, []).append(result)
    summaries = {f"{name} ({len(group)})": summarize_results(group) for name, group in results.items()}
    summaries["mean"] = np.mean(list(summaries.values()), 0).tolist()
    print_table(
        "Dataset (cases)|AP50, 1 example|3|Baseline, 1|3|Pooled AP50, 1|3|Clicks, % of 4 per object|With keys"
        "|With corrections",
        [[name, *(f"{value:.1f}" for value in values)] for name, values in summaries.items()],
    )


if __name__ == "__main__":
    typer.run(main)
