"""Migration of tensor names from checkpoint format 1 to format 2. The tensors themselves are unchanged."""

from collections.abc import Mapping
from typing import TypeVar

TensorT = TypeVar("TensorT")

_NORMALIZATION_RENAMES = {"normalise": "normalize", "deviation": "std"}
# For each network, the `nn.Module` attributes that were renamed: {format 1 name: format 2 name}.
_ATTRIBUTE_RENAMES = {
    "fourclick": {
        "token_types": "token_type_embedding",
        "among_tokens": "self_attn",
        "tokens_read": "cross_attn_token_to_image",
        "cells_read": "cross_attn_image_to_token",
        "last_read": "final_attn_token_to_image",
        "last_norm": "final_norm",
        "to_middle": "upscale_stride8",
        "middle_norm": "upscale_norm",
        "to_fine": "upscale_stride4",
        "classifier": "hypernetwork",
        "zoom_to_tokens": "scale_embedding",
        "channels_to_coarse": "dense_embedding_stride16",
        "channels_to_middle": "dense_embedding_stride8",
        "spread": "context_block",
        "detail_from_fine": "refine_feature_proj",
        "detail_from_prompt": "refine_prompt_proj",
        "detail_from_pixels": "refine_pixel_proj",
        "detail_convs": "refine_convs",
        "detail_out": "refine_output",
        "score": "iou_head",
    },
    "detector": {
        "mix": "conv",
        "from_coarse": "lateral_stride16",
        "widest": "blocks_stride32",
        "coarse": "blocks_stride16",
        "to_middle": "upscale_stride8",
        "from_middle": "lateral_stride8",
        "middle": "blocks_stride8",
        "to_fine": "upscale_stride4",
        "from_fine": "lateral_stride4",
        "fine": "conv_stride4",
        "boxes": "box_heads",
    },
    "dextr": _NORMALIZATION_RENAMES,
    "pointrend": _NORMALIZATION_RENAMES,
    "polygon-rnn": {
        **_NORMALIZATION_RENAMES,
        "first_features": "first_vertex_features",
        "boundary": "boundary_head",
        "first": "first_vertex_head",
        "from_image": "image_proj",
        "from_vertices": "vertex_proj",
        "next_cell": "next_vertex_head",
        "end": "end_token_head",
    },
}


def migrate_tensor_names(state_dict: Mapping[str, TensorT], network_name: str) -> dict[str, TensorT]:
    """Return `state_dict` with format 2 names. Names that are already in format 2 are unchanged.

    Args:
        state_dict: Tensors by dotted name.
        network_name: "detector", or the `arch` of a segmenter.
    """
    renames = _ATTRIBUTE_RENAMES[network_name]
    return {
        ".".join(renames.get(attribute, attribute) for attribute in name.split(".")): tensor
        for name, tensor in state_dict.items()
    }
