"""Sub-pixel contour extraction from logits and masks."""

from typing import Any

import contourpy
import cv2
import numpy as np
import shapely
from shapely import MultiPolygon, Polygon

from ml_backend.polygons.geometry import extract_polygons, filter_holes, to_multipolygon
from ml_backend.structures.crop import CropRegion

MIN_REGION_AREA_RATIO = 0.002
"""Parts and holes below this fraction of the object's area are removed, unless they contain a prompt."""
_MIN_REGION_AREA = 2  # square pixels
_CONTOUR_OPTIONS: dict[str, Any] = {
    "mask": None,
    "corner_mask": False,
    "line_type": contourpy.LineType.Separate,
    "fill_type": contourpy.FillType.OuterOffset,
    "quad_as_tri": False,
    "z_interp": contourpy.ZInterp.Linear,
}


def extract_contours(logits: np.ndarray, crop: CropRegion) -> MultiPolygon:
    """Return the region where `logits > 0`, in image coordinates. `logits` is float32 (H, W) and covers `crop`."""
    box = CropRegion(0, 0, *logits.shape[::-1]).mask_to_box(logits > 0)
    if box is None:
        return MultiPolygon()
    # Each logit is located at its cell's center. A replicated border extends the contours to the crop's edge.
    rows = np.arange(int(box.top) - 1, int(box.bottom) + 1)
    columns = np.arange(int(box.left) - 1, int(box.right) + 1)
    ys = ((rows + 0.5) / logits.shape[0]).clip(0, 1)
    xs = ((columns + 0.5) / logits.shape[1]).clip(0, 1)
    padded_logits = cv2.copyMakeBorder(logits, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    values = padded_logits[rows[0] + 1 : rows[-1] + 2, columns[0] + 1 : columns[-1] + 2]

    # The `contourpy.contour_generator` factory is avoided, because it spends most of its time on masked arrays.
    grid = np.tile(xs, (len(ys), 1)), ys.repeat(len(xs)).reshape(values.shape), values.astype(float)
    generator = contourpy.SerialContourGenerator(*grid, **_CONTOUR_OPTIONS)
    polygons = []
    for points, ring_offsets in zip(*generator.filled(0, np.inf), strict=True):
        exterior, *holes = np.split(crop.denormalize_coords(np.asarray(points)), np.asarray(ring_offsets)[1:-1])
        polygons.append(Polygon(exterior, holes))
    return to_multipolygon(polygons)


def mask_to_polygons(mask: np.ndarray) -> MultiPolygon:
    """Return the foreground of a full-image bool (H, W) mask, in image coordinates."""
    return extract_contours(mask - np.float32(0.5), CropRegion(0, 0, *mask.shape[::-1]))


def remove_small_regions(
    shape: shapely.Geometry, foreground_points: np.ndarray, background_points: np.ndarray
) -> MultiPolygon:
    """Remove small parts and holes. The largest part is always kept.

    Args:
        shape: A geometry in image coordinates.
        foreground_points: (N, 2) image coordinates. A part that contains one is kept.
        background_points: (M, 2) image coordinates. A hole that contains one is kept.
    """
    parts = extract_polygons(shape)
    min_area = max(MIN_REGION_AREA_RATIO * shape.area, _MIN_REGION_AREA)

    def should_keep(region: Polygon, points: np.ndarray) -> bool:
        return region.area >= min_area or shapely.contains_xy(region, points).any()

    return to_multipolygon(
        [
            filter_holes(part, lambda hole: should_keep(hole, background_points))
            for part in parts
            if part is parts[0] or should_keep(part, foreground_points)
        ]
    )
