"""An on-disk ring buffer of training samples and their encoder features."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from safetensors.torch import load, save

from ml_backend.engines.base import InferenceFunction
from ml_backend.engines.pytorch import has_bf16
from ml_backend.utils.files import write_atomic

_FEATURE_NAMES = ("image_embedding", "features_stride8", "features_stride4")
SampleT = TypeVar("SampleT", bound=Any)
"""A dataclass of arrays and scalars. Its `pixels` field is the encoder input: uint8 RGB of shape (H, W, 3)."""


@dataclass
class EncodedSample(Generic[SampleT]):
    sample: SampleT
    features: list[torch.Tensor]
    """bfloat16 feature maps of shape (H, W, C), lowest resolution first. Empty if the cache has no encoder."""


class FeatureCache(Generic[SampleT]):
    """Holds up to `capacity` samples; further samples replace the oldest. Existing files in `directory` are reused."""

    def __init__(
        self, sample_type: type[SampleT], directory: Path, encoder: InferenceFunction | None, capacity: float
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.capacity = max(1, int(capacity))
        self._sample_type = sample_type
        self._encoder = encoder
        self._added_count = len(list(directory.glob("*.safetensors")))

    def __len__(self) -> int:
        return min(self._added_count, self.capacity)

    def add(self, sample: SampleT) -> None:
        tensors = {name: torch.from_numpy(np.array(value)) for name, value in vars(sample).items()}
        if self._encoder:
            for name, feature_batch in zip(_FEATURE_NAMES, self._encoder(sample.pixels[None]), strict=False):
                tensors[name] = torch.from_numpy(np.asarray(feature_batch[0])).bfloat16()
        write_atomic(self._get_path(self._added_count % self.capacity), save(tensors))
        self._added_count += 1

    def __getitem__(self, index: int) -> EncodedSample[SampleT]:
        tensors = load(self._get_path(index).read_bytes())
        features = [tensors.pop(name) for name in _FEATURE_NAMES if self._encoder]
        # Indexing with () converts a 0-dimensional array to a scalar, and leaves other arrays unchanged.
        sample = self._sample_type(**{name: tensor.numpy()[()] for name, tensor in tensors.items()})
        return EncodedSample(sample, features)

    def _get_path(self, index: int) -> Path:
        return self.directory / f"{index}.safetensors"


def stack_features(samples: list[EncodedSample[SampleT]], device: torch.device) -> list[torch.Tensor]:
    """Return one (B, H, W, C) tensor per feature level: bfloat16 if `device` supports it, otherwise float32."""
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    levels = zip(*(sample.features for sample in samples), strict=True)
    return [torch.stack(level).to(device, dtype) for level in levels]
