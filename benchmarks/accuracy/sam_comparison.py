"""Compare fourclick's polygons with SAM 2.1 Large's masks on the same objects.

python -m benchmarks.accuracy.sam_comparison DATASET [DATASET ...]
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.accuracy.sam_large import score_sam_large
from benchmarks.support.experiments import load_or_compute_json
from benchmarks.support.scoring import MIN_AREA, OBJECT_COUNT
from benchmarks.support.tables import print_table
from ml_backend.inference.pipeline import SegmentationPipeline, load_pipeline
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.settings import read_settings
from training.datasets import read_dataset
from training.evaluation.evaluator import (
    DEFAULT_POLICIES,
    EvaluationSample,
    evaluate_samples,
    select_samples,
    summarize_samples,
)

_REGRESSION_IOU = 0.01


def main(
    datasets: list[Path], model: Path | None = None, large: bool = True, output_directory: Path = Path("runs/accuracy")
) -> None:
    """--no-large scores fourclick only. Results are cached in --output-directory, so an interrupted run resumes."""
    settings = read_settings()
    pipeline = load_pipeline(settings, model)
    results, iou_rows, click_rows = {}, {}, {}
    for directory in datasets:
        name, samples = directory.name, select_samples(read_dataset(directory).images, OBJECT_COUNT, MIN_AREA)
        result_path = output_directory / f"{pipeline.model.version}-{settings.fourclick_quality}-{name}.json"
        results[name] = result = load_or_compute_json(result_path, partial(_evaluate_pipeline, pipeline, samples))
        iou_rows[name], click_rows[name] = [100 * result["iou"], 100 * result["batch_iou"]], [result["noc90"]]
        if large:
            scores = score_sam_large(samples, output_directory / f"large-{name}.json")
            ious, click_counts = (
                {strategy: np.mean([score[metric][strategy] for score in scores]) for strategy in scores[0][metric]}
                for metric in ("iou", "noc90")
            )
            iou_rows[name] += [100 * ious["official"], 100 * max(ious.values())]
            click_rows[name] += [click_counts["official"], min(click_counts.values())]

    large_columns = "|Large, official|Large, best" if large else ""
    _print_with_mean(f"IoU from four clicks|fourclick|As in a batch{large_columns}", iou_rows, 1)
    _print_with_mean(f"Clicks to IoU 0.9|fourclick{large_columns}", click_rows, 2)
    _print_corrections(list(results.values()))
    details = {
        name: [100 * result["boundary_iou"], result["median_vertices"], result["score_rank_correlation"]]
        for name, result in results.items()
    }
    _print_with_mean("Dataset|Boundary IoU|Median vertices|Rank correlation of the score and IoU", details, 2)


def _evaluate_pipeline(pipeline: SegmentationPipeline, samples: list[EvaluationSample]) -> dict[str, Any]:
    batch_summary = summarize_samples(evaluate_samples(pipeline.batch_pipeline, samples, PolygonOptions(), ()))
    summary = summarize_samples(evaluate_samples(pipeline, samples, PolygonOptions()))
    regression_counts = {
        policy: sum(bool(sample.curves[policy][1] < sample.curves[policy][0] - _REGRESSION_IOU) for sample in samples)
        for policy in DEFAULT_POLICIES
    }
    return summary | {"batch_iou": batch_summary["iou"], "regression_counts": regression_counts}


def _print_with_mean(header: str, rows: dict[str, list[float]], digits: int) -> None:
    rows = rows | {"Mean": np.mean(list(rows.values()), 0).tolist()}
    print_table(header, [[name, *(f"{value:.{digits}f}" for value in row)] for name, row in rows.items()])


def _print_corrections(results: list[dict[str, Any]]) -> None:
    object_count = sum(result["objects"] for result in results)
    rows = [
        [
            policy,
            *(
                f"{100 * iou:.1f}"
                for iou in np.mean([result["iou_after_corrections"][policy] for result in results], 0)
            ),
            f"{sum(result['regression_counts'][policy] for result in results) / object_count:.1%}",
        ]
        for policy in DEFAULT_POLICIES
    ]
    print_table(
        f"Corrections|0|1|2|3|4|5|Of {object_count} objects, those that lose over {_REGRESSION_IOU} by the first", rows
    )


if __name__ == "__main__":
    typer.run(main)
