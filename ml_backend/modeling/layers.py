"""Layers and functions shared by the networks. Feature maps are channels-last: (B, H, W, C)."""

from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

LayerT = TypeVar("LayerT", nn.Linear, nn.Conv2d)


class Conv2dNhwc(nn.Conv2d):
    """A convolution with channels-last input and output."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class NormalizeImage(nn.Module):
    """Convert uint8 RGB images (B, H, W, 3) to float32 (B, 3, H, W), normalized with the ImageNet statistics."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(255 * torch.tensor([0.485, 0.456, 0.406]))
        self.std = nn.Buffer(255 * torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)


def zero_init(layer: LayerT) -> LayerT:
    """Zero the parameters in place, so that a residual branch ending in `layer` starts as a no-op."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def build_mlp(*dims: int) -> nn.Sequential:
    """Build linear layers with the given feature dimensions and a ReLU between each pair."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(dims):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def pixel_shuffle_nhwc(features: Tensor) -> Tensor:
    """Rearrange (B, H, W, 4 * C) to (B, 2 * H, 2 * W, C)."""
    batch_size, height, width, _ = features.shape
    rows = features.reshape(batch_size, height, width, 2, -1)
    return rows.transpose(2, 3).reshape(batch_size, 2 * height, 2 * width, -1)


def pixel_unshuffle_nhwc(features: Tensor, factor: int) -> Tensor:
    """Rearrange (B, factor * H, factor * W, C) to (B, H, W, factor * factor * C)."""
    batch_size, height, width, channel_count = features.shape
    rows = features.reshape(batch_size, height // factor, factor, width // factor, factor * channel_count)
    return rows.transpose(2, 3).flatten(3)
