"""What the examples look like: maps of the positions that resemble them, and a similarity between masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from shapely import Geometry

from ml_backend.preannotation.few_shot.features import DINOV2_DIM, MASK_SIZE, TOKEN_GRID_SIZE, Tile
from ml_backend.preannotation.few_shot.proposals import DESCRIPTOR_BLOCKS, Proposals, compute_rings, downsample_masks
from ml_backend.preannotation.similar.table import Table
from ml_backend.preannotation.similar.tiles import rasterize_in_tile

MAX_AFFINITY = 3.7
_RING_WEIGHT = 0.5  # of an example's surroundings, which are subtracted from its prototype
_SAM_SEED_WEIGHT = 0.8
_COLOR_RING_KERNEL = np.ones((7, 7), np.uint8)


@dataclass(frozen=True)
class MaskFeatures(Table):
    contrast: np.ndarray
    """(N, D) unit vectors: the mean DINOv2 and SAM tokens inside each mask minus those around it."""
    context: np.ndarray
    """(N, DINOV2_DIM) unit vectors: the mean DINOv2 token around each mask."""
    chroma: np.ndarray
    """(N, 2) the mean of CIELAB's a and b."""
    texture: np.ndarray
    """(N, 3) the standard deviation of each CIELAB channel."""
    log_area: np.ndarray
    """(N,) of the area in image pixels."""
    log_aspect: np.ndarray
    fill: np.ndarray
    """(N,) the fraction of its bounding box that each mask covers."""
    semantic_match: np.ndarray
    """(N,) how much the DINOv2 tokens inside resemble the examples': 0 for the image's mean, and at most 1."""
    uniformity: np.ndarray
    """(N,) from 0 to 1: the agreement of SAM's tokens inside. It is high for background and for parts of objects."""


def compute_affinities(masks: MaskFeatures, references: MaskFeatures) -> np.ndarray:
    """Return the (N, M) similarity of each pair in logits. It is `MAX_AFFINITY` for identical masks."""

    def compute_distances(name: str) -> np.ndarray:
        rows, columns = (getattr(features, name).reshape(len(features), -1) for features in (masks, references))
        return np.linalg.norm(rows[:, None] - columns, axis=2)

    return (
        3 * masks.contrast @ references.contrast.T
        + 0.7 * masks.context @ references.context.T
        - 0.65 * compute_distances("chroma")
        - 0.6 * np.log1p(compute_distances("texture"))
        - 0.3 * compute_distances("log_area")
        - 0.5 * compute_distances("log_aspect")
        - 3 * compute_distances("fill")
    )


class AppearanceModel:
    """Linear models of tokens and of colors that separate the examples from their surroundings."""

    def __init__(self, tiles: Sequence[Tile], examples: Sequence[Geometry]) -> None:
        """Fit to the parts of `examples` that `tiles` show."""
        self._token_mean = np.mean([_concatenate_tokens(tile).mean(0) for tile in tiles], 0)
        masks = np.stack([rasterize_in_tile(examples, tile.crop) for tile in tiles], 1)
        masks = masks[masks.any((1, 2, 3))]
        tokens = np.vstack([self.normalize_tokens(tile) for tile in tiles])
        inside, ring = (
            _pool_tokens(weights.reshape(len(masks), len(tokens)), tokens)
            for weights in _compute_pooling_weights(masks.reshape(-1, MASK_SIZE, MASK_SIZE))
        )
        is_dinov2 = np.arange(tokens.shape[1]) < DINOV2_DIM
        self._seed_prototypes = _fit_prototypes(inside, ring, np.where(is_dinov2, 1, _SAM_SEED_WEIGHT**2))
        self._semantic_prototype = _fit_prototypes(inside, ring, is_dinov2).sum(0) / max(len(masks), 1)

        colors = np.vstack([_convert_to_lab(tile) for tile in tiles])
        is_inside = masks.max(0, initial=0) > 0.5
        is_ring = np.array([cv2.dilate(mask.view(np.uint8), _COLOR_RING_KERNEL) for mask in is_inside]) > is_inside
        inside_color, ring_color = _pool_tokens(np.stack([is_inside.ravel(), is_ring.ravel()]), colors)
        covariance = np.cov(colors[::11].T)
        regularized_covariance = covariance + np.diag(0.1 * covariance.diagonal() + 1)
        self._color_direction = np.linalg.solve(regularized_covariance, inside_color - ring_color)
        self._color_threshold = (inside_color + ring_color) @ self._color_direction / 2

    def normalize_tokens(self, tile: Tile) -> np.ndarray:
        """Return (TOKEN_GRID_SIZE ** 2, D): a centered unit vector of DINOv2 and one of SAM for each patch."""
        blocks = np.split(_concatenate_tokens(tile) - self._token_mean, [DINOV2_DIM], 1)
        return np.hstack([normalize_rows(block) for block in blocks])

    def compute_similarity_map(self, tile: Tile) -> np.ndarray:
        """Return float32 (TOKEN_GRID_SIZE, TOKEN_GRID_SIZE), which is about 1 on an example and 0 on background."""
        similarities = (self.normalize_tokens(tile) @ self._seed_prototypes.T).max(1, initial=-1)
        return similarities.reshape(TOKEN_GRID_SIZE, TOKEN_GRID_SIZE)

    def label_color_components(self, tile: Tile) -> np.ndarray:
        """Return int (MASK_SIZE, MASK_SIZE): the connected components of the examples' color, and 0 elsewhere."""
        has_color = _convert_to_lab(tile) @ self._color_direction > self._color_threshold
        return cv2.connectedComponents(has_color.reshape(MASK_SIZE, MASK_SIZE).view(np.uint8))[1]

    def compute_mask_features(self, tile: Tile, proposals: Proposals) -> MaskFeatures:
        tokens = self.normalize_tokens(tile)
        inside, ring = (_pool_tokens(weights, tokens) for weights in _compute_pooling_weights(proposals.masks))
        context, colors = (proposals.descriptors[:, DESCRIPTOR_BLOCKS[name]] for name in ("final_ring", "color"))
        cell_counts, box_sizes = proposals.masks.sum((1, 2)), proposals.boxes[:, 2:] - proposals.boxes[:, :2]
        return MaskFeatures(
            contrast=normalize_rows(inside - ring),
            context=normalize_rows(context - self._token_mean[:DINOV2_DIM]),
            chroma=colors[:, 1:3],
            texture=colors[:, 3:6],
            log_area=np.log(cell_counts * tile.crop.area / MASK_SIZE**2),
            log_aspect=np.log(box_sizes[:, 0] * tile.crop.width / (box_sizes[:, 1] * tile.crop.height)),
            fill=cell_counts / box_sizes.prod(1),
            semantic_match=np.minimum(inside @ self._semantic_prototype, 1),
            uniformity=np.linalg.norm(inside[:, DINOV2_DIM:], axis=1),
        )


def compute_component_iou(mask: np.ndarray, components: np.ndarray) -> float:
    """Return the highest IoU of a bool mask with one component of a label map of the same shape. Label 0 is none."""
    overlap_sizes = np.bincount(components[mask])
    component_areas = np.bincount(components.ravel())[: len(overlap_sizes)]
    return float((overlap_sizes / (overlap_sizes.sum() + component_areas - overlap_sizes))[1:].max(initial=0))


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)


def _concatenate_tokens(tile: Tile) -> np.ndarray:
    return np.concatenate([tile.final_tokens, tile.sam_embedding], -1).reshape(TOKEN_GRID_SIZE**2, -1)


def _convert_to_lab(tile: Tile) -> np.ndarray:
    pixels = cv2.resize(tile.pixels, (MASK_SIZE, MASK_SIZE), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB).reshape(-1, 3).astype(np.float32)


def _compute_pooling_weights(masks: np.ndarray) -> list[np.ndarray]:
    """Return the (N, TOKEN_GRID_SIZE ** 2) weights of the patches inside each mask, and of those around it."""
    coverage = downsample_masks(masks, TOKEN_GRID_SIZE)
    return [weights.reshape(len(masks), TOKEN_GRID_SIZE**2) for weights in (coverage**2, compute_rings(coverage, 1))]


def _pool_tokens(weights: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    return (weights / (weights.sum(1, keepdims=True) + 1e-9)).astype(np.float32) @ tokens


def _fit_prototypes(inside: np.ndarray, ring: np.ndarray, column_weights: np.ndarray) -> np.ndarray:
    """Return (N, D) vectors whose dot product with the corresponding row of `inside` is 1."""
    prototypes = (inside - _RING_WEIGHT * ring) * column_weights.astype(np.float32)
    return prototypes / (prototypes * inside).sum(1, keepdims=True).clip(0.01)
