from types import SimpleNamespace

import pytest

from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY
from training.core import trainer
from training.core.config import TrainingConfig
from training.datasets import read_dataset
from training.segmenter.module import SegmenterTrainingModule


@pytest.mark.parametrize(
    ("setup_seconds", "step_seconds", "min_steps", "expected_step_count"),
    [(5, 11, 1, 4), (600, 11, 1, 2), (600, 100, 1, 1), (600, 100, 5, 5)],
)
def test_train_runs_steps_on_busy_machine(
    notched_disc_dataset, tmp_path, monkeypatch, setup_seconds, step_seconds, min_steps, expected_step_count
):
    """The time limit is 60 s on a simulated clock, and 3 s of it are reserved for saving."""
    durations = [setup_seconds]

    def run_step(state, *_):
        durations.append(step_seconds)
        state.history.step += 1

    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: sum(durations)))
    monkeypatch.setattr(trainer.TrainingState, "run_step", run_step)
    monkeypatch.setattr(trainer.Trainer, "_draw_sample", lambda *_: None)
    monkeypatch.setattr(trainer.Trainer, "_fill_caches", lambda *_: None)
    monkeypatch.setattr(trainer.FeatureCache, "add", lambda *_: None)
    monkeypatch.setattr(trainer.FeatureCache, "__len__", lambda _: 1)
    monkeypatch.setattr(SegmenterTrainingModule, "create_encoder", lambda *_: None)
    monkeypatch.setattr(SegmenterTrainingModule, "validate", lambda *_: 0.5)
    config = TrainingConfig(DEFAULT_MODEL_DIRECTORY, time_limit_minutes=1, min_steps=min_steps)
    module = SegmenterTrainingModule(read_dataset(notched_disc_dataset).images, config)

    trainer.train_modules([(module, 1.0)], tmp_path, start_time=0)

    assert len(durations) - 1 == expected_step_count
    assert (tmp_path / "model.safetensors").exists()
