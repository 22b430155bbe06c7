"""The training loop. Each step takes the batch of a worker that is ready, and encodes its new crops."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ml_backend.engines.base import Engine
from ml_backend.engines.pytorch import TorchEngine
from ml_backend.inference.compiled_model import compile_encoder
from ml_backend.modeling.sam.network import SegmenterNetwork
from ml_backend.structures.constants import IMAGE_SIZE, IMAGE_SIZES, compute_feature_shapes
from training.core.state import TrainingState
from training.core.trainer import CHECKPOINT_INTERVAL_SECONDS
from training.pretraining.workers import EpisodeWorker
from training.segmenter.losses import run_episode_step

logger = logging.getLogger(__name__)
_LEARNING_RATES = (4e-5, 4e-4)
_WARMUP_STEPS = 40


class MultiscaleTrainer:
    def __init__(self, network: SegmenterNetwork, engine: Engine, workers: list[EpisodeWorker]) -> None:
        torch_engine = TorchEngine.from_engine(engine)
        network.to(torch_engine.device)
        self.state = TrainingState(network, network.decoder.sam.parameters(), _LEARNING_RATES, _WARMUP_STEPS)
        self._workers = workers
        self._encoders = {size: compile_encoder(engine, size) for size in IMAGE_SIZES}
        dtype = torch.bfloat16 if torch_engine.use_bf16 else torch.float32
        self._features = {
            (worker, size): [
                torch.zeros(len(worker.logits), *shape, dtype=dtype, device=torch_engine.device)
                for shape in compute_feature_shapes(size)
            ]
            for worker in workers
            for size in worker.batches
        }
        self._recent_ious: dict[int, list[float]] = defaultdict(list)

    def train(self, seconds: float, save_state: Callable[[TrainingState], None]) -> None:
        """Train for `seconds`. `save_state` is called periodically, and at the end."""
        start_time = checkpoint_time = time.monotonic()
        workers_by_connection: dict[Any, EpisodeWorker] = {worker.connection: worker for worker in self._workers}
        while time.monotonic() < start_time + seconds:
            for connection in wait(list(workers_by_connection)):
                self.run_step(workers_by_connection[connection], min(1, (time.monotonic() - start_time) / seconds))
            if time.monotonic() > checkpoint_time + CHECKPOINT_INTERVAL_SECONDS:
                checkpoint_time = time.monotonic()
                mean_ious = {size: round(float(np.mean(ious)), 4) for size, ious in sorted(self._recent_ious.items())}
                logger.info("Step %d: training IoU by input size %s", self.state.history.step, mean_ious)
                self._recent_ious.clear()
                save_state(self.state)
        save_state(self.state)

    def run_step(self, worker: EpisodeWorker, progress: float) -> None:
        """Wait for the next batch of `worker`, and train on it. `progress` is the completed fraction of the run."""
        size, new_indices = worker.connection.recv()
        batch, features = worker.batches[size], self._features[worker, size]
        for index in new_indices:
            for level, new_level in zip(features, self._encoders[size](batch.pixels[index, None]), strict=True):
                level[index] = torch.from_numpy(np.asarray(new_level[0]))

        def compute_loss(network: Any) -> Tensor:
            output = run_episode_step(network, batch, features)
            self._recent_ious[size] += output.ious.tolist()
            if size == IMAGE_SIZE:
                worker.logits[:] = output.logits
            return output.loss

        self.state.run_step(compute_loss, progress)
        worker.connection.send(None)
