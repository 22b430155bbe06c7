"""Train a general segmenter for all input sizes.

python -m training.pretraining DATASET --out DIR [--model DIR] [--relabel N] [--silhouettes DIR] [--minutes N]
"""

import gc
import logging
from pathlib import Path
from typing import Annotated, Literal

import cv2
import numpy as np
import typer

from ml_backend.engines import create_engine
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_checkpoint, save_checkpoint
from ml_backend.modeling.sam.network import SegmenterNetwork
from ml_backend.structures.constants import IMAGE_SIZES
from ml_backend.utils.progress import show_progress_bars
from training.core.state import TrainingState, to_numpy_state_dict
from training.datasets import read_dataset
from training.datasets.splits import exclude_test_images
from training.pretraining.trainer import MultiscaleTrainer
from training.pretraining.workers import EpisodeWorker
from training.pseudo_labels.relabel import relabel_images
from training.segmenter.sampler import CropSampler


def pretrain_model(
    dataset_path: Annotated[Path, typer.Argument(metavar="DATASET")],
    output_directory: Annotated[Path, typer.Option("--out", help="The model directory to write.")],
    model_directory: Annotated[Path, typer.Option("--model", help="The initial model.")] = DEFAULT_MODEL_DIRECTORY,
    relabel_image_count: Annotated[int, typer.Option("--relabel", min=0, help="Images that the teacher labels.")] = 300,
    teacher_name: Annotated[Literal["large", "crops"], typer.Option("--teacher", help="As for train.")] = "crops",
    silhouette_directory: Annotated[
        Path | None,
        typer.Option("--silhouettes", exists=True, file_okay=False, help="PNG files of white shapes on black."),
    ] = None,
    minutes: Annotated[float, typer.Option(min=0.01, help="Training time, without relabeling.")] = 50,
    worker_count: Annotated[int, typer.Option("--workers", min=len(IMAGE_SIZES), help="Worker processes.")] = 2,
    batch_size: Annotated[int, typer.Option(min=1, help="Examples per step.")] = 8,
    seed: Annotated[int, typer.Option(min=0, help="The random seed.")] = 0,
) -> None:
    """Relabel images, and train with all augmentations. The weights are saved every 30 s."""
    cv2.setNumThreads(1)
    engine = create_engine()
    image_records = exclude_test_images(read_dataset(dataset_path).images)
    with show_progress_bars() as report_progress:
        image_records = relabel_images(
            image_records, engine, output_directory / "teacher", relabel_image_count, report_progress, teacher_name
        )
    initial_checkpoint = load_checkpoint(model_directory)

    def save_state(state: TrainingState) -> None:
        training_metadata = {
            "images": len(image_records),
            "objects": sum(len(record.instances) for record in image_records),
            "seed": seed,
            "initial_model": initial_checkpoint.metadata.sha256,
            "steps": state.history.step,
            "batch_size": batch_size,
        }
        save_checkpoint(output_directory, to_numpy_state_dict(state.ema_model), training_metadata)

    silhouette_paths = sorted(silhouette_directory.glob("*.png")) if silhouette_directory else []
    frequencies = initial_checkpoint.state_dict["decoder.sam.frequencies"]
    gc.collect()  # A forked process must not free the teacher's CUDA tensors.
    workers = []
    try:
        for index, rng in enumerate(np.random.default_rng(seed).spawn(worker_count)):
            sampler = CropSampler(
                image_records, rng, True, False, IMAGE_SIZES[index % len(IMAGE_SIZES)], silhouette_paths
            )
            workers.append(EpisodeWorker(sampler, batch_size, frequencies, rng))
        network = SegmenterNetwork.from_state_dict(initial_checkpoint.state_dict)
        MultiscaleTrainer(network, engine, workers).train(60 * minutes, save_state)
    finally:
        for worker in workers:
            worker.stop_process()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    typer.run(pretrain_model)
