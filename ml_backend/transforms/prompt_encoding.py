"""Decoder inputs from prompts in image coordinates: dense maps and sparse tokens. Shared by training and serving."""

from enum import IntEnum

import cv2
import numpy as np
import shapely

from ml_backend.structures.boxes import Box
from ml_backend.structures.constants import IMAGE_SIZE, PROMPT_MAP_SIZE, PROMPT_MAP_STRIDE
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import (
    Click,
    ClickType,
    PromptSequence,
    Stroke,
    compute_prompt_box,
    defines_bounding_box,
    sample_stroke_points,
)

BOX_CHANNEL, MASK_INPUT_CHANNEL = 4, 5
PROMPT_CHANNEL_COUNT = 6
"""One channel per ClickType, then the box and the mask input."""
CLICK_SIGMA = 1.5
"""Standard deviation of a click's Gaussian, in prompt map cells."""
MAX_PROMPT_TOKENS = 18
_TOKENS_PER_STROKE = 3
_MIN_EXPONENT = -20  # keeps a Gaussian's tail out of the denormal range, where arithmetic is slow
_FRACTION_BITS = 4


class TokenType(IntEnum):
    """Token types that follow the four values of ClickType."""

    BOX_START = 4
    BOX_END = 5
    NO_POINT = 6  # SAM expects one after the last prompt token
    PADDING = 7


def encode_prompts(
    prompts: PromptSequence,
    crop: CropRegion,
    mask_input: np.ndarray | None,
    frequencies: np.ndarray,
    image_size: int = IMAGE_SIZE,
) -> tuple[np.ndarray, ...]:
    """Build the decoder's prompt inputs.

    Args:
        prompts: Prompts in image coordinates.
        crop: The region that the encoder saw.
        mask_input: float32 (S, S) logits of the previous prediction, covering `crop`, or None.
        frequencies: (2, D / 2) Gaussian matrix of SAM's positional encoding.
        image_size: The side of the encoder's input.

    Returns:
        dense_prompts: See `encode_dense_prompts`.
        token_positions: float32 (MAX_PROMPT_TOKENS, D), zero for NO_POINT and PADDING tokens.
        token_types: int64 (MAX_PROMPT_TOKENS,).
        zoom: float32 (2,), the base-8 logarithm of the crop's upscaling factor to IMAGE_SIZE in x and y, at least 0.
    """
    token_points, token_types = encode_sparse_prompts(prompts, crop)
    has_position = token_types < TokenType.NO_POINT
    token_positions = compute_positional_encoding(token_points, frequencies) * has_position[:, None]
    zoom = np.log2(np.maximum(IMAGE_SIZE / np.array([crop.width, crop.height], np.float32), 1)) / 3
    dense_prompts = encode_dense_prompts(prompts, crop, mask_input, image_size // PROMPT_MAP_STRIDE)
    return dense_prompts, token_positions, token_types, zoom


def encode_dense_prompts(
    prompts: PromptSequence, crop: CropRegion, mask_input: np.ndarray | None, size: int = PROMPT_MAP_SIZE
) -> np.ndarray:
    """Render `prompts` and `mask_input` (float32 (S, S) logits that cover `crop`) as maps that cover `crop`.

    Returns:
        float32 (size, size, PROMPT_CHANNEL_COUNT), from 0 to 1.
    """
    channels = np.zeros((PROMPT_CHANNEL_COUNT, size, size), np.float32)
    for prompt in prompts:
        if isinstance(prompt, Box):
            continue
        heatmap = (
            render_click_heatmap(prompt, crop, size)
            if isinstance(prompt, Click)
            else _render_stroke_heatmap(prompt, crop, size)
        )
        np.maximum(channels[prompt.click_type], heatmap, out=channels[prompt.click_type])
    if box := _find_bounding_box(prompts):
        top_left, bottom_right = crop.normalize_coords(np.array(box.points)) * size
        cell_centers = np.arange(size, dtype=np.float32) + 0.5
        x_coverage, y_coverage = (
            np.clip(np.minimum(cell_centers - start, stop - cell_centers) + 0.5, 0, 1)
            for start, stop in zip(top_left, bottom_right, strict=True)
        )
        channels[BOX_CHANNEL] = np.outer(y_coverage, x_coverage)
    if mask_input is not None:
        probabilities = 0.5 + 0.5 * np.tanh(mask_input / 2)  # a sigmoid that cannot overflow
        channels[MASK_INPUT_CHANNEL] = cv2.resize(probabilities, (size, size), interpolation=cv2.INTER_AREA)
    return cv2.merge(list(channels))


def encode_sparse_prompts(prompts: PromptSequence, crop: CropRegion) -> tuple[np.ndarray, np.ndarray]:
    """Convert `prompts` to tokens. The box and extreme clicks come first, then the newest other points in `crop`.

    Returns:
        token_points: float64 (MAX_PROMPT_TOKENS, 2), in coordinates normalized to `crop`.
        token_types: int64 (MAX_PROMPT_TOKENS,), values of ClickType or TokenType.
    """
    required_tokens: list[tuple[float, float, int]] = []
    optional_tokens: list[tuple[float, float, int]] = []
    if box := _find_bounding_box(prompts):
        required_tokens += [(box.left, box.top, TokenType.BOX_START), (box.right, box.bottom, TokenType.BOX_END)]
    for prompt in prompts:
        if isinstance(prompt, Click):
            target_tokens = required_tokens if prompt.click_type == ClickType.EXTREME else optional_tokens
            target_tokens.append((prompt.x, prompt.y, prompt.click_type))
        elif isinstance(prompt, Stroke):
            optional_tokens += [(x, y, prompt.click_type) for x, y in sample_stroke_points(prompt, _TOKENS_PER_STROKE)]

    visible_tokens = [
        (x, y, token_type) for x, y, token_type in optional_tokens if crop.contains(CropRegion(int(x), int(y), 0, 0))
    ]
    free_slot_count = MAX_PROMPT_TOKENS - len(required_tokens) - 1
    tokens = required_tokens + visible_tokens[-free_slot_count:] + [(0, 0, TokenType.NO_POINT)]
    token_array = np.array(tokens + [(0, 0, TokenType.PADDING)] * (MAX_PROMPT_TOKENS - len(tokens)), float)
    return crop.normalize_coords(token_array[:, :2]), token_array[:, 2].astype(np.int64)


def render_click_heatmap(
    click: Click, crop: CropRegion, size: int = PROMPT_MAP_SIZE, sigma: float = CLICK_SIGMA
) -> np.ndarray:
    """Return a float32 (size, size) map that covers `crop`: a Gaussian of peak 1, with `sigma` in map cells."""
    offsets = np.arange(size, dtype=np.float32) + 0.5 - size * crop.normalize_coords(np.array(click.points)).T
    x_profile, y_profile = np.exp(np.maximum(-(offsets**2) / (2 * sigma**2), _MIN_EXPONENT), dtype=np.float32)
    return np.outer(y_profile, x_profile)


def compute_positional_encoding(normalized_points: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return SAM's Fourier features, float32 (..., D), of (..., 2) points from 0 to 1. `frequencies` is (2, D / 2).

    This runs outside the network, because bf16 rounding would move a click by several pixels.
    """
    angles = 2 * np.pi * (2 * normalized_points - 1) @ frequencies
    return np.concatenate([np.sin(angles), np.cos(angles)], -1, dtype=np.float32)


def _find_bounding_box(prompts: PromptSequence) -> Box | None:
    return compute_prompt_box(prompts) if any(map(defines_bounding_box, prompts)) else None


def _render_stroke_heatmap(stroke: Stroke, crop: CropRegion, size: int) -> np.ndarray:
    """Return a float32 prompt map that is 1 in the stroke's core, with a click's Gaussian falloff outside it."""
    rings = shapely.get_rings(shapely.get_parts(stroke.to_core_polygon()))
    map_rings = [crop.normalize_coords(shapely.get_coordinates(ring)) * size - 0.5 for ring in rings]
    fixed_point_rings = [np.round(2**_FRACTION_BITS * ring).astype(np.int32) for ring in map_rings]
    outside_mask = np.ones((size, size), np.uint8)
    cv2.fillPoly(outside_mask, fixed_point_rings, 0, shift=_FRACTION_BITS)
    distances = np.minimum(cv2.distanceTransform(outside_mask, cv2.DIST_L2, 3), 6 * CLICK_SIGMA)
    return np.exp(-(distances**2) / (2 * CLICK_SIGMA**2))
