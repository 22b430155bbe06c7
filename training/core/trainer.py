"""The training loop. Each step adds newly encoded samples to the feature cache and trains on a batch from it."""

import hashlib
import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed

from ml_backend.engines import create_engine
from ml_backend.engines.pytorch import translate_out_of_memory
from ml_backend.errors import InputError
from ml_backend.modeling.checkpoint import has_component, load_checkpoint, save_checkpoint
from ml_backend.utils.locks import acquire_lock
from ml_backend.utils.progress import ProgressCallback, ignore_progress
from training.core.config import BATCH_SIZE
from training.core.feature_cache import FeatureCache
from training.core.module import TrainingModule
from training.core.state import TrainingState, to_numpy_state_dict
from training.datasets.structures import compute_dataset_fingerprint

logger = logging.getLogger(__name__)
RESUME_FORMAT_VERSION = 2
"""The layout of `state.pt` and of cached samples. A run with another version does not resume."""
VALIDATION_COUNT = 10
EARLY_STOPPING_PATIENCE = 4
CHECKPOINT_INTERVAL_SECONDS = 30
_MAX_OVERHEAD_FRACTION = 0.5  # of the time limit. Setup and the final validation may extend it by what they exceed.
_MAX_SAMPLING_ATTEMPTS = 100
_MIN_TIME_LIMIT_MINUTES = 0.1
_VALIDATION_SAMPLES_PER_MINUTE = 8


def get_rank() -> int:
    """Return the index of this process under `torchrun`, or 0."""
    return int(os.environ.get("RANK", 0))


def _get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def train_modules(
    schedule: list[tuple[TrainingModule[Any], float]],
    output_directory: Path,
    start_time: float,
    report_progress: ProgressCallback = ignore_progress,
) -> None:
    """Train the modules in order and save their best weights. Components already in `output_directory` are skipped.

    Args:
        schedule: Each module, with the fraction of `time_limit_minutes` by which it must have finished.
            Time that one module does not use goes to the next.
        output_directory: The model directory. Its `unfinished` subdirectory holds the caches and resume checkpoints.
        start_time: The `time.monotonic()` value from which the time limit counts.
        report_progress: Called by rank 0 only.
    """
    is_main_process = get_rank() == 0
    if not is_main_process:
        report_progress = ignore_progress
    unfinished_directory = output_directory / "unfinished"
    unfinished_directory.mkdir(parents=True, exist_ok=True)
    conflict_message = f"Another training run is writing to {output_directory}."
    with (
        acquire_lock(unfinished_directory / f"{get_rank()}.lock", conflict_message),
        translate_out_of_memory(),
        _init_distributed(schedule[0][0].config.device) as device,
    ):
        elapsed_minutes = 0.0
        for module, end_fraction in schedule:
            if has_component(output_directory, module.component):
                metadata = load_checkpoint(output_directory, module.component).metadata
                elapsed_minutes += metadata.training.get("minutes", 0)
                continue
            time_limit = module.config.time_limit_minutes
            if time_limit:
                time_limit = max(time_limit * end_fraction - elapsed_minutes, _MIN_TIME_LIMIT_MINUTES)
            report_progress(f"Loading {module.name}", 0)
            trainer = Trainer(module, unfinished_directory / module.component, device, time_limit, start_time)
            trainer.train(output_directory, report_progress)
            start_time = time.monotonic()
            elapsed_minutes += (start_time - trainer.start_time) / 60
    if is_main_process:
        shutil.rmtree(unfinished_directory)


@contextmanager
def _init_distributed(device_name: str) -> Iterator[torch.device]:
    """Yield the device of this process. Under `torchrun`, the process group exists inside the context."""
    use_cuda = "cuda" in create_engine(device_name).name
    device = torch.device("cpu")
    if use_cuda:
        device = torch.device(device_name if ":" in device_name else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if _get_world_size() > 1:
        distributed.init_process_group("nccl" if use_cuda else "gloo")
    yield device
    if distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()


def _compute_run_fingerprint(module: TrainingModule[Any]) -> str:
    """Hash the data and the options that must be unchanged for a run to resume."""
    config = module.config
    inputs: tuple[object, ...] = (
        RESUME_FORMAT_VERSION,
        compute_dataset_fingerprint(module.training_images + module.validation_images),
        config.initial_model_directory,
        config.seed,
        config.copy_paste,
    )
    if config.baseline_config:
        inputs += (config.baseline_config, config.coco_checkpoint_path)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


class Trainer:
    """Trains one module, resuming from the checkpoint under `work_directory` if there is one."""

    def __init__(
        self,
        module: TrainingModule[Any],
        work_directory: Path,
        device: torch.device,
        time_limit_minutes: float | None,
        start_time: float,
    ) -> None:
        config = module.config
        self.module = module
        self.device = device
        self.rank = get_rank()
        self.time_limit_minutes = time_limit_minutes
        self.max_steps = config.max_steps or (None if time_limit_minutes else module.default_steps)
        torch.manual_seed(config.seed)
        network = module.create_network().to(device)
        self.state = TrainingState(
            network, module.get_pretrained_parameters(network), module.learning_rates, module.warmup_steps
        )

        run_directory = work_directory / _compute_run_fingerprint(module)
        if any(directory != run_directory for directory in work_directory.glob("*/")):
            raise InputError(
                f"{work_directory.parent} holds an interrupted run with other data, other options or another version "
                "of fourclick, which cannot resume. Delete that directory, or choose another --out."
            )
        self.checkpoint_path = run_directory / "state.pt"
        if self.checkpoint_path.exists():
            self.state.restore(self.checkpoint_path)
            logger.info("Resuming at step %d.", self.state.history.step)
        self.start_time = start_time - self.state.history.elapsed_seconds
        self._extension_seconds = 0.0

        encoder = module.create_encoder(device)
        total_capacity = config.cache_gb * 1e9 / _get_world_size() / module.max_sample_bytes
        validation_capacity = min(
            module.max_validation_samples,
            max(BATCH_SIZE, (time_limit_minutes or 10) * _VALIDATION_SAMPLES_PER_MINUTE),
            total_capacity / 4,
        )
        self.validation_cache = FeatureCache(
            module.sample_type, run_directory / f"validation-{self.rank}", encoder, validation_capacity
        )
        self.training_cache = FeatureCache(
            module.sample_type, run_directory / f"training-{self.rank}", encoder, total_capacity - validation_capacity
        )
        self.rng = np.random.default_rng([config.seed, self.rank, self.state.history.step])
        self._reserved_seconds = 2.0  # for the final validation and for saving the model
        self._last_step_seconds = 0.0
        self._logged_errors: set[str] = set()

    def train(self, output_directory: Path, report_progress: ProgressCallback) -> None:
        module, history = self.module, self.state.history
        sampler = module.create_sampler(module.training_images, self.rng, True)
        self._fill_caches(sampler, report_progress)
        stage = f"Training {module.name}"
        report_progress(stage, min(self._compute_progress(), 1))
        if history.validation_curve:
            module.restore_state(self.state.ema_model, self.validation_cache)
        else:
            self._validate()
        self._extend_time_limit()

        last_checkpoint_time = time.monotonic()
        while (progress := self._compute_progress()) < 1:
            self._run_step(sampler, progress)
            report_progress(stage, progress)
            is_validation_due = progress * VALIDATION_COUNT >= len(history.validation_curve)
            if is_validation_due and self._validate() >= EARLY_STOPPING_PATIENCE and progress > 0.5:
                logger.info("Stopping early: the last %d validations were below the best.", EARLY_STOPPING_PATIENCE)
                break
            if self.rank == 0 and time.monotonic() > last_checkpoint_time + CHECKPOINT_INTERVAL_SECONDS:
                last_checkpoint_time = time.monotonic()
                history.elapsed_seconds = last_checkpoint_time - self.start_time - self._extension_seconds
                self.state.save(self.checkpoint_path)

        last_validated_step, _ = history.validation_curve[-1]
        if last_validated_step < history.step:
            self._validate()
        if self.rank == 0:
            self._save_best_model(output_directory)
        report_progress(stage, 1)
        for cache in (self.validation_cache, self.training_cache):
            shutil.rmtree(cache.directory)

    def _extend_time_limit(self) -> None:
        """After setup, extend the time limit if too little of it is left for training steps."""
        if self.time_limit_minutes:
            earlier_seconds = self.state.history.elapsed_seconds  # before the run was interrupted
            overhead_seconds = time.monotonic() - self.start_time - earlier_seconds + self._reserved_seconds
            available_seconds = max(60 * self.time_limit_minutes - earlier_seconds, 0)
            self._extension_seconds = max(overhead_seconds - _MAX_OVERHEAD_FRACTION * available_seconds, 0)

    def _fill_caches(self, training_sampler: Callable[[], Any], report_progress: ProgressCallback) -> None:
        """Fill the validation cache, and add one batch to the training cache."""
        validation_rng = np.random.default_rng([self.module.config.seed, len(self.validation_cache)])
        validation_sampler = self.module.create_sampler(self.module.validation_images, validation_rng, False)
        fills = [
            (self.validation_cache, validation_sampler, self.validation_cache.capacity),
            (self.training_cache, training_sampler, min(BATCH_SIZE, self.training_cache.capacity)),
        ]
        total_count = sum(target_count for _, _, target_count in fills)
        for cache, sampler, target_count in fills:
            while len(cache) < target_count:
                cached_count = len(self.validation_cache) + len(self.training_cache)
                report_progress(f"Caching samples for {self.module.name}", min(cached_count / total_count, 1))
                cache.add(self._draw_sample(sampler))

    def _run_step(self, sampler: Callable[[], Any], progress: float) -> None:
        step_start_time = time.monotonic()
        step, samples_per_step = self.state.history.step, self.module.new_samples_per_step
        for _ in range(math.ceil((step + 1) * samples_per_step) - math.ceil(step * samples_per_step)):
            self.training_cache.add(self._draw_sample(sampler))
        self.state.run_step(
            lambda network: self.module.compute_batch_loss(network, self.training_cache, self.rng), progress
        )
        self._last_step_seconds = time.monotonic() - step_start_time

    def _draw_sample(self, sampler: Callable[[], Any]) -> Any:
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            try:
                if sample := sampler():
                    return sample
            except InputError as error:
                if str(error) not in self._logged_errors:
                    self._logged_errors.add(str(error))
                    logger.warning("Skipping an image: %s", error)
        raise InputError(
            f"No readable image with an object of at least 6 pixels was found in {_MAX_SAMPLING_ATTEMPTS} attempts."
        )

    @torch.no_grad()
    def _validate(self) -> int:
        """Validate the moving average, and return the number of consecutive validations below the best."""
        validation_start_time = time.monotonic()
        score = self._broadcast_value(self.module.validate(self.state.ema_model, self.validation_cache))
        self._reserved_seconds = 3 + 2 * (time.monotonic() - validation_start_time)
        if self.rank == 0:
            logger.info("Step %d: validation %s %.4f", self.state.history.step, self.module.metric_name, score)
        standard_error = self.module.metric_std / len(self.validation_cache) ** 0.5
        return self.state.record_validation(score, standard_error)

    def _save_best_model(self, output_directory: Path) -> None:
        module, best_model = self.module, self.state.best_model
        training_metadata = {
            "images": len(module.training_images),
            "objects": module.instance_count,
            "seed": module.config.seed,
            "minutes": round((time.monotonic() - self.start_time) / 60, 1),
            f"validation_{module.metric_name}": self.state.history.validation_curve,
        }
        state_dict = to_numpy_state_dict(best_model)
        save_checkpoint(output_directory, state_dict, training_metadata, baseline_config=module.config.baseline_config)

    def _compute_progress(self) -> float:
        """Return the used fraction of the step limit or of the time limit, whichever is larger."""
        step_fraction = self.state.history.step / self.max_steps if self.max_steps else 0
        end_time_after_next_step = time.monotonic() + self._last_step_seconds + self._reserved_seconds
        time_fraction = 0.0
        if self.time_limit_minutes:
            used_seconds = end_time_after_next_step - self.start_time - self._extension_seconds
            time_fraction = min(
                used_seconds / (60 * self.time_limit_minutes), self.state.history.step / self.module.config.min_steps
            )
        return self._broadcast_value(max(step_fraction, time_fraction))

    def _broadcast_value(self, value: float) -> float:
        """Return the value of rank 0, so that all processes validate and stop at the same step."""
        if _get_world_size() == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        distributed.broadcast(tensor, 0)
        return tensor.item()
