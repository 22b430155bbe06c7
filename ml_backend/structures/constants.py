"""Input and feature sizes of the networks. This module does not import torch."""

IMAGE_SIZE = 448
"""Side of the encoder's square input, in pixels. It divides into Hiera's attention windows without padding."""
LARGE_IMAGE_SIZE = 672
"""Side of the input of the high-resolution stage."""
IMAGE_SIZES = (IMAGE_SIZE, LARGE_IMAGE_SIZE)
"""The input sizes that the networks support, which are multiples of 224."""
BACKGROUND_LOGIT = -12.0
"""The logit assigned to certain background, such as everything outside a crop."""
PROMPT_MAP_STRIDE = 4
"""Input pixels per cell of the dense prompt maps."""
PROMPT_MAP_SIZE = IMAGE_SIZE // PROMPT_MAP_STRIDE
"""Side of the dense prompt maps at IMAGE_SIZE."""
POINT_FEATURE_DIM = 8
"""Channels of the feature map that the decoder passes to the point head."""
DETECTOR_STRIDES = (4, 8, 16, 32)
"""Strides of the detection head's output grids."""


def compute_feature_shapes(image_size: int) -> tuple[tuple[int, int, int], ...]:
    """Return (H, W, C) of the encoder's outputs, at strides 16, 8 and 4."""
    return tuple((image_size // stride, image_size // stride, dim) for stride, dim in ((16, 256), (8, 64), (4, 32)))


FEATURE_SHAPES = compute_feature_shapes(IMAGE_SIZE)
