"""Test accuracy from four clicks after fine-tuning on each dataset's train split.

python -m benchmarks.learning.retraining DATASET [DATASET ...]
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import typer

from benchmarks.support.experiments import load_or_compute_json, load_splits
from benchmarks.support.scoring import compute_four_click_iou
from benchmarks.support.tables import print_table
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, has_component
from ml_backend.utils.allocator import retain_freed_memory
from ml_backend.utils.progress import ignore_progress
from training.core.config import TrainingConfig
from training.core.run import train_model


def _train_and_score(directory: Path, image_count: int | None, minutes: float, model_directory: Path) -> list[float]:
    """Return the test IoU of the default model and of the trained one."""
    start_time = time.monotonic()
    training_images, test_images = load_splits(directory)
    if not has_component(model_directory, "model"):
        indices = np.random.default_rng(0).permutation(len(training_images))[:image_count]
        selected_images = [training_images[index] for index in indices]
        config = TrainingConfig(DEFAULT_MODEL_DIRECTORY, minutes)
        train_model(selected_images, model_directory, config, False, start_time, ignore_progress)
    return [compute_four_click_iou(model, test_images) for model in (DEFAULT_MODEL_DIRECTORY, model_directory)]


def main(
    datasets: list[Path],
    minutes: float = 10,
    images: int | None = None,
    output_directory: Path = Path("runs/retraining"),
) -> None:
    """--images limits the training images. Results are cached in --output-directory, so an interrupted run resumes."""
    retain_freed_memory()
    ious = {}
    for directory in datasets:
        run_name = f"{directory.name}-{images or 'all'}-{minutes:g}"
        compute = partial(_train_and_score, directory, images, minutes, output_directory / run_name)
        ious[directory.name] = load_or_compute_json(output_directory / f"{run_name}.json", compute)
    ious["Mean"] = np.mean(list(ious.values()), 0)
    rows = [
        [name, f"{100 * before:.1f}", f"{100 * after:.1f}", f"{(after - before) / (1 - before):.0%}"]
        for name, (before, after) in ious.items()
    ]
    print_table("IoU from four clicks|Default model|Retrained|Error removed", rows)


if __name__ == "__main__":
    typer.run(main)
