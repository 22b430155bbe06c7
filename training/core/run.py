"""Assembles a training run: selects the components, their data and their share of the time limit."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_backend.engines import create_engine
from ml_backend.errors import InputError
from ml_backend.modeling.checkpoint import Component, copy_component, has_component, load_checkpoint
from ml_backend.utils.progress import ProgressCallback
from training.core.config import TrainingConfig
from training.core.module import TrainingModule
from training.core.trainer import get_rank, train_modules
from training.core.weight_interpolation import compute_interpolation_weight, interpolate_weights
from training.datasets.splits import exclude_test_images
from training.datasets.structures import ImageRecord
from training.detector import reject_finished_model, train_detector
from training.pseudo_labels.relabel import relabel_images
from training.segmenter.module import SegmenterTrainingModule, filter_human_edited

logger = logging.getLogger(__name__)
COMPONENTS: tuple[Component, ...] = ("model", "detector")
DETECTOR_TIME_FRACTION = 0.6
"""The part of the time limit that the detector may spend on encoding images. The segmenter gets what is left."""


def train_model(
    image_records: list[ImageRecord],
    output_directory: Path,
    config: TrainingConfig,
    with_detector: bool,
    start_time: float,
    report_progress: ProgressCallback,
    *,
    retraining: bool = False,
) -> dict[Component, InputError]:
    """Train a model directory. Components that are not trained are copied from the initial model.

    Args:
        image_records: The dataset. Its test split is not used.
        output_directory: The model directory to write. An interrupted run in it resumes.
        config: The options of the run.
        with_detector: Whether to train a detector before the segmenter.
        start_time: The `time.monotonic()` value from which the time limit counts.
        report_progress: Receives each stage's name and completed fraction.
        retraining: Apply the rules of automatic retraining. With too little data the segmenter is skipped. It
            never trains on accepted predictions, it completes its warm-up even if time runs out, it
            stops at its default step count even if time remains, and a finished `output_directory` is reused.

    Returns:
        The reason for each skipped component. Without `retraining`, that error is raised instead, unless the
        dataset suffices for the detector and the initial model supplies the segmenter.
    """
    if not retraining:
        reject_finished_model(output_directory)
    if config.baseline_config and (with_detector or config.copy_paste):
        raise InputError(f"--detector and --paste need the default architecture, got {config.baseline_config.arch}.")
    config = replace(config, detector_box_prompts=with_detector or retraining)
    image_records = exclude_test_images(image_records)
    # Only the segmenter gets pseudo-labels: they add objects without a class and drop the smallest instances.
    segmenter_records = image_records
    if config.relabel_image_count:
        engine, cache_directory = create_engine(config.device), output_directory / "teacher"
        segmenter_records = relabel_images(
            image_records, engine, cache_directory, config.relabel_image_count, report_progress, config.teacher_name
        )

    skipped: dict[Component, InputError] = {}
    if with_detector and get_rank() == 0 and not has_component(output_directory, "detector"):
        train_detector(image_records, output_directory, config, start_time, report_progress, DETECTOR_TIME_FRACTION)
    try:
        module = _create_module(filter_human_edited(segmenter_records) if retraining else segmenter_records, config)
    except InputError as error:
        if not (retraining or (with_detector and config.initial_model_directory)):
            raise
        logger.warning("The click model is not fine-tuned. %s", error)
        skipped["model"] = error
    else:
        if retraining:
            module.config = replace(
                config, max_steps=config.max_steps or module.default_steps, min_steps=module.warmup_steps
            )
        train_modules([(module, 1.0)], output_directory, start_time, report_progress)

    if config.initial_model_directory and not config.baseline_config and get_rank() == 0:
        weight = compute_interpolation_weight(segmenter_records)
        # "step" records an interpolation, which a resumed run must not apply twice.
        if "model" not in skipped and weight < 1 and "step" not in load_checkpoint(output_directory).metadata.training:
            interpolate_weights(config.initial_model_directory, output_directory, weight, output_directory)
        for component in COMPONENTS:
            if not has_component(output_directory, component):
                copy_component(config.initial_model_directory, output_directory, component)
    return skipped


def _create_module(image_records: list[ImageRecord], config: TrainingConfig) -> TrainingModule[Any]:
    if config.baseline_config:
        from training.baselines.modules import BASELINE_TRAINING_MODULES

        return BASELINE_TRAINING_MODULES[config.baseline_config.arch](image_records, config)
    return SegmenterTrainingModule(image_records, config)
