"""SAM 2.1's original mask decoder, for a batch of prompts on one image embedding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad

from ml_backend.modeling.layers import pixel_unshuffle_nhwc
from ml_backend.modeling.sam.network import SegmenterNetwork
from ml_backend.structures.constants import FEATURE_SHAPES, IMAGE_SIZE
from ml_backend.transforms.prompt_encoding import TokenType

_GRID_SIZE = FEATURE_SHAPES[0][0]


class ProposalDecoder(nn.Module):
    def __init__(self, sam: Any) -> None:
        """Take the weights from a `transformers.Sam2Model`."""
        super().__init__()
        decoder = SegmenterNetwork.from_sam(sam).decoder
        self.sam = decoder.sam
        self.image_positions = nn.Buffer(decoder.grids[str(IMAGE_SIZE)].get_buffer("image_positions").clone())
        self.hypernetworks = sam.mask_decoder.output_hypernetworks_mlps
        self.iou_head = sam.mask_decoder.iou_prediction_head

    def forward(
        self,
        image_embedding: Tensor,
        features_stride8: Tensor,
        features_stride4: Tensor,
        token_positions: Tensor,
        token_types: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Decode B prompts. The image features have batch size 1, so the first block projects them only once.

        Args:
            token_positions: (B, T, 256) positional encodings.
            token_types: (B, T) values of `ClickType` and `TokenType`.

        Returns:
            logits: (B, 4, 112, 112). Index 0 is SAM's single-mask output, and 1 to 3 are its multimask outputs.
            iou_predictions: (B, 4).
            mask_tokens: (B, 4, 256).
        """
        sam, batch_size = self.sam, len(token_positions)
        output_tokens = sam.output_tokens.expand(batch_size, -1, -1)
        output_count = output_tokens.shape[1]
        prompt_tokens = torch.cat([output_tokens, token_positions + sam.token_type_embedding(token_types)], 1)
        padding_bias = pad((token_types == TokenType.PADDING.value) * -1e4, (output_count, 0))[:, None, None]
        tokens, image_tokens = prompt_tokens, (image_embedding + sam.no_mask).flatten(1, 2)
        for block in sam.blocks:
            tokens, image_tokens = block(tokens, image_tokens, prompt_tokens, self.image_positions, padding_bias)
        tokens, prompt_tokens = tokens[:, 1:output_count], prompt_tokens[:, 1:output_count]
        attended = sam.final_attn_token_to_image(
            tokens + prompt_tokens, image_tokens + self.image_positions, image_tokens
        )
        tokens = sam.final_norm(tokens + attended)
        iou_token, mask_tokens = tokens[:, 0], tokens[:, 1:]

        # The upscaled features stay in quadtree order. Only the 4 channels of logits are shuffled into rows.
        skip_stride8 = pixel_unshuffle_nhwc(features_stride8, 2).flatten(1, 2)
        skip_stride4 = pixel_unshuffle_nhwc(pixel_unshuffle_nhwc(features_stride4, 2), 2).reshape(1, -1, 4 * 32)
        features = gelu(
            sam.upscale_norm((sam.upscale_stride8(image_tokens) + skip_stride8).reshape(batch_size, -1, 64))
        )
        features = gelu(sam.upscale_stride4(features) + skip_stride4).reshape(batch_size, -1, 32)
        filters = torch.stack([network(mask_tokens[:, index]) for index, network in enumerate(self.hypernetworks)], 1)
        logits = (filters @ features.transpose(1, 2)).reshape(-1, _GRID_SIZE, _GRID_SIZE, 2, 2, 2, 2)
        logits = logits.permute(0, 1, 3, 5, 2, 4, 6).reshape(batch_size, -1, 4 * _GRID_SIZE, 4 * _GRID_SIZE)
        return logits, self.iou_head(iou_token), mask_tokens
