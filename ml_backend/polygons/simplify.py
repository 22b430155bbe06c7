"""Polygon simplification: Douglas-Peucker, followed by least-squares edge fitting and corner sharpening.

Point arrays are float64 (N, 2) in image pixels. `points` is a dense ring whose last point repeats the first, and
`vertices` is a simplified ring without that repetition.
"""

import numpy as np
import shapely
from shapely import Geometry, Polygon

from ml_backend.polygons.geometry import extract_polygons, make_valid

MAX_VERTICES = 400
_TOLERANCE_GROWTH = 1.5  # per retry, while a shape exceeds MAX_VERTICES
_MIN_TOLERANCE = 1e-3
_MIN_CLOSED_RING_POINTS = 4
_MAX_COARSE_VERTICES = 6
_FIT_REGULARIZATION = 0.03  # keeps the system solvable where adjacent edges are collinear
_COLLINEAR_REMOVAL_PASSES = 3

# Multiples of the simplification tolerance.
_COARSE_TOLERANCE_FACTOR = 5
_COARSE_MEAN_ERROR_FACTOR = 0.55
_COLLINEAR_TOLERANCE_FACTOR = 0.6
_MAX_VERTEX_SHIFT_FACTOR = 2
_MAX_BEVEL_LENGTH_FACTOR = 10

_MIN_EDGE_TO_BEVEL_RATIO = 5
_MIN_CORNER_SINE = 0.5


def compute_simplification_tolerance(shape: Geometry, detail: float) -> float:
    """Return a tolerance in pixels. It grows with the fourth root of the area, so the vertex count grows slowly."""
    return 0.07 * shape.area**0.25 / detail


def simplify_shape(shape: Geometry, tolerance: float) -> Geometry:
    """Return a valid simplified shape. `tolerance` (pixels) is raised as needed to stay within MAX_VERTICES."""
    while True:
        simplified = shapely.union_all([_simplify_polygon(polygon, tolerance) for polygon in extract_polygons(shape)])
        if shapely.get_num_coordinates(simplified) <= MAX_VERTICES or tolerance > shape.area**0.5:
            return simplified
        tolerance *= _TOLERANCE_GROWTH


def _simplify_polygon(polygon: Polygon, tolerance: float) -> Geometry:
    exterior, *holes = (_simplify_ring(shapely.get_coordinates(ring), tolerance) for ring in shapely.get_rings(polygon))
    return make_valid(Polygon(exterior)).difference(shapely.union_all([make_valid(Polygon(hole)) for hole in holes]))


def _simplify_ring(ring_points: np.ndarray, tolerance: float) -> np.ndarray:
    # Douglas-Peucker keeps the first point, so start at the likeliest corner: the point farthest from the mean.
    start_index = int(np.square(ring_points - ring_points.mean(0)).sum(1).argmax())
    points = np.concatenate([ring_points[start_index:-1], ring_points[: start_index + 1]])
    # Shapely preserves the z coordinate, which carries each point's index.
    indexed_line = shapely.linestrings(np.column_stack([points, np.arange(len(points))]))

    def run_douglas_peucker(epsilon: float) -> np.ndarray:
        line = shapely.simplify(indexed_line, epsilon, preserve_topology=False)
        return shapely.get_coordinates(line, include_z=True)[:, 2].astype(int)

    # Represent a box or a sign by its few corners alone, if the edges between them have a low mean error.
    coarse_tolerance = _COARSE_TOLERANCE_FACTOR * tolerance
    corner_indices = run_douglas_peucker(coarse_tolerance)
    if _MIN_CLOSED_RING_POINTS <= len(corner_indices) <= _MAX_COARSE_VERTICES + 1:
        vertices = _refine_vertices(points, corner_indices, coarse_tolerance)
        mean_error = shapely.distance(shapely.points(points[::4]), shapely.linearrings(vertices)).mean()
        if mean_error < _COARSE_MEAN_ERROR_FACTOR * tolerance:
            return vertices

    keep_indices = run_douglas_peucker(tolerance)
    if len(keep_indices) < _MIN_CLOSED_RING_POINTS:
        return _simplify_ring(ring_points, tolerance / 3) if tolerance > _MIN_TOLERANCE else ring_points
    return _refine_vertices(points, keep_indices, tolerance)


def _refine_vertices(points: np.ndarray, keep_indices: np.ndarray, tolerance: float) -> np.ndarray:
    vertices = _fit_edges(points, keep_indices, tolerance)
    vertices = _remove_collinear_vertices(vertices, _COLLINEAR_TOLERANCE_FACTOR * tolerance)
    return _sharpen_corners(vertices, tolerance)


def _fit_edges(points: np.ndarray, keep_indices: np.ndarray, tolerance: float) -> np.ndarray:
    """Fit each edge to the points that it replaces. Douglas-Peucker's chords are biased to the inside of curves."""
    vertices, edges = points[keep_indices[:-1]], np.diff(points[keep_indices], axis=0)
    edge_lengths = np.maximum(np.linalg.norm(edges, axis=1), 1e-9)
    normals = edges[:, ::-1] * (1, -1) / edge_lengths[:, None]

    # Regress the normal offsets of the dense segments on their position along the edge (-0.5 to 0.5, variance 1/12).
    edge_indices = np.repeat(np.arange(len(vertices)), np.diff(keep_indices))
    midpoints = (points[:-1] + points[1:]) / 2 - vertices[edge_indices]
    segment_weights = np.linalg.norm(np.diff(points, axis=0), axis=1) / edge_lengths[edge_indices]
    positions = np.clip((midpoints * edges[edge_indices]).sum(1) / edge_lengths[edge_indices] ** 2, 0, 1) - 0.5
    weighted_offsets = (midpoints * normals[edge_indices]).sum(1) * segment_weights
    intercepts = np.bincount(edge_indices, weighted_offsets)
    slopes = 12 * np.bincount(edge_indices, weighted_offsets * positions)

    # Solve the normal equations of each vertex for its outgoing (roll 0) and incoming (roll 1) edge, by edge length.
    lhs, rhs = _FIT_REGULARIZATION * np.eye(2), np.zeros_like(vertices)
    for roll, endpoint_offsets in ((0, intercepts - slopes / 2), (1, intercepts + slopes / 2)):
        edge_normals = _roll_rows(normals, roll)
        edge_weights = (_roll_rows(edge_lengths, roll) / (edge_lengths + _roll_rows(edge_lengths, 1)))[:, None]
        lhs = lhs + edge_weights[..., None] * edge_normals[:, :, None] * edge_normals[:, None, :]
        rhs += edge_weights * edge_normals * _roll_rows(endpoint_offsets, roll)[:, None]
    max_shift = _MAX_VERTEX_SHIFT_FACTOR * tolerance
    return vertices + np.clip(np.linalg.solve(lhs, rhs[..., None])[..., 0], -max_shift, max_shift)


def _remove_collinear_vertices(vertices: np.ndarray, tolerance: float) -> np.ndarray:
    """Remove vertices within `tolerance` of the chord between their neighbors, never two adjacent ones per pass."""
    for _ in range(_COLLINEAR_REMOVAL_PASSES):
        previous_vertices = _roll_rows(vertices, 1)
        chords, incoming_edges = _roll_rows(vertices, -1) - previous_vertices, vertices - previous_vertices
        projections = np.clip((incoming_edges * chords).sum(1) / np.maximum((chords * chords).sum(1), 1e-18), 0, 1)
        deviations = np.linalg.norm(incoming_edges - projections[:, None] * chords, axis=1)
        is_local_minimum = (deviations < _roll_rows(deviations, 1)) & (deviations <= _roll_rows(deviations, -1))
        is_removable = (deviations < tolerance) & is_local_minimum
        if not is_removable.any() or len(vertices) - is_removable.sum() < 3:
            break
        vertices = vertices[~is_removable]
    return vertices


def _sharpen_corners(vertices: np.ndarray, tolerance: float) -> np.ndarray:
    """Replace each bevel (a short edge between two long ones) by their intersection. Predicted corners are rounded."""
    edges = _roll_rows(vertices, -1) - vertices
    lengths = np.linalg.norm(edges, axis=1)
    previous_edges, next_edges = _roll_rows(edges, 1), _roll_rows(edges, -1)
    previous_lengths, next_lengths = _roll_rows(lengths, 1), _roll_rows(lengths, -1)
    turn_products = _cross_2d(previous_edges, next_edges)
    is_corner = np.abs(turn_products) > _MIN_CORNER_SINE * previous_lengths * next_lengths
    is_short = lengths < _MAX_BEVEL_LENGTH_FACTOR * tolerance
    has_long_neighbors = _MIN_EDGE_TO_BEVEL_RATIO * lengths < np.minimum(previous_lengths, next_lengths)
    bevel_indices = np.flatnonzero(is_corner & is_short & has_long_neighbors)

    extensions = _cross_2d(edges[bevel_indices], next_edges[bevel_indices]) / turn_products[bevel_indices]
    vertices = vertices.copy()
    vertices[bevel_indices] += extensions[:, None] * previous_edges[bevel_indices]
    return np.delete(vertices, (bevel_indices + 1) % len(vertices), axis=0)


def _roll_rows(array: np.ndarray, shift: int) -> np.ndarray:
    """Like `np.roll(array, shift, 0)`, whose overhead dominates on arrays of this size."""
    return np.concatenate([array[-shift:], array[:-shift]])


def _cross_2d(vectors1: np.ndarray, vectors2: np.ndarray) -> np.ndarray:
    return vectors1[:, 0] * vectors2[:, 1] - vectors1[:, 1] * vectors2[:, 0]
