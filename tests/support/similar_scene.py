"""One scene of `scattered_shapes` that all tests of the search for similar objects share, so it is encoded once."""

import numpy as np
import shapely

from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.rasterize import decode_rle
from tests.support.scattered_shapes import generate_scene
from tests.support.synthetic_image import polygon_iou

IMAGE, _OBJECTS = generate_scene(0)
DISCS, SQUARES = (
    [mask_to_polygons(np.ascontiguousarray(decode_rle(item.mask))) for item in _OBJECTS if item.label == label]
    for label in ("disc", "square")
)


def list_disc_indices(shapes):
    """Return the sorted indices into `DISCS` that `shapes` match, with -1 for each shape that matches no disc."""
    ious = [[polygon_iou(shapely.make_valid(shape), disc) for disc in DISCS] for shape in shapes]
    return sorted(int(np.argmax(row)) if max(row) > 0.8 else -1 for row in ious)
