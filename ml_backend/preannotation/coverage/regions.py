"""An image as a few regions of similar patches. They depend on no labels, so each image is encoded once."""

from dataclasses import dataclass

import cv2
import numpy as np

from ml_backend.preannotation.few_shot.features import TOKEN_GRID_SIZE, FeatureExtractor
from ml_backend.structures.image import InputImage

REGION_COUNT = 48
_LAB_SCALES = np.array([160, 50, 50], np.float32)  # Color then varies about half as much as the unit-length tokens.
_KMEANS_ITERATION_COUNT = 4


@dataclass(frozen=True)
class ImageRegions:
    descriptors: np.ndarray
    """float16 of shape (REGION_COUNT, D): the mean of each region's normalized DINOv2 tokens and CIELAB colors."""
    patch_regions: np.ndarray
    """uint8 of shape (TOKEN_GRID_SIZE ** 2,): the region index of each patch, in row-major order."""
    image_size: np.ndarray
    """(width, height) in pixels."""

    @property
    def areas(self) -> np.ndarray:
        """(REGION_COUNT,) in patches."""
        return np.bincount(self.patch_regions, minlength=REGION_COUNT)

    def compute_box_overlaps(self, boxes: np.ndarray) -> np.ndarray:
        """Return (REGION_COUNT, N): each region's area in patches inside each of the (N, 4) XYXY boxes in pixels."""
        corners = boxes.reshape(-1, 2, 2) / self.image_size * TOKEN_GRID_SIZE
        edges = np.arange(TOKEN_GRID_SIZE)
        lengths = (np.minimum(corners[:, 1, :, None], edges + 1) - np.maximum(corners[:, 0, :, None], edges)).clip(0)
        patch_overlaps = (lengths[:, 1, :, None] * lengths[:, 0, None]).reshape(-1, TOKEN_GRID_SIZE**2)
        return np.eye(REGION_COUNT)[:, self.patch_regions] @ patch_overlaps.T


def extract_regions(extractor: FeatureExtractor, image: InputImage) -> ImageRegions:
    """Encode the whole image as one tile, and cluster its patches with k-means. The result is deterministic."""
    tile = extractor.encode_tile(image, image.full_crop)
    tokens = tile.final_tokens / np.linalg.norm(tile.final_tokens, axis=-1, keepdims=True)
    lab = cv2.resize(cv2.cvtColor(tile.pixels, cv2.COLOR_RGB2LAB), (TOKEN_GRID_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    features = np.dstack([tokens, (lab.astype(np.float32) - 128) / _LAB_SCALES]).reshape(TOKEN_GRID_SIZE**2, -1)
    cv2.setRNGSeed(0)
    criteria = (cv2.TERM_CRITERIA_MAX_ITER, _KMEANS_ITERATION_COUNT, 0)
    _, indices, centers = cv2.kmeans(features, REGION_COUNT, np.empty(0), criteria, 1, cv2.KMEANS_PP_CENTERS)
    return ImageRegions(centers.astype(np.float16), indices.ravel().astype(np.uint8), np.array(image.size))
