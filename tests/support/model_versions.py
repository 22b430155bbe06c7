"""Model versions for tests of the project store."""

import tempfile
from pathlib import Path

import numpy as np

from ml_backend.modeling.checkpoint import (
    DEFAULT_MODEL_DIRECTORY,
    DetectorConfig,
    copy_component,
    load_model,
    save_checkpoint,
)
from ml_backend.projects.schemas import DetectorUpdate, GateResult, TrainingRun


def stage_placeholder_version(project, seed):
    """Write a valid checkpoint with one tensor, which can be stored and loaded but not compiled."""
    directory = Path(tempfile.mkdtemp(dir=project.store_directory))
    save_checkpoint(directory, {"weight": np.full(3, seed, np.float32)}, {})
    return directory


def stage_servable_version(project, seed=0):
    """Write the default segmenter with a placeholder detector: a new version that needs no compilation."""
    directory = Path(tempfile.mkdtemp(dir=project.store_directory))
    copy_component(DEFAULT_MODEL_DIRECTORY, directory, "model")
    detector_config = DetectorConfig(classes=["Placeholder"], tile_size=448, threshold=0.5)
    save_checkpoint(directory, {"weight": np.full(3, seed, np.float32)}, {}, detector_config)
    return directory


def add_version(project, staging_directory, passed=True, initial_history=None):
    """Record a training run that produced `staging_directory`, and return the version name."""
    version = load_model(staging_directory).version
    gate_result = GateResult(component="model", passed=passed, reason="Test reason.")
    run = TrainingRun(task_count=20, version=version, gate_results=[gate_result])
    project.add_run(run, staging_directory, initial_history)
    return version


def add_placeholder_update(project, seed):
    """Record a detector update with a placeholder detector, and return the version name."""
    record, staging_directory = project.read_record(), stage_servable_version(project, seed)
    update = DetectorUpdate(version=load_model(staging_directory).version, task_count=seed)
    project.add_detector_update(update, staging_directory, record.active_version, record.is_update_active)
    return update.version


def add_placeholder_version(project, seed, passed=True):
    return add_version(project, stage_placeholder_version(project, seed), passed)
