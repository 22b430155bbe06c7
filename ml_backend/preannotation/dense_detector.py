"""Tiled inference with a dense detector head. Stored heads are served, but new detectors are few-shot ones."""

import hashlib
from typing import Any

import numpy as np

from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.preannotation.few_shot.storage import DenseHead
from ml_backend.preannotation.few_shot.tiles import list_tiles
from ml_backend.structures.boxes import Box, box_non_max_merge, compute_longer_sides
from ml_backend.structures.constants import FEATURE_SHAPES, IMAGE_SIZE
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import MIN_DETECTION_SCORE, Detection
from ml_backend.transforms.tiling import ANCHOR_CLASS_INDICES, ANCHOR_POINTS

_PRE_NMS_TOP_K = 3000  # anchor points per tile
_BORDER_TOLERANCE = 3  # encoder input pixels


def decode_head_outputs(logits: np.ndarray, offsets: np.ndarray, class_logits: np.ndarray) -> tuple[np.ndarray, ...]:
    """Convert the head's outputs for one tile to detections, with non-maximum suppression.

    Args:
        logits: (A,) float objectness logits, one for each of ANCHOR_POINTS.
        offsets: (A, 4) float XYXY offsets from each anchor point, in encoder input pixels.
        class_logits: (L, C) float class logits. ANCHOR_CLASS_INDICES gives each anchor point's row.

    Returns:
        boxes: (K, 4) XYXY boxes in encoder input pixels.
        scores: (K,) scores, descending.
        class_ids: (K,) integer class indices.
    """
    scores = 0.5 + 0.5 * np.tanh(logits / 2)  # the sigmoid, without overflow
    anchor_indices = np.flatnonzero(scores > MIN_DETECTION_SCORE)
    anchor_indices = anchor_indices[np.argsort(-scores[anchor_indices])[:_PRE_NMS_TOP_K]]
    boxes = (offsets[anchor_indices] + np.tile(ANCHOR_POINTS[anchor_indices], 2)).clip(0, IMAGE_SIZE)
    keep_indices, merged_boxes = box_non_max_merge(boxes, scores[anchor_indices])
    anchor_indices = anchor_indices[keep_indices]
    return merged_boxes, scores[anchor_indices], class_logits[ANCHOR_CLASS_INDICES[anchor_indices]].argmax(-1)


class DenseDetector:
    def __init__(self, dense_head: DenseHead, pipeline: SegmentationPipeline) -> None:
        config, state_dict = dense_head.config, dense_head.state_dict
        self.classes = config.classes
        self.threshold = config.threshold
        self._tile_size = config.tile_size

        def build_head() -> Any:
            import torch

            from ml_backend.modeling.detection.head import DetectorHead

            head = DetectorHead(len(self.classes))
            head.load_state_dict({name: torch.tensor(array) for name, array in state_dict.items()})
            return head

        example_inputs = [np.zeros((1, *shape), np.float32) for shape in FEATURE_SHAPES]
        # The key is the head's own hash, because each update of a few-shot detector that retains it has a new one.
        digest = hashlib.sha256(b"".join(state_dict[name].tobytes() for name in sorted(state_dict))).hexdigest()
        self._head = pipeline.engine.compile(f"detector {digest}", build_head, example_inputs)
        self._embedding_cache = pipeline.embedding_cache

    def list_tiles(self, image: InputImage) -> list[CropRegion]:
        """List the tiles that `detect` encodes, of all pyramid levels."""
        return list(list_tiles(self._tile_size, image.size))

    def detect(self, image: InputImage) -> list[Detection]:
        """Return detections with boxes in image pixels, by descending score."""
        tile_outputs = []
        min_box_sides = list_tiles(self._tile_size, image.size)
        tiles = list(min_box_sides)
        for index, tile in enumerate(tiles):
            self._embedding_cache.encode_batch(image, tiles[index:])
            tile_outputs.append(self._detect_in_tile(image, tile, min_box_sides[tile]))
        boxes, scores, class_ids = map(np.concatenate, zip(*tile_outputs, strict=True))
        return [
            Detection(Box(*box.tolist()), self.classes[class_ids[index]], float(scores[index]))
            for index, box in zip(*box_non_max_merge(boxes, scores), strict=True)
        ]

    def _detect_in_tile(self, image: InputImage, tile: CropRegion, min_box_side: float) -> tuple[np.ndarray, ...]:
        """Return (K, 4) XYXY boxes in image pixels, (K,) scores and (K,) class indices.

        Boxes that touch a tile border inside the image are truncated, and are dropped.
        """
        outputs = self._head(*self._embedding_cache.get_embedding(image, tile)[: len(FEATURE_SHAPES)])
        boxes, scores, class_ids = decode_head_outputs(*(output[0] for output in outputs))
        width, height = image.size
        is_inner_border = [tile.left > 0, tile.top > 0, tile.left + tile.width < width, tile.top + tile.height < height]
        touches_border = np.abs(boxes - (0, 0, IMAGE_SIZE, IMAGE_SIZE)) < _BORDER_TOLERANCE
        is_truncated = (touches_border & is_inner_border).any(1)
        boxes = tile.denormalize_coords(boxes.reshape(-1, 2) / IMAGE_SIZE).reshape(-1, 4)
        has_area = (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)
        keep = ~is_truncated & (compute_longer_sides(boxes) >= min_box_side) & has_area
        return boxes[keep], scores[keep], class_ids[keep]
