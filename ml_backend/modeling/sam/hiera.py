"""Hiera-tiny with a token order that needs no window partitioning.

The stride-4 grid consists of large windows of 224 px, each of 7 x 7 small windows of 8 x 8 tokens. Tokens within a
small window are in Z-order. Every attention window is therefore a contiguous range of tokens, and 2 x 2 pooling reduces
four consecutive tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

_LARGE_WINDOW_PIXELS = 224


class Hiera(nn.Module):
    """Computes the outputs of a `transformers.Sam2HieraDetModel` for inputs of `image_size` pixels."""

    def __init__(self, backbone: Any, image_size: int) -> None:
        super().__init__()
        self.patch_embedding = backbone.patch_embed.projection
        self.token_order = nn.Buffer(_compute_token_order(image_size, stage_index=0))
        position_embedding = backbone._get_pos_embed((image_size // 4, image_size // 4)).detach().flatten(1, 2)
        self.position_embedding = nn.Buffer(position_embedding[:, self.token_order])
        self.blocks = nn.ModuleList(map(_HieraBlock, backbone.blocks))
        self.stage_ends = backbone.stage_ends

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map normalized images (B, 3, image_size, image_size) to the tokens (B, N, C) of each of the four stages."""
        patches = self.patch_embedding(images).permute(0, 2, 3, 1).flatten(1, 2)
        tokens = patches.index_select(1, self.token_order) + self.position_embedding
        stage_outputs = []
        for block_index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if block_index in self.stage_ends:
                stage_outputs.append(tokens)
        return stage_outputs


class TokensToFeatureMap(nn.Module):
    """Reorder the tokens (B, N, C) of one stage into a feature map (B, H, W, C)."""

    def __init__(self, image_size: int, stage_index: int) -> None:
        super().__init__()
        self.inverse_order = nn.Buffer(_compute_token_order(image_size, stage_index).argsort())
        self.grid_size = image_size // 4 >> stage_index

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(1, self.inverse_order).unflatten(1, (self.grid_size, self.grid_size))


class _HieraBlock(nn.Module):
    """The names of the linear layers are the keys of encoder_ranges.safetensors."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        attention = block.attn
        self.head_count = attention.num_attention_heads
        self.tokens_per_window = block.window_size**2  # 0 for global attention
        self.norm1, self.norm2 = block.layer_norm1, block.layer_norm2
        self.shortcut_proj = block.proj if block.query_stride else None
        self.query, self.key, self.value = (nn.Linear(attention.dim, attention.dim_out) for _ in range(3))
        for name, tensor in attention.qkv.state_dict().items():
            for layer, chunk in zip((self.query, self.key, self.value), tensor.chunk(3), strict=True):
                getattr(layer, name).data = chunk.clone()
        self.out = attention.proj
        self.mlp_in, self.mlp_out = block.mlp.proj_in, block.mlp.proj_out

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.norm1(tokens)
        window_count = len(tokens) * (tokens.shape[1] // self.tokens_per_window if self.tokens_per_window else 1)
        query = self.query(normalized)
        if self.shortcut_proj:
            tokens, query = _max_pool_tokens(self.shortcut_proj(normalized)), _max_pool_tokens(query)
        query, key, value = (
            tensor.reshape(window_count, -1, self.head_count, tensor.shape[-1] // self.head_count).transpose(1, 2)
            for tensor in (query, self.key(normalized), self.value(normalized))
        )
        attended = scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(tokens.shape)
        tokens = tokens + self.out(attended)
        return tokens + self.mlp_out(gelu(self.mlp_in(self.norm2(tokens))))


def _max_pool_tokens(tokens: Tensor) -> Tensor:
    return tokens.unflatten(1, (-1, 4)).amax(2)


def _compute_token_order(image_size: int, stage_index: int) -> Tensor:
    """Return the row-major grid index of each token of a stage, as an int64 tensor (N,)."""
    axis_factors = (image_size // _LARGE_WINDOW_PIXELS, 7, *[2] * (3 - stage_index))
    factor_count = len(axis_factors)
    indices = torch.arange((image_size // 4 >> stage_index) ** 2).reshape(*axis_factors, *axis_factors)
    interleaved_dims = [factor + axis * factor_count for factor in range(factor_count) for axis in (0, 1)]
    return indices.permute(interleaved_dims).flatten()
