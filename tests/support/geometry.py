"""Synthetic logits, prompts and hypothesis strategies for geometry tests."""

import cv2
import numpy as np
import shapely
from hypothesis import strategies as st

from ml_backend.polygons.contours import extract_contours
from ml_backend.polygons.postprocess import PolygonOptions, postprocess_polygon
from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion

CANVAS_SIZE = 200
SEEDS = st.integers(0, 10**6)


@st.composite
def boxes_within(draw, width, height):
    left, top = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
    return Box(left, top, draw(st.integers(left + 1, width)), draw(st.integers(top + 1, height)))


def generate_blob_logits(seed):
    """Return logits with several parts and holes, some of which touch the image border."""
    rng = np.random.default_rng(seed)
    coarse_logits = rng.normal(-0.3, 1, (rng.integers(3, 9),) * 2).astype(np.float32)
    return 10 * cv2.resize(coarse_logits, (CANVAS_SIZE, CANVAS_SIZE), interpolation=cv2.INTER_CUBIC)


def shape_to_logits(shape):
    """Return the signed distance of each pixel center from the boundary, positive inside."""
    centers = shapely.points(np.indices((CANVAS_SIZE, CANVAS_SIZE)).T + 0.5)
    signs = np.where(shapely.contains(shape, centers), 1, -1)
    return (shapely.distance(shape.boundary, centers) * signs).astype(np.float32)


def logits_to_polygon(logits, prompts=(), existing_shape=None):
    contours = extract_contours(logits, CropRegion(0, 0, CANVAS_SIZE, CANVAS_SIZE))
    return postprocess_polygon(contours, (CANVAS_SIZE, CANVAS_SIZE), prompts, PolygonOptions(), existing_shape)


def assert_valid_single_ring(shape):
    if not shape.is_empty:
        assert shape.geom_type == "Polygon"
        assert shape.is_valid
        assert not shape.interiors
        assert shapely.box(0, 0, CANVAS_SIZE, CANVAS_SIZE).covers(shape)
