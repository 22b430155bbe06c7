"""The interface between the training loop and a trainable network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic

import numpy as np
import torch
from torch import Tensor, nn

from ml_backend.engines import create_engine
from ml_backend.engines.base import InferenceFunction
from ml_backend.inference.compiled_model import compile_encoder
from ml_backend.modeling.checkpoint import Component
from training.core.config import BATCH_SIZE, TrainingConfig
from training.core.feature_cache import FeatureCache, SampleT
from training.datasets.splits import split_train_validation
from training.datasets.structures import ImageRecord


class TrainingModule(ABC, Generic[SampleT]):
    """Defines the data, network, loss and validation metric of one model component."""

    component: Component
    name: str
    """Shown in progress messages."""
    metric_name: str
    """The metric that `validate` returns. Higher is better."""
    metric_std: float
    """Standard deviation of the metric on one sample. Later weights within one standard error of the best are kept."""
    sample_type: type[SampleT]
    learning_rates: tuple[float, float]
    """Peak learning rates of the pretrained parameters and of the randomly initialized parameters."""
    pretrained_name_pattern: str | None = None
    """The attribute name of the pretrained submodule, or a substring of it. See `get_pretrained_parameters`."""
    default_steps: int
    warmup_steps = 60
    new_samples_per_step = 0.5
    """Samples that are added to the training cache per optimizer step."""
    max_sample_bytes = 3_300_000
    """Upper bound of one cache file: 1.6 MB of features, plus pixels and labels."""
    max_validation_samples = 160

    def __init__(self, image_records: list[ImageRecord], config: TrainingConfig) -> None:
        """Split `image_records` into training and validation images. The test split is never used."""
        self.config = config
        self.training_images, self.validation_images = split_train_validation(image_records)
        self.instance_count = sum(len(record.instances) for record in self.training_images)

    def create_encoder(self, device: torch.device) -> InferenceFunction | None:
        """Return the frozen encoder whose features are cached with each sample, or None to cache no features."""
        return compile_encoder(create_engine(str(device)))

    @abstractmethod
    def create_network(self) -> nn.Module: ...

    def get_pretrained_parameters(self, network: nn.Module, /) -> Iterable[nn.Parameter]:
        """Return the parameters that use `learning_rates[0]`. By default, `pretrained_name_pattern` selects them."""
        pattern = self.pretrained_name_pattern
        return [parameter for name, parameter in network.named_parameters() if pattern and pattern in name]

    @abstractmethod
    def create_sampler(
        self, image_records: list[ImageRecord], rng: np.random.Generator, augment: bool, /
    ) -> Callable[[], SampleT | None]:
        """Return a function that draws one random sample, or None if the drawn crop has no usable instance."""

    @abstractmethod
    def compute_batch_loss(
        self, network: nn.Module, cache: FeatureCache[SampleT], rng: np.random.Generator, /
    ) -> Tensor:
        """Draw one batch from `cache` and return its scalar loss."""

    @abstractmethod
    def validate(self, network: nn.Module, validation_cache: FeatureCache[SampleT], /) -> float: ...

    def restore_state(self, network: nn.Module, validation_cache: FeatureCache[SampleT], /) -> None:
        """When a run resumes, recompute any state of this module that earlier `validate` calls had set."""
        return None


def split_into_batches(sample_count: int) -> list[range]:
    return [range(start, min(start + BATCH_SIZE, sample_count)) for start in range(0, sample_count, BATCH_SIZE)]
