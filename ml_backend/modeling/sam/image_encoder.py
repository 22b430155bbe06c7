"""The frozen SAM 2.1 image encoder. It is the most expensive network, and runs once per crop."""

from typing import Any

import torch
from torch import Tensor, nn

from ml_backend.modeling.layers import NormalizeImage
from ml_backend.modeling.sam.hiera import Hiera, TokensToFeatureMap
from ml_backend.structures.constants import IMAGE_SIZE


class ImageEncoder(nn.Module):
    """The backbone and neck of a `transformers.Sam2Model` of any size, for any input resolution."""

    def __init__(self, sam: Any) -> None:
        super().__init__()
        self.backbone = sam.vision_encoder.backbone
        self.no_memory_embedding = sam.no_memory_embedding
        conv_stride32, conv_stride16, conv_stride8, conv_stride4 = sam.vision_encoder.neck.convs
        self.lateral_stride32 = _fuse_pointwise_convs(conv_stride32)
        self.lateral_stride16 = _fuse_pointwise_convs(conv_stride16)
        self.lateral_stride8 = _fuse_pointwise_convs(conv_stride8, sam.mask_decoder.conv_s1)
        self.lateral_stride4 = _fuse_pointwise_convs(conv_stride4, sam.mask_decoder.conv_s0)
        self.normalize = NormalizeImage()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Encode uint8 RGB images of shape (B, S, S, 3).

        Returns:
            image_embedding: (B, S/16, S/16, 256).
            features_stride8: (B, S/8, S/8, 64).
            features_stride4: (B, S/4, S/4, 32).
        """
        stride4, stride8, stride16, stride32 = self.backbone(self.normalize(pixels)).intermediate_hidden_states
        top_down = nn.functional.interpolate(self.lateral_stride32(stride32).permute(0, 3, 1, 2), scale_factor=2.0)
        image_embedding = self.lateral_stride16(stride16) + top_down.permute(0, 2, 3, 1) + self.no_memory_embedding
        return image_embedding, self.lateral_stride8(stride8), self.lateral_stride4(stride4)


class CropEncoder(ImageEncoder):
    """A faster equivalent of `ImageEncoder`, for Hiera-tiny and inputs of `image_size` pixels only."""

    def __init__(self, sam: Any, image_size: int = IMAGE_SIZE) -> None:
        super().__init__(sam)
        self.backbone = Hiera(self.backbone, image_size)
        self.to_feature_maps = nn.ModuleList(TokensToFeatureMap(image_size, stage_index) for stage_index in (2, 1, 0))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        stride4, stride8, stride16, stride32 = self.backbone(self.normalize(pixels))
        # In Z-order, 2x nearest-neighbor upsampling is a broadcast over groups of four consecutive tokens.
        fused = self.lateral_stride16(stride16).unflatten(1, (-1, 4)) + self.lateral_stride32(stride32)[:, :, None]
        image_embedding = fused.flatten(1, 2) + self.no_memory_embedding
        levels = (image_embedding, self.lateral_stride8(stride8), self.lateral_stride4(stride4))
        return tuple(to_map(tokens) for to_map, tokens in zip(self.to_feature_maps, levels, strict=True))


@torch.no_grad()
def _fuse_pointwise_convs(first_conv: Any, *following_convs: Any) -> nn.Linear:
    """Fuse a chain of 1x1 convolutions into one linear layer, which avoids the wide intermediate feature maps."""
    weight, bias = first_conv.weight.flatten(1), first_conv.bias
    for conv in following_convs:
        matrix = conv.weight.flatten(1)
        weight, bias = matrix @ weight, matrix @ bias + conv.bias
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer
