"""The network, its moving average and the optimizer, and the checkpoint from which a run resumes."""

import copy
import io
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ml_backend.utils.files import write_atomic

_MAX_GRADIENT_NORM = 1.0
_MIN_EMA_UPDATE_WEIGHT = 0.003
_EMA_WARMUP_STEPS = 8


@dataclass
class TrainingHistory:
    step: int = 0
    elapsed_seconds: float = 0.0
    validation_curve: list[tuple[int, float]] = field(default_factory=list)
    """(step, validation metric) pairs."""


class _LossModule(nn.Module):
    """Makes a loss computation one `forward` call, which DistributedDataParallel needs. Losses call submodules."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, compute_loss: Callable[[nn.Module], Tensor]) -> Tensor:
        return compute_loss(self.network)


class TrainingState:
    def __init__(
        self,
        network: nn.Module,
        pretrained_parameters: Iterable[nn.Parameter],
        learning_rates: tuple[float, float],
        warmup_steps: int,
    ) -> None:
        """`learning_rates` are the peak rates of `pretrained_parameters` and of all other parameters."""
        self.network = network.train()
        self._averaged_model = AveragedModel(network, multi_avg_fn=_update_moving_average, use_buffers=True)
        self._averaged_model.update_parameters(network)  # the initial weights are the first term of the average
        self.ema_model = self._averaged_model.module.eval().requires_grad_(False)
        """The exponential moving average of the weights, which is validated and saved."""
        self.best_model = copy.deepcopy(self.ema_model)
        self.history = TrainingHistory()
        self._warmup_steps = warmup_steps
        self._loss_module: nn.Module = _LossModule(network)
        if distributed.is_initialized():
            # A batch can leave parameters unused, such as the point head's if no label has enough resolution.
            self._loss_module = DistributedDataParallel(self._loss_module, find_unused_parameters=True)
        pretrained = set(pretrained_parameters)
        parameter_groups = [
            {
                "params": [
                    parameter for parameter in network.parameters() if (parameter in pretrained) == is_pretrained
                ],
                "peak_lr": peak_lr,
            }
            for is_pretrained, peak_lr in zip((True, False), learning_rates, strict=True)
        ]
        self.optimizer = torch.optim.AdamW(parameter_groups, betas=(0.9, 0.99), weight_decay=0.01, fused=True)

    def run_step(self, compute_loss: Callable[[nn.Module], Tensor], progress: float) -> None:
        """Take one optimizer step, unless a gradient is not finite, and update the moving average.

        Args:
            compute_loss: Takes `network`, and returns the scalar loss of one batch.
            progress: Completed fraction of the run. The learning rate decays linearly from 0.3 on, to 2% of its peak.
        """
        self.history.step += 1
        lr_factor = min(self.history.step / self._warmup_steps, 1, 1.4 * (1 - progress) + 0.02)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self.optimizer.zero_grad()
        self._loss_module(compute_loss).backward()
        if nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM, foreach=True).isfinite():
            self.optimizer.step()
        self._averaged_model.update_parameters(self.network)

    def record_validation(self, score: float, tolerance: float) -> int:
        """Copy `ema_model` to `best_model` if `score` is within `tolerance` of the best score.

        Returns:
            The number of consecutive validations, ending with this one, that were below that range.
        """
        self.history.validation_curve.append((self.history.step, round(score, 5)))
        scores = [score for _, score in self.history.validation_curve]
        is_near_best = [score >= max(scores) - tolerance for score in scores]
        if is_near_best[-1]:
            self.best_model.load_state_dict(self.ema_model.state_dict())
        return is_near_best[::-1].index(True)

    def save(self, path: Path) -> None:
        state_dicts = {name: stateful.state_dict() for name, stateful in self._get_stateful_objects().items()}
        buffer = io.BytesIO()
        torch.save(state_dicts | asdict(self.history), buffer)
        write_atomic(path, buffer.getvalue())

    def restore(self, path: Path) -> None:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        for name, stateful in self._get_stateful_objects().items():
            stateful.load_state_dict(checkpoint.pop(name))
        self.history = TrainingHistory(**checkpoint)

    def _get_stateful_objects(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        return {
            "network": self.network,
            "averaged_model": self._averaged_model,
            "best_model": self.best_model,
            "optimizer": self.optimizer,
        }


def _update_moving_average(averages: Any, values: Any, step: Tensor | int) -> None:
    """Update `averages` in place, with a decay that starts low so that short runs also move the average."""
    update_weight = max(_MIN_EMA_UPDATE_WEIGHT, _EMA_WARMUP_STEPS / (int(step) + _EMA_WARMUP_STEPS))
    get_ema_multi_avg_fn(decay=1 - update_weight)(averages, values, step)


def to_numpy_state_dict(network: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy(order="C") for name, tensor in network.state_dict().items()}
