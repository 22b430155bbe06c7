"""The trainable detector of a project: an anchor-free head on the features of the frozen image encoder."""

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, interpolate, relu

from ml_backend.modeling.layers import Conv2dNhwc, pixel_shuffle_nhwc, pixel_unshuffle_nhwc
from ml_backend.structures.constants import DETECTOR_STRIDES, FEATURE_SHAPES

_LEVEL_CHANNELS = (32, 64, 128, 128)  # for each of DETECTOR_STRIDES
_DROPOUT_RATE = 0.1
_OBJECTNESS_PRIOR_LOGIT = -4
_MAX_LOG_SIZE = 3


class _ResidualBlock(nn.Module):
    def __init__(self, channel_count: int, dilation: int = 1) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channel_count)
        self.conv = Conv2dNhwc(channel_count, channel_count, 3, padding=dilation, dilation=dilation)

    def forward(self, features: Tensor) -> Tensor:
        return features + relu(self.conv(self.norm(features)))


class DetectorHead(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        dim_stride16, dim_stride8, dim_stride4 = (shape[-1] for shape in FEATURE_SHAPES)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for dim in (dim_stride16, dim_stride8, dim_stride4))
        self.lateral_stride16 = nn.Sequential(nn.Linear(dim_stride16, 128), _ResidualBlock(128))
        self.blocks_stride32 = nn.Sequential(
            nn.Linear(4 * 128, 128), _ResidualBlock(128), _ResidualBlock(128, 2), _ResidualBlock(128, 3)
        )
        self.blocks_stride16 = nn.Sequential(_ResidualBlock(128, 2), _ResidualBlock(128))
        self.upscale_stride8 = nn.Linear(128, 4 * 64)
        self.lateral_stride8 = nn.Linear(dim_stride8 + 4 * dim_stride4, 64)
        self.blocks_stride8 = nn.Sequential(_ResidualBlock(64), _ResidualBlock(64))
        self.upscale_stride4 = nn.Linear(64, 4 * 32)
        self.lateral_stride4 = nn.Linear(dim_stride4, 32)
        self.conv_stride4 = Conv2dNhwc(32, 32, 3, padding=1)
        self.box_heads = nn.ModuleList(nn.Linear(channel_count, 5) for channel_count in _LEVEL_CHANNELS)
        self.classes = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, class_count))
        with torch.no_grad():
            for parameter in self.box_heads.parameters():
                parameter.mul_(0.1)

    def forward(
        self, image_embedding: Tensor, features_stride8: Tensor, features_stride4: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Predict at the N anchor points of all DETECTOR_STRIDES, finest first, from batches of FEATURE_SHAPES.

        Returns:
            objectness_logits: (B, N) float32.
            boxes: (B, N, 4) float32 in XYXY format, in encoder input pixels relative to the anchor point.
            class_logits: (B, M, class_count) float32, for the M anchor points of stride 16.
        """
        stride16, stride8, stride4 = (
            norm(features).to(features.dtype)
            for norm, features in zip(self.norms, (image_embedding, features_stride8, features_stride4), strict=True)
        )
        stride16 = self.lateral_stride16(dropout(stride16, _DROPOUT_RATE, self.training))
        stride32 = self.blocks_stride32(pixel_unshuffle_nhwc(stride16, 2))
        top_down = interpolate(stride32.permute(0, 3, 1, 2), scale_factor=2.0).permute(0, 2, 3, 1)
        stride16 = self.blocks_stride16(stride16 + top_down)
        stride8 = self.lateral_stride8(torch.cat([stride8, pixel_unshuffle_nhwc(stride4, 2)], -1))
        stride8 = self.blocks_stride8(stride8 + pixel_shuffle_nhwc(self.upscale_stride8(stride16)))
        stride4 = self.lateral_stride4(stride4) + pixel_shuffle_nhwc(self.upscale_stride4(stride8))
        stride4 = relu(self.conv_stride4(relu(stride4)))

        objectness_logits, boxes = [], []
        levels = (stride4, stride8, stride16, stride32)
        for stride, box_head, features in zip(DETECTOR_STRIDES, self.box_heads, levels, strict=True):
            logits, offsets, log_sizes = box_head(features).flatten(1, 2).float().split([1, 2, 2], -1)
            half_sizes = 2 * stride * log_sizes.clamp(max=_MAX_LOG_SIZE).exp()
            objectness_logits.append(logits[..., 0] + _OBJECTNESS_PRIOR_LOGIT)
            boxes.append(torch.cat([stride * offsets - half_sizes, stride * offsets + half_sizes], -1))
        return torch.cat(objectness_logits, 1), torch.cat(boxes, 1), self.classes(stride16).flatten(1, 2).float()
