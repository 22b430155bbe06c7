"""Synthetic `ImageRegions` of a 280 px image, in which each row of patches is one region."""

import numpy as np

from ml_backend.preannotation.coverage.regions import REGION_COUNT, ImageRegions
from ml_backend.preannotation.few_shot.features import TOKEN_GRID_SIZE
from ml_backend.structures.boxes import Box

OBJECT_BOX = Box(0, 0, 280, 40)


def build_regions(appearance, background=0):
    """`appearance` from 0 to 4 selects the object in OBJECT_BOX, and None omits it. `background` is from 0 to 4."""
    descriptors = np.zeros((REGION_COUNT, 16), np.float16)
    descriptors[:, [0, 1 + background]] = 1, 0.5
    if appearance is not None:
        descriptors[:4] = 0
        descriptors[:4, [6, 7 + appearance]] = 1, 0.5
    patch_regions = np.arange(TOKEN_GRID_SIZE, dtype=np.uint8).repeat(TOKEN_GRID_SIZE)
    return ImageRegions(descriptors, patch_regions, np.array([280, 280]))
