"""DINOv2-small with registers, frozen. Its patch tokens distinguish categories better than SAM's embedding does."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, scaled_dot_product_attention

from ml_backend.modeling.layers import NormalizeImage

_EMBEDDING_DIM = 384
_HEAD_COUNT = 6
_LAYER_COUNT = 12
_PATCH_SIZE = 14
_PRETRAINING_GRID_SIZE = 37
_OUTPUT_LAYER_INDICES = (8, 11)  # The earlier layer localizes better, and the last one is more semantic.
_CHECKPOINT_RENAMES = {
    "encoder.layer.": "layers.",
    "attention.query": "q_proj",
    "attention.key": "k_proj",
    "attention.value": "v_proj",
    "output.dense": "o_proj",
    ".lambda1": "",
    "embeddings.patch_embeddings.projection": "patch_projection",
    "layernorm": "norm",
}


class Dinov2Encoder(nn.Module):
    def __init__(self, weights_path: Path, image_size: int) -> None:
        """Load `model.safetensors` of the Hugging Face checkpoint, for square inputs of `image_size` pixels."""
        super().__init__()
        self.grid_size = image_size // _PATCH_SIZE
        self.patch_projection = nn.Conv2d(3, _EMBEDDING_DIM, _PATCH_SIZE, _PATCH_SIZE)
        self.layers = nn.ModuleList(_TransformerLayer() for _ in range(_LAYER_COUNT))
        self.norm = nn.LayerNorm(_EMBEDDING_DIM, eps=1e-6)
        weights = {_rename_tensor(name): tensor for name, tensor in safetensors.torch.load_file(weights_path).items()}
        self.load_state_dict({name: weights[name] for name in self.state_dict()})

        positions = weights["embeddings.position_embeddings"]
        position_map = positions[:, 1:].transpose(1, 2).unflatten(2, (_PRETRAINING_GRID_SIZE, -1))
        position_map = interpolate(position_map, self.grid_size, mode="bicubic", antialias=True)
        class_token = weights["embeddings.cls_token"] + positions[:, :1]
        self.prefix_tokens = nn.Buffer(torch.cat([class_token, weights["embeddings.register_tokens"]], 1))
        self.patch_positions = nn.Buffer(position_map.flatten(2).transpose(1, 2).contiguous())
        self.normalize = NormalizeImage()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Encode uint8 RGB images (B, S, S, 3) to the patch tokens (B, S / 14, S / 14, 384) of layers 9 and 12."""
        patches = self.patch_projection(self.normalize(pixels)).flatten(2).transpose(1, 2) + self.patch_positions
        tokens, outputs = torch.cat([self.prefix_tokens.expand(len(pixels), -1, -1), patches], 1), []
        for index, layer in enumerate(self.layers):
            tokens = layer(tokens)
            if index in _OUTPUT_LAYER_INDICES:
                patch_tokens = self.norm(tokens[:, self.prefix_tokens.shape[1] :])
                outputs.append(patch_tokens.unflatten(1, (self.grid_size, self.grid_size)))
        return tuple(outputs)


class _TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        dim = _EMBEDDING_DIM
        self.norm1, self.norm2 = (nn.LayerNorm(dim, eps=1e-6) for _ in range(2))
        self.attention = nn.ModuleDict({f"{name}_proj": nn.Linear(dim, dim) for name in "qkvo"})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(dim, 4 * dim), "fc2": nn.Linear(4 * dim, dim)})
        self.layer_scale1, self.layer_scale2 = (nn.Parameter(torch.ones(dim)) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.norm1(tokens)
        query, key, value = (
            self.attention[f"{name}_proj"](normalized).unflatten(-1, (_HEAD_COUNT, -1)).transpose(1, 2)
            for name in "qkv"
        )
        attended = scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.layer_scale1 * self.attention["o_proj"](attended)
        return tokens + self.layer_scale2 * self.mlp["fc2"](gelu(self.mlp["fc1"](self.norm2(tokens))))


def _rename_tensor(name: str) -> str:
    for checkpoint_name, attribute_name in _CHECKPOINT_RENAMES.items():
        name = name.replace(checkpoint_name, attribute_name)
    return name
