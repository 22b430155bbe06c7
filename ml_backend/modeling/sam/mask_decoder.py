"""SAM's mask decoder, extended with dense prompt channels and a refinement stage. It runs once per prompt."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, gelu, interpolate, relu

from ml_backend.modeling.layers import Conv2dNhwc, build_mlp, pixel_shuffle_nhwc, pixel_unshuffle_nhwc, zero_init
from ml_backend.modeling.sam.transformer import EMBEDDING_DIM, Attention, TwoWayBlock
from ml_backend.structures.constants import IMAGE_SIZES, POINT_FEATURE_DIM, PROMPT_MAP_STRIDE
from ml_backend.transforms.prompt_encoding import PROMPT_CHANNEL_COUNT, TokenType, compute_positional_encoding

_OUTPUT_TOKEN_COUNT = 6  # Only two are read, but SAM's weights were trained with all six.
_IOU_TOKEN_INDEX = 1
_MASK_TOKEN_INDEX = 2
_PADDING_BIAS = -1e4


class SamDecoder(nn.Module):
    """The layers that are initialized from SAM's weights, and trained at the lower learning rate."""

    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.randn(2, EMBEDDING_DIM // 2))
        self.output_tokens = nn.Parameter(torch.zeros(_OUTPUT_TOKEN_COUNT, EMBEDDING_DIM))
        self.token_type_embedding = nn.Embedding(len(TokenType) + 4, EMBEDDING_DIM)  # 4 click types
        self.no_mask = nn.Parameter(torch.zeros(EMBEDDING_DIM))
        self.blocks = nn.ModuleList([TwoWayBlock(is_first=True), TwoWayBlock(is_first=False)])
        self.final_attn_token_to_image = Attention(EMBEDDING_DIM // 2)
        self.final_norm = nn.LayerNorm(EMBEDDING_DIM)
        self.upscale_stride8 = nn.Linear(EMBEDDING_DIM, 4 * 64)
        self.upscale_norm = nn.LayerNorm(64, eps=1e-6)
        self.upscale_stride4 = nn.Linear(64, 4 * 32)
        self.hypernetwork = build_mlp(EMBEDDING_DIM, EMBEDDING_DIM, EMBEDDING_DIM, 32)


class _GridBuffers(nn.Module):
    """The constants that depend on the input size. They are not stored in checkpoints."""

    def __init__(self, image_size: int, frequencies: Tensor) -> None:
        super().__init__()
        centers = (torch.arange(image_size // 16) + 0.5) / (image_size // 16)
        grid = torch.cartesian_prod(centers, centers).flip(1).numpy()
        image_positions = torch.tensor(compute_positional_encoding(grid, frequencies.numpy()))
        self.image_positions = nn.Buffer(image_positions, persistent=False)
        # 2x bilinear upsampling as matrix products, which OpenVINO runs much faster than interpolation.
        identity = torch.eye(image_size // PROMPT_MAP_STRIDE)
        upsampling_matrix = interpolate(identity[None], scale_factor=2.0, mode="linear")[0]
        self.upsampling_matrix = nn.Buffer(upsampling_matrix, persistent=False)


class MaskDecoder(nn.Module):
    """The added branches end in zero-initialized layers, so the untrained decoder reproduces SAM's masks."""

    def __init__(self, sam: SamDecoder) -> None:
        super().__init__()
        self.sam = sam
        self.grids = nn.ModuleDict({str(size): _GridBuffers(size, sam.frequencies) for size in IMAGE_SIZES})
        self.scale_embedding = zero_init(nn.Linear(2, EMBEDDING_DIM))
        self.dense_embedding_stride16 = nn.Sequential(
            Conv2dNhwc(16 * PROMPT_CHANNEL_COUNT, 64, 3, padding=1), nn.ReLU(), zero_init(nn.Linear(64, EMBEDDING_DIM))
        )
        self.dense_embedding_stride8 = zero_init(nn.Linear(4 * PROMPT_CHANNEL_COUNT, 64))
        # SAM's decoder has no interaction between image tokens. This block propagates a correction to its neighbors.
        self.context_block = nn.Sequential(
            nn.Linear(EMBEDDING_DIM, 64),
            nn.ReLU(),
            Conv2dNhwc(64, 64, 3, padding=1),
            nn.ReLU(),
            Conv2dNhwc(64, 64, 3, padding=2, dilation=2),
            nn.ReLU(),
            zero_init(nn.Linear(64, EMBEDDING_DIM)),
        )
        self.refine_feature_proj = nn.Linear(32, 32)
        self.refine_prompt_proj = nn.Linear(PROMPT_CHANNEL_COUNT + 2, 32, bias=False)
        self.refine_pixel_proj = nn.Linear(4 * 4 * 3, 32, bias=False)
        self.refine_convs = nn.ModuleList(
            nn.Conv2d(32, 32, 3, padding=dilation, dilation=dilation) for dilation in (1, 2)
        )
        self.refine_output = nn.Linear(32, 4 + POINT_FEATURE_DIM)  # 2 x 2 logit residuals, then the point features
        with torch.no_grad():
            self.refine_output.weight[:4] = self.refine_output.bias[:4] = 0
        self.iou_head = build_mlp(EMBEDDING_DIM + 4, 64, 1)

    def forward(
        self,
        image_embedding: Tensor,
        features_stride8: Tensor,
        features_stride4: Tensor,
        pixels: Tensor,
        dense_prompts: Tensor,
        token_positions: Tensor,
        token_types: Tensor,
        crop_scale: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Predict one mask per crop. Below, 4S is one of IMAGE_SIZES, and all maps cover the crop.

        Args:
            image_embedding: (B, S/4, S/4, 256), from the image encoder.
            features_stride8: (B, S/2, S/2, 64).
            features_stride4: (B, S, S, 32).
            pixels: (B, 4S, 4S, 3) uint8 RGB input of the image encoder.
            dense_prompts: (B, S, S, PROMPT_CHANNEL_COUNT). This and the rest come from `encode_prompts`.
            token_positions: (B, N, 256) positional encodings of the prompt tokens.
            token_types: (B, N) integer token types.
            crop_scale: (B, 2) logarithmic magnification of the crop on each axis.

        Returns:
            logits: (B, 2S, 2S) float32.
            iou_prediction: (B,) float32.
            point_features: (B, S, S, POINT_FEATURE_DIM), for the point head.
        """
        sam, grid = self.sam, self.grids[str(pixels.shape[1])]
        assert isinstance(grid, _GridBuffers)
        dense_prompts = dense_prompts.to(image_embedding.dtype)
        output_tokens = sam.output_tokens + self.scale_embedding(crop_scale)[:, None]
        input_tokens = torch.cat([output_tokens, token_positions + sam.token_type_embedding(token_types)], 1)
        is_padding = token_types == TokenType.PADDING.value
        padding_bias = nn.functional.pad(is_padding * _PADDING_BIAS, (_OUTPUT_TOKEN_COUNT, 0))[:, None, None]
        dense_embedding = self.dense_embedding_stride16(pixel_unshuffle_nhwc(dense_prompts, 4))
        dense_embedding = dense_embedding + sam.no_mask.to(image_embedding.dtype)

        tokens, image_tokens = input_tokens, (image_embedding + dense_embedding).flatten(1, 2)
        for block in sam.blocks:
            tokens, image_tokens = block(tokens, image_tokens, input_tokens, grid.image_positions, padding_bias)
        tokens, input_tokens = tokens[:, : _MASK_TOKEN_INDEX + 1], input_tokens[:, : _MASK_TOKEN_INDEX + 1]
        image_keys = image_tokens + grid.image_positions.to(image_tokens.dtype)
        tokens = sam.final_norm(tokens + sam.final_attn_token_to_image(tokens + input_tokens, image_keys, image_tokens))

        features = image_tokens.unflatten(1, image_embedding.shape[1:3])
        features = pixel_shuffle_nhwc(sam.upscale_stride8(features + self.context_block(features))) + features_stride8
        features = features + self.dense_embedding_stride8(pixel_unshuffle_nhwc(dense_prompts, 2))
        features = gelu(sam.upscale_norm(features))
        features = gelu(pixel_shuffle_nhwc(sam.upscale_stride4(features)) + features_stride4)
        coarse_logits = features.flatten(1, 2) @ sam.hypernetwork(tokens[:, _MASK_TOKEN_INDEX])[..., None]
        coarse_logits = coarse_logits.unflatten(1, features.shape[1:3])

        logits, point_features = self._refine_logits(coarse_logits, features, dense_prompts, pixels, grid)
        return logits, self._predict_iou(tokens[:, _IOU_TOKEN_INDEX], logits.detach(), crop_scale), point_features

    def _refine_logits(
        self, coarse_logits: Tensor, features: Tensor, dense_prompts: Tensor, pixels: Tensor, grid: _GridBuffers
    ) -> tuple[Tensor, Tensor]:
        """Upsample the logits 2x, and add a residual predicted from the pixels and the exact prompt locations."""
        guidance = torch.cat([2 * dense_prompts, torch.tanh(coarse_logits / 2), torch.tanh(coarse_logits / 8)], -1)
        patches = pixel_unshuffle_nhwc(pixels, 4).to(features.dtype) / 64 - 2
        hidden = self.refine_feature_proj(features) + self.refine_prompt_proj(guidance)
        hidden = relu(hidden + self.refine_pixel_proj(patches)).permute(0, 3, 1, 2)
        for conv in self.refine_convs:
            hidden = hidden + relu(conv(hidden))
        outputs = conv2d(hidden, self.refine_output.weight[..., None, None], self.refine_output.bias)
        residual, point_features = outputs.permute(0, 2, 3, 1).split([4, POINT_FEATURE_DIM], -1)
        upsampled_logits = grid.upsampling_matrix.T @ coarse_logits.squeeze(-1) @ grid.upsampling_matrix
        return upsampled_logits.float() + 2 * pixel_shuffle_nhwc(residual).squeeze(-1), point_features

    def _predict_iou(self, iou_token: Tensor, logits: Tensor, crop_scale: Tensor) -> Tensor:
        probabilities = logits[:, ::2, ::2].sigmoid()
        area = probabilities.mean((1, 2)) + 1e-5
        uncertain_area = torch.minimum(probabilities, 1 - probabilities).mean((1, 2)) + 1e-5
        mask_statistics = torch.stack([(uncertain_area / area).log() + 3, area.log() / 2 + 1], 1)
        iou_logit = self.iou_head(torch.cat([iou_token / 4, mask_statistics, crop_scale], 1))
        return (iou_logit.float().squeeze(1) + 1.5).sigmoid()
