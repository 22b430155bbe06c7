"""Repeated automatic retraining, on the labels of a simulated team that accepts most suggestions.

python -m benchmarks.learning.drift DATASET --accept-iou IOU
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import typer

from benchmarks.learning.simulated_team import annotate_images
from benchmarks.support.experiments import load_or_compute_json, load_splits
from benchmarks.support.scoring import compute_four_click_iou
from benchmarks.support.tables import print_table
from ml_backend.engines import create_engine
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import ModelBundle
from ml_backend.projects.model_registry import load_active_model
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from ml_backend.utils.allocator import retain_freed_memory
from ml_backend.utils.progress import ignore_progress
from training.core.config import TrainingConfig
from training.datasets.structures import ImageRecord
from training.pseudo_labels.relabel import deserialize_instances, serialize_instances
from training.retraining.pipeline import retrain_on_images

_CORRECTION_IOU_GAIN = 0.03  # A corrected polygon must exceed the acceptance threshold by this much.


def main(
    directory: Path,
    accept_iou: float = 0.9,
    rounds: int = 10,
    minutes: float = 10,
    output_directory: Path = Path("runs/drift"),
) -> None:
    """In each round the team labels new images with the active model, and a gated run of --minutes follows.

    Results are cached in --output-directory, so an interrupted run resumes.
    """
    retain_freed_memory()
    training_images, test_images = load_splits(directory)
    run_directory = output_directory / directory.name
    project, base_pipeline = ProjectStore(run_directory, 1), SegmentationPipeline(create_engine())
    finished_images: list[ImageRecord] = []

    def score_model(model: ModelBundle) -> str:
        compute = partial(compute_four_click_iou, model.directory, test_images)
        return f"{100 * load_or_compute_json(run_directory / f'{model.version}.json', compute):.2f}"

    def run_round(new_images: list[ImageRecord]) -> list[str]:
        config = TrainingConfig(None, minutes)
        retrain_on_images(read_settings(), project, finished_images, config, ignore_progress, len(finished_images))
        run = project.read_record().runs[-1]
        accepted_fraction = np.mean([instance.accepted for record in new_images for instance in record.instances])
        return [
            str(len(finished_images)),
            f"{accepted_fraction:.0%}",
            score_model(project.load_version(run.version)) if run.version else "",
            score_model(load_active_model(project, None)),
            f"{'Passed' if run.was_promoted else 'Rejected'}. {run.gate_results[0].reason}",
        ]

    rows = [["0", "", "", score_model(base_pipeline.model), ""]]
    for round_index, indices in enumerate(np.array_split(np.arange(len(training_images)), rounds)):
        pipeline = base_pipeline.with_model(load_active_model(project, None))
        labels_path = run_directory / f"labels-{round_index}.json"
        new_images = _load_or_annotate(pipeline, [training_images[index] for index in indices], accept_iou, labels_path)
        finished_images += new_images
        rows.append(load_or_compute_json(run_directory / f"round-{round_index}.json", partial(run_round, new_images)))
    print_table("Finished images|New objects accepted|Candidate's test IoU|Active model's test IoU|Gate", rows)


def _load_or_annotate(
    pipeline: SegmentationPipeline, image_records: list[ImageRecord], accept_iou: float, cache_path: Path
) -> list[ImageRecord]:
    def compute_labels() -> list[tuple[str | None, list[dict[str, object]]]]:
        return [
            (record.split, serialize_instances(record.instances))
            for record in annotate_images(pipeline, image_records, False, accept_iou, accept_iou + _CORRECTION_IOU_GAIN)
        ]

    return [
        replace(record, split=split, instances=deserialize_instances(instances))
        for record, (split, instances) in zip(
            image_records, load_or_compute_json(cache_path, compute_labels), strict=True
        )
    ]


if __name__ == "__main__":
    typer.run(main)
