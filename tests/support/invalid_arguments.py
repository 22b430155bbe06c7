"""Values that are invalid for nearly every parameter of the Python API."""

import numpy as np
import shapely
from PIL import Image

INVALID_VALUES = [
    -1,
    10**400,
    float("nan"),
    1j,
    "text",
    "null\0character",
    "x" * 5000,
    b"bytes",
    {"x": 1},
    [None],
    [(1, 1), (2,)],
    [(1, 1), (2, float("inf")), (3, 1)],
    np.array(-1),
    np.array([["a", "b"]]),
    np.ones((4, 2), complex),
    Image.new("RGB", (0, 0)),
    shapely.Point(1, 1),
    shapely.Polygon([(0, 0), (4, 4), (4, 0), (0, 4)]),
]
