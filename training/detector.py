"""Training the few-shot detector of a model directory on a dataset."""

import shutil
import time
from functools import partial
from pathlib import Path

from ml_backend.engines import create_engine
from ml_backend.errors import InputError
from ml_backend.formats.images import load_input_image
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import (
    DEFAULT_MODEL_DIRECTORY,
    copy_component,
    has_component,
    load_model,
    write_checkpoint,
)
from ml_backend.preannotation.few_shot.fitting import fit_detector
from ml_backend.preannotation.few_shot.labels import LabeledImage, LabeledObject
from ml_backend.utils.progress import ProgressCallback
from training.core.config import TrainingConfig
from training.datasets.splits import select_training_images
from training.datasets.structures import ImageRecord

_SAMPLE_DIRECTORY_NAME = "unfinished-detector"
_FIT_RESERVE_SECONDS = 10  # of a time limit, for the last image and the fit


def to_labeled_image(image_record: ImageRecord) -> LabeledImage:
    file_status = image_record.path.stat()
    return LabeledImage(
        f"{image_record.path.resolve()} {file_status.st_size} {file_status.st_mtime_ns}",
        partial(load_input_image, image_record.path),
        [LabeledObject(instance.label, instance.box, instance.rle) for instance in image_record.instances]
        + [LabeledObject(instance.label, instance.box) for instance in image_record.box_instances],
        is_exhaustive=image_record.exhaustive,
        ignore_mask=image_record.ignore,
    )


def reject_finished_model(output_directory: Path) -> None:
    if has_component(output_directory, "model"):
        raise InputError(
            f"{output_directory} holds a finished model. Choose another --out, and pass --model {output_directory} "
            "to fine-tune it."
        )


def train_detector(
    image_records: list[ImageRecord],
    output_directory: Path,
    config: TrainingConfig,
    start_time: float,
    report_progress: ProgressCallback,
    time_fraction: float = 1.0,
) -> None:
    """Write the detector component. An interrupted run resumes with the images that it has encoded.

    Args:
        start_time: The `time.monotonic()` value from which `config.time_limit_minutes` counts.
        time_fraction: The part of the time limit after which the detector is fitted to the images encoded so far.
    """
    time_limit_seconds = 60 * time_fraction * (config.time_limit_minutes or float("inf"))
    deadline = start_time + time_limit_seconds - _FIT_RESERVE_SECONDS
    model = load_model(config.initial_model_directory or DEFAULT_MODEL_DIRECTORY)
    sample_directory = output_directory / _SAMPLE_DIRECTORY_NAME
    detector = fit_detector(
        SegmentationPipeline(create_engine(config.device), model),
        [to_labeled_image(image_record) for image_record in select_training_images(image_records)],
        sample_directory,
        config.seed,
        report_progress,
        should_stop=lambda: time.monotonic() > deadline,
    )
    write_checkpoint(output_directory, detector)
    shutil.rmtree(sample_directory)


def train_detector_only(
    image_records: list[ImageRecord],
    output_directory: Path,
    config: TrainingConfig,
    start_time: float,
    report_progress: ProgressCallback,
) -> None:
    """Write a model directory with a new detector and the initial model's click model."""
    reject_finished_model(output_directory)
    train_detector(image_records, output_directory, config, start_time, report_progress)
    copy_component(config.initial_model_directory or DEFAULT_MODEL_DIRECTORY, output_directory, "model")
