"""The decoder's inputs and targets for one round of several episodes, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ml_backend.transforms.prompt_encoding import encode_prompts
from training.segmenter.episodes import Episode

_POINT_LOSS_EPISODE_COUNT = 2


class EpisodeBatch(NamedTuple):
    """B episodes, for encoder inputs of S pixels. Their samples have T >= S pixels a side."""

    pixels: np.ndarray
    """uint8 (B, S, S, 3)."""
    dense_prompts: np.ndarray
    """This and the next three are the stacked results of `encode_prompts`."""
    token_positions: np.ndarray
    token_types: np.ndarray
    crop_scales: np.ndarray
    targets: np.ndarray
    """This and the next two are the stacked `Targets`, of shape (B, S / 2, S / 2)."""
    loss_weights: np.ndarray
    thin_masks: np.ndarray
    point_episode_indices: np.ndarray
    """int64 (P,): the episodes on which the point head trains, padded with -1."""
    point_pixels: np.ndarray
    """uint8 (P, T, T, 3)."""
    point_targets: np.ndarray
    """float32 (P, 2, T, T): the target and the loss weights."""


def collate_episodes(
    episodes: Sequence[Episode],
    pixels: np.ndarray,
    frequencies: np.ndarray,
    mask_inputs: Sequence[np.ndarray | None] | None = None,
) -> EpisodeBatch:
    """Stack the current round of `episodes`.

    Args:
        episodes: Their samples must have one size.
        pixels: The encoder's input, uint8 (B, S, S, 3).
        frequencies: The matrix of SAM's positional encoding.
        mask_inputs: Logits that replace each `Episode.mask_input`.
    """
    size = pixels.shape[1]
    rows = []
    for episode, mask_input in zip(episodes, mask_inputs or [episode.mask_input for episode in episodes], strict=True):
        prompt_inputs = encode_prompts(episode.prompts, episode.crop, mask_input, frequencies, size)
        rows.append((*prompt_inputs, *episode.get_targets(size)))
    return EpisodeBatch._make([pixels, *map(np.stack, zip(*rows, strict=True)), *_collate_point_targets(episodes)])


def _collate_point_targets(episodes: Sequence[Episode]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the last three fields of `EpisodeBatch`, for the episodes whose labels have the highest resolution."""
    size = len(episodes[0].sample.pixels)
    indices = np.full(_POINT_LOSS_EPISODE_COUNT, -1)
    pixels = np.zeros((len(indices), size, size, 3), np.uint8)
    targets = np.zeros((len(indices), 2, size, size), np.float32)
    label_areas = np.array([episode.crop.area * episode.annotator.valid_mask.all() for episode in episodes])
    for position, index in enumerate(np.argsort(-label_areas, stable=True)[: len(indices)]):
        episode = episodes[index]
        if episode.crop.area > (size / 2) ** 2:
            indices[position], pixels[position] = index, episode.sample.pixels
            targets[position] = episode.resize_targets(size)
    return indices, pixels, targets
