"""The trainable part of the default architecture: the mask decoder and the point head."""

from typing import Any

import numpy as np
import torch
from torch import nn

from ml_backend.modeling.sam.mask_decoder import MaskDecoder, SamDecoder
from ml_backend.modeling.sam.point_head import PointHead


class SegmenterNetwork(nn.Module):
    def __init__(self, sam: SamDecoder) -> None:
        super().__init__()
        self.decoder = MaskDecoder(sam)
        self.head = PointHead()

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, np.ndarray]) -> "SegmenterNetwork":
        tensors = {name: torch.tensor(array) for name, array in state_dict.items()}
        sam = SamDecoder()
        sam.frequencies.copy_(tensors["decoder.sam.frequencies"])  # MaskDecoder derives a buffer from them.
        network = cls(sam)
        network.load_state_dict(tensors)
        return network

    @classmethod
    @torch.no_grad()
    def from_sam(cls, model: Any) -> "SegmenterNetwork":
        """Create an untrained network that predicts the same masks as `model`, a `transformers.Sam2Model`."""
        sam = SamDecoder()
        _copy_prompt_encoder(model.prompt_encoder, sam)
        _copy_mask_decoder(model.mask_decoder, sam)
        return cls(sam)


def _copy_prompt_encoder(source: Any, target: SamDecoder) -> None:
    negative, positive, box_start, box_end = source.point_embed.weight
    on_boundary = (negative + positive) / 2  # for extreme and contour clicks, which SAM does not have
    no_point = source.not_a_point_embed.weight[0]
    embeddings = [on_boundary, on_boundary, positive, negative, box_start, box_end, no_point, no_point]
    target.token_type_embedding.weight.copy_(torch.stack(embeddings))
    target.frequencies.copy_(source.shared_embedding.positional_embedding)
    target.no_mask.copy_(source.no_mask_embed.weight[0])


def _copy_mask_decoder(source: Any, target: SamDecoder) -> None:
    output_tokens = (source.obj_score_token, source.iou_token, source.mask_tokens)
    target.output_tokens.copy_(torch.cat([token.weight for token in output_tokens]))

    attention_pairs = [(target.final_attn_token_to_image, source.transformer.final_attn_token_to_image)]
    layer_pairs: list[tuple[Any, Any]] = [
        (target.final_norm, source.transformer.layer_norm_final_attn),
        (target.upscale_norm, source.upscale_layer_norm),
    ]
    mlp = source.output_hypernetworks_mlps[0]
    layer_pairs += zip(target.hypernetwork[::2], (mlp.proj_in, mlp.layers[0], mlp.proj_out), strict=True)
    block: Any
    for block, source_block in zip(target.blocks, source.transformer.layers, strict=True):
        attention_pairs += [
            (block.self_attn, source_block.self_attn),
            (block.cross_attn_token_to_image, source_block.cross_attn_token_to_image),
            (block.cross_attn_image_to_token, source_block.cross_attn_image_to_token),
        ]
        layer_pairs += [(block.mlp[0], source_block.mlp.proj_in), (block.mlp[2], source_block.mlp.proj_out)]
        layer_pairs += [
            (norm, getattr(source_block, f"layer_norm{index}")) for index, norm in enumerate(block.norms, 1)
        ]
    for attention, source_attn in attention_pairs:
        projections = (source_attn.q_proj, source_attn.k_proj, source_attn.v_proj, source_attn.o_proj)
        layer_pairs += zip(attention.children(), projections, strict=True)
    for layer, source_layer in layer_pairs:
        layer.load_state_dict(source_layer.state_dict())

    # A 2x2 transposed convolution with stride 2 equals a linear layer followed by a pixel shuffle.
    for linear, transposed_conv in (
        (target.upscale_stride8, source.upscale_conv1),
        (target.upscale_stride4, source.upscale_conv2),
    ):
        linear.weight.copy_(transposed_conv.weight.permute(2, 3, 1, 0).flatten(0, 2))
        linear.bias.copy_(transposed_conv.bias.repeat(4))
