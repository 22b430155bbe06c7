"""The proposals of all tiles of one search, and the overlaps between them."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import sparse

from ml_backend.preannotation.few_shot.features import MASK_SIZE, to_tile_coordinates
from ml_backend.preannotation.similar.appearance import MaskFeatures
from ml_backend.preannotation.similar.table import Table
from ml_backend.structures.crop import CropRegion

_MAX_CANVAS_SIDE = 2048


@dataclass(frozen=True)
class Candidates(Table):
    crops: np.ndarray
    """(N,) `CropRegion` objects: the tile of each mask."""
    boxes: np.ndarray
    """(N, 4) XYXY in image pixels."""
    packed_masks: np.ndarray
    """uint8 (N, MASK_SIZE, MASK_SIZE / 8), as `np.packbits` returns. Each mask covers its tile."""
    cell_counts: np.ndarray
    """(N,) areas in tile coordinates."""
    iou_predictions: np.ndarray
    mask_tokens: np.ndarray
    """(N, 256) outputs of SAM's decoder. They tell a whole object from a part or a group."""
    features: MaskFeatures
    component_ious: np.ndarray
    """(N,) the highest IoU with a connected component of the examples' color."""
    example_ious: np.ndarray
    """(N,) the highest IoU with an example."""
    rejected_ious: np.ndarray
    """(N,) the highest IoU with a rejected shape."""
    occupied_fractions: np.ndarray
    """(N,) the fraction of each mask that lies in annotated objects."""


@dataclass(frozen=True)
class Overlaps:
    """Sparse (N, N) matrices with the same entries: one for each ordered pair of masks that intersect."""

    ious: sparse.csr_array
    containments: sparse.csr_array
    """Entry (i, j) is the fraction of mask j that lies in mask i."""


def compute_canvas_scale(candidates: Candidates) -> float:
    """Return the cells per image pixel of the raster on which overlaps are measured: those of the finest tile."""
    finest_side = min(max(crop.width, crop.height) for crop in candidates.crops)
    return min(MASK_SIZE / finest_side, _MAX_CANVAS_SIDE / float(candidates.boxes.max()))


def compute_overlaps(candidates: Candidates, canvas_scale: float) -> Overlaps:
    """Intersect the masks of all tiles. The cost grows with their total area at `canvas_scale`, not with N ** 2."""
    stride = _MAX_CANVAS_SIDE + 1
    cell_indices = [
        _list_canvas_cells(packed_mask, box, crop, canvas_scale) @ (1, stride)
        for packed_mask, box, crop in zip(candidates.packed_masks, candidates.boxes, candidates.crops, strict=True)
    ]
    areas = np.array([len(cells) for cells in cell_indices])
    masks = sparse.csr_array(
        (np.ones(areas.sum(), np.float32), np.concatenate(cell_indices), np.r_[0, areas.cumsum()]),
        (len(areas), stride**2),
    )
    intersections = sparse.csr_array(masks @ masks.T)
    intersections.sort_indices()
    row_areas, column_areas = areas.repeat(np.diff(intersections.indptr)), areas[intersections.indices]
    ious, containments = (
        sparse.csr_array((intersections.data / divisor, intersections.indices, intersections.indptr), (len(areas),) * 2)
        for divisor in (row_areas + column_areas - intersections.data, column_areas)
    )
    return Overlaps(ious, containments)


def _list_canvas_cells(packed_mask: np.ndarray, box: np.ndarray, crop: CropRegion, canvas_scale: float) -> np.ndarray:
    """Return the (K, 2) XY coordinates of the canvas cells that a mask covers."""
    left, top, right, bottom = to_tile_coordinates(box, crop)[0].round().astype(int)
    origin, end = (canvas_scale * box).round().astype(int).reshape(2, 2)
    mask = np.unpackbits(packed_mask[top:bottom], axis=1)[:, left:right]
    resized = cv2.resize(mask, np.maximum(end - origin, 1).tolist(), interpolation=cv2.INTER_NEAREST_EXACT)
    return np.argwhere(resized)[:, ::-1] + origin
