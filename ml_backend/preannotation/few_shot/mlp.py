"""A perceptron with one hidden layer, in NumPy, so that neither fitting nor serving imports torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace

import numpy as np

LossGradient = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps the outputs (B, output_dim) and the row indices (B,) of a batch to each row's loss gradient (B, output_dim)."""

_LEARNING_RATE = 2e-3
_OUTPUT_LEARNING_RATE_FACTOR = 4
_WEIGHT_DECAY = 0.05
_WARMUP_STEPS = 10
_MOMENTUM, _SECOND_MOMENT_DECAY = 0.9, 0.98
_DROPOUT_MASK_COUNT = 2048  # Masks are reused, because drawing them costs more than a forward pass.


@dataclass(frozen=True)
class Mlp:
    hidden_weight: np.ndarray
    hidden_bias: np.ndarray
    output_weight: np.ndarray
    output_bias: np.ndarray
    input_mean: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Map float32 (N, input_dim) to (N, output_dim)."""
        hidden = np.maximum((inputs - self.input_mean) @ self.hidden_weight + self.hidden_bias, 0)
        return hidden @ self.output_weight + self.output_bias

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, np.ndarray], prefix: str) -> "Mlp":
        return cls(*(state_dict[f"{prefix}.{field.name}"] for field in fields(cls)))

    def to_state_dict(self, prefix: str) -> dict[str, np.ndarray]:
        return {f"{prefix}.{field.name}": getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class MlpConfig:
    hidden_dim: int
    step_count: int
    batch_size: int
    input_dropout: float

    def scale_schedule(self, factor: float) -> "MlpConfig":
        """Return the configuration for more data: `factor` times the steps, with less dropout."""
        return replace(self, step_count=round(factor * self.step_count), input_dropout=self.input_dropout / factor**0.5)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def fit_mlp(
    inputs: np.ndarray,
    input_gains: np.ndarray,
    initial_output_bias: np.ndarray,
    compute_loss_gradient: LossGradient,
    config: MlpConfig,
    rng: np.random.Generator,
    sample_weights: np.ndarray | None = None,
) -> Mlp:
    """Fit with AdamW that keeps one second moment per tensor. The cost depends on `config`, and not on N.

    Args:
        inputs: (N, input_dim) of any float dtype, with N >= 1.
        input_gains: (input_dim,) factors for the centered inputs. Columns with a gain of 0 are ignored.
        initial_output_bias: (output_dim,).
        sample_weights: (N,) relative sampling probabilities. Default: uniform.
    """
    probabilities = None if sample_weights is None else sample_weights / sample_weights.sum()
    batches = rng.choice(len(inputs), (config.step_count, config.batch_size), p=probabilities)
    input_mean = inputs[batches.ravel()[:4096]].mean(0, np.float32)
    columns = np.flatnonzero(input_gains)
    used_inputs = inputs if len(columns) == inputs.shape[1] else inputs.take(columns, 1)
    used_mean, gains = input_mean[columns], input_gains[columns].astype(np.float32)
    is_kept = rng.random((_DROPOUT_MASK_COUNT, len(columns)), np.float32) >= config.input_dropout
    dropout_masks = is_kept * (gains / (1 - config.input_dropout))

    hidden_weight = rng.standard_normal((len(columns), config.hidden_dim), np.float32) * (0.5 / len(columns) ** 0.5)
    hidden_bias = np.zeros(config.hidden_dim, np.float32)
    output_weight = np.zeros((config.hidden_dim, len(initial_output_bias)), np.float32)
    output_bias = initial_output_bias.astype(np.float32)
    parameters = (hidden_weight, hidden_bias, output_weight, output_bias)
    first_moments, second_moments = [np.zeros_like(parameter) for parameter in parameters], [0.0] * len(parameters)
    for step, rows in enumerate(batches):
        offset = rng.integers(_DROPOUT_MASK_COUNT - len(rows))
        batch = (used_inputs[rows].astype(np.float32) - used_mean) * dropout_masks[offset : offset + len(rows)]
        hidden = np.maximum(batch @ hidden_weight + hidden_bias, 0)
        output_gradient = compute_loss_gradient(hidden @ output_weight + output_bias, rows).astype(np.float32)
        hidden_gradient = (output_gradient @ output_weight.T) * (hidden > 0)
        gradients = (
            batch.T @ hidden_gradient,
            hidden_gradient.sum(0),
            hidden.T @ output_gradient,
            output_gradient.sum(0),
        )
        learning_rate = _LEARNING_RATE * min(1, (step + 1) / _WARMUP_STEPS) * (1 - step / config.step_count)
        for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            first_moments[index] *= _MOMENTUM
            first_moments[index] += (1 - _MOMENTUM) * gradient
            mean_square = float(np.vdot(gradient, gradient)) / gradient.size
            second_moments[index] += (1 - _SECOND_MOMENT_DECAY) * (mean_square - second_moments[index])
            gradient_rms = (second_moments[index] / (1 - _SECOND_MOMENT_DECAY ** (step + 1))) ** 0.5
            factor = 1 if parameter is hidden_weight else _OUTPUT_LEARNING_RATE_FACTOR
            parameter *= 1 - learning_rate * _WEIGHT_DECAY
            parameter -= learning_rate * factor / (gradient_rms + 1e-7) * first_moments[index]

    full_hidden_weight = np.zeros((inputs.shape[1], config.hidden_dim), np.float32)
    full_hidden_weight[columns] = hidden_weight * gains[:, None]
    return Mlp(full_hidden_weight, hidden_bias, output_weight, output_bias, input_mean)


def compute_standardizing_gains(inputs: np.ndarray) -> np.ndarray:
    """Return (D,) inverse standard deviations of (N, D) features of one kind, shrunk toward their mean variance.

    The shrinkage keeps a column that is constant in a few examples from dominating on other images.
    """
    variances = inputs[:: len(inputs) // 2048 + 1].astype(np.float32).var(0)
    return 1 / np.sqrt((variances + variances.mean()) / 2 + 1e-4)
