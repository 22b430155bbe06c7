"""Shapely helpers that discard the points and lines which set operations can produce."""

from collections.abc import Callable

import shapely
from shapely import Geometry, MultiPolygon, Polygon


def extract_polygons(shape: Geometry) -> list[Polygon]:
    """Return the polygons of positive area in any geometry, largest first."""
    if isinstance(shape, Polygon):
        return [shape] if shape.area > 0 else []
    polygons = [polygon for part in getattr(shape, "geoms", ()) for polygon in extract_polygons(part)]
    return sorted(polygons, key=lambda polygon: -polygon.area) if len(polygons) > 1 else polygons


def to_multipolygon(polygons: list[Polygon]) -> MultiPolygon:
    """Like `MultiPolygon(polygons)`, which is several times slower."""
    return shapely.multipolygons(polygons) if polygons else MultiPolygon()


def filter_holes(polygon: Polygon, should_keep: Callable[[Polygon], bool]) -> Polygon:
    if not shapely.get_num_interior_rings(polygon):
        return polygon
    return Polygon(polygon.exterior, [hole for hole in polygon.interiors if should_keep(Polygon(hole))])


def make_valid(shape: Geometry) -> Geometry:
    """Return `shape` if it is valid, or else a MultiPolygon with its self-intersections resolved."""
    return shape if shape.is_valid else to_multipolygon(extract_polygons(shapely.make_valid(shape)))
