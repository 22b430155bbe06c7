"""The assembly of a run. `tests/e2e/training` covers the training loop itself."""

from dataclasses import replace

import numpy as np
import pytest

from ml_backend.errors import InputError
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, has_component, load_checkpoint, save_checkpoint
from ml_backend.utils.progress import ignore_progress
from training.core import run
from training.core.config import TrainingConfig
from training.datasets import read_dataset

CONFIG = TrainingConfig(DEFAULT_MODEL_DIRECTORY, time_limit_minutes=5)


@pytest.fixture
def image_records(notched_disc_dataset):
    return read_dataset(notched_disc_dataset).images


@pytest.fixture
def scheduled_modules(monkeypatch):
    """Replace the training loop by one that records its modules and adds 1 to each weight, and skip the detector."""
    modules = {}

    def train_modules(schedule, output_directory, *_):
        modules.update({module.component: module for module, _ in schedule})
        if "model" in modules and not has_component(output_directory, "model"):
            state_dict = load_checkpoint(DEFAULT_MODEL_DIRECTORY).state_dict
            save_checkpoint(output_directory, {name: array + 1 for name, array in state_dict.items()}, {})

    monkeypatch.setattr(run, "train_modules", train_modules)
    monkeypatch.setattr(run, "train_detector", lambda *_: modules.update(detector=None))
    return modules


def mark_accepted(image_records):
    return [replace(record, instances=[replace(record.instances[0], accepted=True)]) for record in image_records]


@pytest.mark.parametrize(("retraining", "expected_max_steps"), [(False, None), (True, 500)])
def test_train_model_limits_steps_only_in_retraining(
    image_records, scheduled_modules, tmp_path, retraining, expected_max_steps
):
    run.train_model(image_records, tmp_path, CONFIG, True, 0, ignore_progress, retraining=retraining)
    assert list(scheduled_modules) == ["detector", "model"]
    assert scheduled_modules["model"].config.max_steps == expected_max_steps


def test_train_model_in_retraining_skips_segmenter_without_edits(image_records, scheduled_modules, tmp_path):
    skipped = run.train_model(mark_accepted(image_records), tmp_path, CONFIG, True, 0, ignore_progress, retraining=True)
    assert list(skipped) == ["model"]
    assert list(scheduled_modules) == ["detector"]
    assert load_checkpoint(tmp_path).metadata == load_checkpoint(DEFAULT_MODEL_DIRECTORY).metadata


def test_train_model_with_detector_accepts_one_image(image_records, scheduled_modules, tmp_path):
    run.train_model(image_records[4:5], tmp_path, CONFIG, True, 0, ignore_progress)
    assert list(scheduled_modules) == ["detector"]
    assert load_checkpoint(tmp_path).metadata == load_checkpoint(DEFAULT_MODEL_DIRECTORY).metadata


def test_train_model_rejects_too_few_images(image_records, tmp_path):
    with pytest.raises(InputError, match="at least 2"):
        run.train_model(image_records[:5], tmp_path, CONFIG, False, 0, ignore_progress)


@pytest.mark.usefixtures("scheduled_modules")
def test_train_model_interpolates_once_when_retraining_resumes(image_records, tmp_path):
    records = image_records[4:7] + mark_accepted(image_records[7:])
    for _ in range(2):
        run.train_model(records, tmp_path, CONFIG, False, 0, ignore_progress, retraining=True)
    initial, interpolated = (load_checkpoint(directory).state_dict for directory in (DEFAULT_MODEL_DIRECTORY, tmp_path))
    assert np.mean([(interpolated[name] - initial[name]).mean() for name in initial]) == pytest.approx(0.5, abs=0.01)


def test_train_model_rejects_interrupted_run_of_version_0_3_2(image_records, tmp_path):
    checkpoint_path = tmp_path / "unfinished" / "model" / "0123456789abcdef" / "state.pt"
    checkpoint_path.parent.mkdir(parents=True)
    checkpoint_path.write_bytes(b"not read")
    with pytest.raises(InputError, match="another version of fourclick"):
        run.train_model(image_records, tmp_path, CONFIG, False, 0, ignore_progress)
    assert checkpoint_path.exists()
