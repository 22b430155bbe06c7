"""Conversion of any shape to one simple ring: thin bridges join its parts, and keyhole cuts open its holes."""

import numpy as np
import shapely
from shapely import Geometry, LineString, Polygon

from ml_backend.polygons.geometry import extract_polygons, make_valid

BRIDGE_WIDTH = 0.02
"""Width of bridges and keyholes, in pixels."""
_MIN_BRIDGE_PERIMETER = 20 * BRIDGE_WIDTH
_KEYHOLE_CANDIDATE_COUNT = 16
_MAX_FRAGMENT_AREA = 0.01  # square pixels that a keyhole may disconnect


def to_single_ring(shape: Geometry, image_bounds: Polygon) -> Polygon:
    """Return a polygon without holes. `shape` must lie within `image_bounds`, to which the bridges are clipped."""
    parts = extract_polygons(shape)
    for _ in range(len(parts) - 1):
        if len(parts) > 1:
            shortest_line = shapely.shortest_line(parts[0], shapely.MultiPolygon(parts[1:]))
            bridge = _buffer_line(shortest_line).intersection(image_bounds)
            parts = extract_polygons(shapely.union_all([*parts, bridge]))
    return cut_keyholes(parts[0]) if parts else Polygon()


def cut_keyholes(polygon: Polygon) -> Polygon:
    """Connect every hole to the exterior with a thin cut."""
    while polygon.interiors:
        polygon = _cut_keyhole(polygon)
    return polygon


def to_flat_rings(shape: Geometry) -> list[list[float]]:
    """Return COCO polygons: one list [x1, y1, x2, y2, ...] per part, with a keyhole to each hole."""
    return [
        shapely.get_coordinates(cut_keyholes(part))[:-1].round(4).ravel().tolist() for part in extract_polygons(shape)
    ]


def find_bridges(shape: Geometry) -> list[Polygon]:
    """Return the sections of `shape` that are as thin as a bridge, found by a morphological opening."""
    opened = make_valid(shape.buffer(-BRIDGE_WIDTH, join_style="mitre").buffer(2 * BRIDGE_WIDTH, join_style="mitre"))
    return [section for section in extract_polygons(shape.difference(opened)) if section.length > _MIN_BRIDGE_PERIMETER]


def _cut_keyhole(polygon: Polygon) -> Polygon:
    """Open the hole nearest the exterior with the shortest cut that keeps the polygon connected, or else fill it."""
    other_holes = list(polygon.interiors)
    hole = other_holes.pop(int(shapely.distance(other_holes, polygon.exterior).argmin()))
    fractions = np.arange(_KEYHOLE_CANDIDATE_COUNT) / _KEYHOLE_CANDIDATE_COUNT
    start_points = shapely.line_interpolate_point(hole, fractions, normalized=True)
    for line in sorted(shapely.shortest_line([hole, *start_points], polygon.exterior), key=shapely.length):
        largest_part, *fragments = extract_polygons(polygon.difference(_buffer_line(line))) or [polygon]
        if len(largest_part.interiors) <= len(other_holes) and sum(shapely.area(fragments)) < _MAX_FRAGMENT_AREA:
            return largest_part
    return Polygon(polygon.exterior, other_holes)


def _buffer_line(line: LineString) -> Polygon:
    return line.buffer(BRIDGE_WIDTH / 2, cap_style="square")
