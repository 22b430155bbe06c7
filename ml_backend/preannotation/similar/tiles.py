"""The tiles of a search: base tiles that cover the image, and zoom tiles where it has small objects."""

import math
from collections.abc import Sequence

import numpy as np
import shapely
from shapely import Geometry

from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.preannotation.few_shot.features import MASK_SIZE
from ml_backend.preannotation.few_shot.proposals import downsample_masks
from ml_backend.preannotation.few_shot.tiles import compute_containment, list_tiles, select_covering_crops
from ml_backend.structures.boxes import compute_longer_sides
from ml_backend.structures.constants import IMAGE_SIZE
from ml_backend.structures.crop import CropRegion

ZOOM_RATIO = 0.55
"""The size of a tile relative to those of the next coarser level."""
_DEFAULT_TILE_RATIO = 1.1  # relative to the image's shorter side
_MAX_BASE_TILE_COUNT = 64
_ZOOM_TILE_COUNT, _MAX_ZOOM_TILE_COUNT = 4, 128
# The longer side of the median example in the encoder's input, in pixels, that calls for finer or more zoom tiles.
_MIN_EXAMPLE_SIDE, _SMALL_EXAMPLE_SIDE = 12, 20
_ZOOM_POSITIONS_PER_TILE = 4
_MAX_REFERENCE_TILE_COUNT = 4


def list_base_tiles(image_size: tuple[int, int], example_boxes: np.ndarray) -> dict[CropRegion, float]:
    """Return `list_tiles` at a size that depends on the (N, 4) `example_boxes` only if they are tiny. N may be 0."""
    tile_size = round(_DEFAULT_TILE_RATIO * min(image_size))
    tiles = list_tiles(tile_size, image_size)
    while len(example_boxes) and _compute_input_side(example_boxes, next(iter(tiles))) < _MIN_EXAMPLE_SIDE:
        tile_size = round(ZOOM_RATIO * tile_size)
        if tile_size < IMAGE_SIZE // 2 or len(finer_tiles := list_tiles(tile_size, image_size)) > _MAX_BASE_TILE_COUNT:
            break
        tiles = finer_tiles
    return tiles


def compute_zoom_tile_limit(base_crops: Sequence[CropRegion], example_boxes: np.ndarray) -> int:
    """With small examples, zoom tiles may cover the whole image. Otherwise they are for a few distant objects."""
    if _compute_input_side(example_boxes, base_crops[0]) < _SMALL_EXAMPLE_SIDE:
        return min(_ZOOM_TILE_COUNT * len(base_crops), _MAX_ZOOM_TILE_COUNT)
    return _ZOOM_TILE_COUNT


def select_reference_tiles(base_crops: Sequence[CropRegion], example_boxes: np.ndarray) -> list[CropRegion]:
    """Select the few tiles in which the examples are analyzed: for each one, the finest tile that contains it."""
    tile_indices = compute_containment(base_crops, example_boxes).argmax(0)[::-1]
    return [base_crops[index] for index in dict.fromkeys(tile_indices.tolist())][:_MAX_REFERENCE_TILE_COUNT]


def select_zoom_tiles(
    base_crop: CropRegion, image_size: tuple[int, int], boxes: np.ndarray, weights: np.ndarray, max_count: int
) -> list[CropRegion]:
    """Greedily select the tiles that contain the most weight of the (N, 4) XYXY `boxes`, in image pixels.

    Tiles lie on a lattice, so that another query usually selects tiles that are cached.
    """
    side = math.ceil(ZOOM_RATIO * max(base_crop.width, base_crop.height))
    width, height = (min(side, length) for length in image_size)
    lefts, tops = (
        np.linspace(0, slack, 1 + math.ceil(_ZOOM_POSITIONS_PER_TILE * slack / side)).round().astype(int).tolist()
        for slack in (image_size[0] - width, image_size[1] - height)
    )
    crops = [CropRegion(left, top, width, height) for top in tops for left in lefts]
    return select_covering_crops(crops, boxes, weights, image_size, max_count)


def rasterize_in_tile(shapes: Sequence[Geometry], crop: CropRegion) -> np.ndarray:
    """Return float32 (N, MASK_SIZE, MASK_SIZE) coverage, with a maximum of 1 for each shape that overlaps `crop`."""
    coverage = np.zeros((len(shapes), MASK_SIZE, MASK_SIZE), np.float32)
    bounds = shapely.box(crop.left, crop.top, crop.left + crop.width, crop.top + crop.height)
    for index in np.flatnonzero(shapely.intersects(shapes, bounds)).tolist():
        shape = shapely.transform(shapes[index], lambda points: crop.normalize_coords(points) * IMAGE_SIZE)
        (mask,) = downsample_masks(rasterize_shape(shape, IMAGE_SIZE, IMAGE_SIZE)[None], MASK_SIZE)
        coverage[index] = mask / max(mask.max(), 1e-3)
    return coverage


def _compute_input_side(boxes: np.ndarray, crop: CropRegion) -> float:
    return float(np.median(compute_longer_sides(boxes))) * IMAGE_SIZE / max(crop.width, crop.height)
