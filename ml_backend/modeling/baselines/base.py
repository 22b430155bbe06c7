"""The interface of the baseline networks."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from shapely import Geometry
from torch import Tensor, nn

from ml_backend.errors import WeightsError
from ml_backend.modeling.baselines.config import ARCHITECTURES, BaselineConfig, BaselineInput
from ml_backend.modeling.layers import NormalizeImage

_CLICK_GAIN = 3  # The peak of a click is then about as large as the brightest normalized pixel.


class BaselineNetwork(nn.Module, ABC):
    """Parameters that start from pretrained weights have `backbone` in their names."""

    def __init__(self, config: BaselineConfig) -> None:
        super().__init__()
        self.config = config
        self.normalize = NormalizeImage()

    @property
    def device(self) -> torch.device:
        return self.normalize.mean.device

    @property
    def input_channel_count(self) -> int:
        return 3 + len(self.config.click_channels)

    @abstractmethod
    def load_pretrained_weights(self, checkpoint_path: Path | None) -> None:
        """Load the weights that training starts from: ImageNet's, or those in `checkpoint_path` if supported."""

    @abstractmethod
    def predict_shape(self, sample: BaselineInput) -> tuple[Geometry, float]:
        """Return a valid geometry in image coordinates, and a confidence in [0, 1]."""

    def load_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Load the state dict of a checkpoint."""
        # Reuse the dict for its module version metadata. Without it, detectron2 warns about outdated weights.
        state_dict = self.state_dict()
        state_dict.clear()
        state_dict.update({name: torch.from_numpy(array) for name, array in arrays.items()})
        self.load_state_dict(state_dict)

    def stack_arrays(self, arrays: Sequence[np.ndarray]) -> Tensor:
        """Stack arrays of equal shape into a batch on the network's device."""
        return torch.from_numpy(np.stack(arrays)).to(self.device)

    def prepare_inputs(self, samples: Sequence[BaselineInput]) -> Tensor:
        """Return normalized RGB and click heatmaps as a float32 batch (B, input_channel_count, H, W)."""
        images = self.normalize(self.stack_arrays([sample.pixels for sample in samples]))
        heatmaps = _CLICK_GAIN * self.stack_arrays([sample.encode_clicks() for sample in samples]).permute(0, 3, 1, 2)
        return torch.cat([images, heatmaps], 1).contiguous(memory_format=torch.channels_last)

    def pad_input_channels(self, weight: Tensor) -> Tensor:
        """Zero-pad the weight (out_channels, C, H, W) of a first convolution to `input_channel_count` channels."""
        return nn.functional.pad(weight, (0, 0, 0, 0, 0, self.input_channel_count - weight.shape[1]))


def get_network_class(arch: str) -> type[BaselineNetwork]:
    try:
        return pkgutil.resolve_name(ARCHITECTURES[arch].network_class_path)
    except ModuleNotFoundError as error:
        if error.name != "detectron2":
            raise
        raise WeightsError(
            f"{arch} requires detectron2, which is not on PyPI. In a clone of fourclick, run "
            "`micromamba create -f environment.yml` (or `conda env create`) and use that environment, "
            "or build the Docker target `detectron2`."
        ) from error


def estimate_iou(probabilities: np.ndarray) -> float:
    """Estimate the IoU of the mask `probabilities > 0.5`, assuming that the (H, W) probabilities are calibrated."""
    mask = probabilities > 0.5
    return float(probabilities[mask].sum() / max(1, mask.sum() + probabilities[~mask].sum()))
