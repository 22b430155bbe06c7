"""Promotion after a run. `tests/e2e/test_loop.py` covers training and the gates."""

from types import SimpleNamespace

import pytest

from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_checkpoint, load_model, save_checkpoint
from ml_backend.projects.model_registry import load_active_model
from ml_backend.projects.schemas import GateResult, split_version
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from ml_backend.utils.progress import ignore_progress
from tests.support.model_versions import add_placeholder_update, add_placeholder_version, stage_servable_version
from training.core import run
from training.core.config import TrainingConfig
from training.datasets import read_dataset
from training.datasets.splits import select_test_images
from training.retraining import pipeline


def save_changed_segmenter(schedule, output_directory, *_):
    state_dict = load_checkpoint(DEFAULT_MODEL_DIRECTORY).state_dict
    save_checkpoint(output_directory, {name: array + 1 for name, array in state_dict.items()}, {})


@pytest.fixture
def project():
    return ProjectStore(read_settings().store_directory, 1)


@pytest.fixture
def image_records(notched_disc_dataset):
    return read_dataset(notched_disc_dataset).images


@pytest.fixture
def retrain(project, image_records, monkeypatch):
    """A function that runs retraining with a stub training loop and gate. The gate first calls `during_run`."""
    monkeypatch.setattr(run, "train_modules", save_changed_segmenter)
    monkeypatch.setattr(pipeline, "load_pipeline", lambda *_: SimpleNamespace(with_model=lambda _: None))

    def run_retraining(passed=True, during_run=lambda: None, start_directory=None):
        def evaluate_gate(*_):
            during_run()
            return GateResult(component="model", passed=passed, reason="")

        monkeypatch.setattr(pipeline, "evaluate_segmenter_gate", evaluate_gate)
        config = TrainingConfig(DEFAULT_MODEL_DIRECTORY)
        return pipeline.retrain_on_images(
            read_settings(), project, image_records, config, ignore_progress, 16, start_directory
        )

    return run_retraining


@pytest.mark.parametrize("passed", [True, False])
def test_retrain_on_images_stores_candidate_and_promotes_it_if_passed(project, retrain, passed):
    (project.directory / "work" / "interrupted-run-of-version-0.3.2").mkdir(parents=True)

    training_run = retrain(passed)

    assert load_model(project.get_version_directory(training_run.version)).version == training_run.version
    assert (load_active_model(project, DEFAULT_MODEL_DIRECTORY).version == training_run.version) == passed
    assert not list(project.directory.glob("work/*"))
    assert retrain(passed) is None


def test_retrain_on_images_combines_segmenter_with_concurrent_detector_update(project, retrain):
    updates = []
    training_run = retrain(during_run=lambda: updates.append(add_placeholder_update(project, 1)))
    assert project.read_record().history == ["base", updates[0], training_run.version]
    assert split_version(training_run.version)[1] == split_version(updates[0])[1]


def test_retrain_on_images_starts_from_given_model_despite_active_version(project, retrain, monkeypatch):
    retrain()
    start_directory, initial_directories = stage_servable_version(project), []

    def record_initial_directory(schedule, output_directory, *_):
        initial_directories.extend(module.config.initial_model_directory for module, _ in schedule)
        save_changed_segmenter(schedule, output_directory)

    monkeypatch.setattr(run, "train_modules", record_initial_directory)
    retrain(start_directory=start_directory)
    assert initial_directories == [start_directory]


def test_retrain_on_images_does_not_promote_after_concurrent_segmenter_change(project, retrain):
    training_run = retrain(during_run=lambda: add_placeholder_version(project, 1))
    assert not training_run.was_promoted


def test_retrain_on_images_does_not_train_if_holdout_is_too_small(project, image_records, retrain, monkeypatch):
    monkeypatch.setattr(pipeline, "train_model", lambda *_, **__: pytest.fail("Training started."))
    select_test_images(image_records)[0].instances[0].accepted = True
    assert retrain().gate_results[0].reason.startswith("Too few tasks: the hold-out has 3 images")
