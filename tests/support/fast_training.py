"""A short training schedule that suffices for the notched discs: few steps, small batches, high learning rates.

`python -m tests.support.fast_training [--kill-after-checkpoint | --log-weights] ARGUMENTS` runs the CLI with it.
"""

import os
import signal
import sys

import pytest
from torch.nn.utils import parameters_to_vector

import fourclick.cli
from training.core import trainer
from training.core.state import TrainingState
from training.segmenter import module as segmenter_module

SEGMENTER_SCHEDULE = {
    "batch_size": 2,
    "default_steps": 30,
    "warmup_steps": 3,
    "learning_rates": (2e-4, 2e-3),
    "new_samples_per_step": 0.2,
    "max_validation_samples": 2,
}


def apply_fast_schedule(monkeypatch):
    monkeypatch.setattr(trainer, "VALIDATION_COUNT", 1)
    monkeypatch.setattr(trainer, "BATCH_SIZE", 3)
    monkeypatch.setattr(segmenter_module, "_EPISODE_POOL_SIZE", 4)
    _override_attributes(monkeypatch, segmenter_module.SegmenterTrainingModule, SEGMENTER_SCHEDULE)


def call_after(monkeypatch, cls, method_name, callback):
    """Make the method call `callback` with its own arguments before it returns."""
    method = getattr(cls, method_name)

    def wrapper(*args):
        result = method(*args)
        callback(*args)
        return result

    monkeypatch.setattr(cls, method_name, wrapper)


def _override_attributes(monkeypatch, cls, attributes):
    call_after(monkeypatch, cls, "__init__", lambda module, *_: vars(module).update(attributes))


def _kill_after_segmenter_checkpoint(monkeypatch):
    def arm(*_):
        monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
        call_after(monkeypatch, TrainingState, "save", lambda *_: os.kill(os.getpid(), signal.SIGKILL))

    call_after(monkeypatch, segmenter_module.SegmenterTrainingModule, "create_network", arm)


def _log_weights(state, *_):
    checksum = parameters_to_vector(state.network.parameters()).double().sum().item()
    os.write(1, f"weights {trainer.get_rank()} {checksum!r}\n".encode())


if __name__ == "__main__":
    patches = pytest.MonkeyPatch()
    apply_fast_schedule(patches)
    if sys.argv[1] == "--kill-after-checkpoint":
        del sys.argv[1]
        _kill_after_segmenter_checkpoint(patches)
    elif sys.argv[1] == "--log-weights":
        del sys.argv[1]
        call_after(patches, TrainingState, "run_step", _log_weights)
    fourclick.cli.main()
