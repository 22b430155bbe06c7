"""A synthetic image with exact ground-truth shapes, in pixels."""

import io
from functools import cache

import cv2
import numpy as np
import shapely
from PIL import Image
from shapely import affinity
from skimage import data

from ml_backend.polygons.rasterize import rasterize_shape

SIZE = (900, 600)
ELLIPSE = affinity.scale(shapely.Point(180, 170).buffer(100, quad_segs=32), 1.2, 0.9)
RECTANGLE = shapely.box(620, 60, 840, 220)
OCCLUDER = shapely.box(200, 320, 224, 600)
OCCLUDED_RECTANGLE = shapely.box(60, 400, 360, 500).difference(OCCLUDER)
RING = shapely.Point(700, 440).buffer(110, quad_segs=32).difference(shapely.Point(700, 440).buffer(50, quad_segs=32))
CIRCLE = shapely.Point(470, 300).buffer(60, quad_segs=32)
_COLORS = [
    (ELLIPSE, (215, 60, 45)),
    (RECTANGLE, (40, 80, 200)),
    (OCCLUDED_RECTANGLE, (235, 200, 50)),
    (OCCLUDER, (25, 25, 30)),
    (RING, (130, 40, 170)),
    (CIRCLE, (245, 245, 240)),
]


@cache
def render_pixels():
    image = cv2.resize(data.grass(), SIZE)[..., None] * [0.2, 0.3, 0.2] + [60, 95, 60]
    for shape, color in _COLORS:
        image[rasterize_shape(shape, *SIZE)] = color
    image += np.random.default_rng(0).normal(0, 3, image.shape)
    return cv2.GaussianBlur(image.clip(0, 255).astype(np.uint8), (0, 0), 0.6)


def encode_image(image=None, kind="PNG", **options):
    buffer = io.BytesIO()
    (image or Image.fromarray(render_pixels())).save(buffer, kind, **options)
    return buffer.getvalue()


def compute_extreme_points(shape):
    """Return the leftmost, topmost, rightmost and lowest points of the contour, as (x, y)."""
    left, top, right, bottom = shape.bounds
    x, y = left + 0.4 * (right - left), top + 0.5 * (bottom - top)
    points = shapely.get_coordinates(shape)
    sides = [(0, left, (left, y)), (1, top, (x, top)), (0, right, (right, y)), (1, bottom, (x, bottom))]
    return [
        middle if shape.dwithin(shapely.Point(middle), 1e-6) else tuple(points[points[:, axis] == edge][0].tolist())
        for axis, edge, middle in sides
    ]


def polygon_iou(first, second):
    return first.intersection(second).area / first.union(second).area


def parse_polygon(result_item, size=SIZE):
    return shapely.Polygon(np.array(result_item["value"]["points"]) * size / 100)
