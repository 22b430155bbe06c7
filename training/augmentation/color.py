"""Photometric augmentation."""

import cv2
import numpy as np

_COLOR_JITTER_PROBABILITY = 0.5
_GRAYSCALE_PROBABILITY = 0.2
_NOISE_PROBABILITY = 0.15
_LUMA_WEIGHTS = np.array([0.3, 0.59, 0.11])


def apply_color_jitter(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomly change saturation, gain and brightness, and add Gaussian noise, to uint8 RGB `pixels` (H, W, 3)."""
    if rng.random() < _COLOR_JITTER_PROBABILITY:
        saturation = 0 if rng.random() < _GRAYSCALE_PROBABILITY else rng.uniform(0.6, 1.4)
        saturation_matrix = saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS
        channel_gains = rng.uniform(0.55, 1.25) * rng.uniform(0.94, 1.06, (3, 1))
        offsets = np.full((3, 1), rng.uniform(-20, 20))
        pixels = cv2.transform(pixels, np.hstack([channel_gains * saturation_matrix, offsets]))
    if rng.random() < _NOISE_PROBABILITY:
        noise = rng.standard_normal(pixels.shape[:2], np.float32)[..., None] * rng.uniform(1, 6)
        pixels = np.clip(pixels + noise, 0, 255).astype(np.uint8)
    return pixels
