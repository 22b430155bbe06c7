"""Random shapes with thin parts, gaps and holes, as float32 alpha mattes of shape (size, size).

Points are complex numbers x + iy, so that a rotation is a multiplication. The matte spans -1 to 1 on both axes.
"""

import cv2
import numpy as np

_SUPERSAMPLING_FACTOR = 2
_MIN_LINE_PIXELS = 1.5


class _Canvas:
    def __init__(self, size: int, rotation: float) -> None:
        self._size = size
        self._pixels = np.zeros((_SUPERSAMPLING_FACTOR * size,) * 2, np.uint8)
        self._transform = np.exp(1j * rotation) * len(self._pixels) / 2

    def draw_polygon(self, points: np.ndarray) -> None:
        cv2.fillPoly(self._pixels, [self._to_pixels(points)], 255)

    def draw_curve(self, points: np.ndarray, width: float) -> None:
        thickness = round(_SUPERSAMPLING_FACTOR * max(width * self._size / 2, _MIN_LINE_PIXELS))
        cv2.polylines(self._pixels, [self._to_pixels(points)], False, 255, thickness)

    def to_matte(self) -> np.ndarray:
        return cv2.resize(self._pixels, (self._size,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32) / 255

    def _to_pixels(self, points: np.ndarray) -> np.ndarray:
        points = points * self._transform
        return np.rint(np.stack([points.real, points.imag], 1) + len(self._pixels) / 2).astype(np.int32)


def render_thin_shape(size: int, rng: np.random.Generator) -> np.ndarray:
    """Render a plant, a body with limbs, a frame with wheels, or a lattice."""
    canvas = _Canvas(size, rng.uniform(0, 2 * np.pi))
    draw_functions = (_draw_plant, _draw_limbed_body, _draw_wheeled_frame, _draw_lattice)
    draw_functions[rng.choice(len(draw_functions), p=[0.36, 0.28, 0.22, 0.14])](canvas, rng)
    return canvas.to_matte()


def render_holes(size: int, rng: np.random.Generator) -> np.ndarray:
    """Render a few ellipses, triangles and slits, to subtract from an object's matte."""
    canvas = _Canvas(size, 0)
    for _ in range(rng.integers(1, 7)):
        center, axis = _sample_point(rng, 0.6), rng.uniform(0.05, 0.3) * _sample_direction(rng)
        canvas.draw_polygon(_create_ellipse(center, axis, rng.uniform(0.15, 1), int(rng.choice([3, 4, 24]))))
    return canvas.to_matte()


def _draw_plant(canvas: _Canvas, rng: np.random.Generator) -> None:
    spread = rng.uniform(0.6, np.pi)
    root = -0.7 * (1 - spread / np.pi)
    stem_width, leaf_length = rng.uniform(0.008, 0.035), np.exp(rng.uniform(np.log(0.08), np.log(0.4)))
    leaf_aspect = rng.uniform(0.12, 0.6)
    for _ in range(rng.integers(2, 8)):
        stem = _sample_curve(rng, root, rng.uniform(-spread, spread), rng.uniform(0.4, 1) * (0.8 - root), 0.15)
        canvas.draw_curve(stem, stem_width)
        for index in [len(stem) - 1, *rng.integers(3, len(stem), rng.poisson(0.7 / leaf_length))]:
            axis = leaf_length * rng.uniform(0.3, 0.6) * np.exp(1j * rng.normal(np.angle(stem[index] - root), 0.9))
            canvas.draw_polygon(_create_ellipse(stem[index] + 0.9 * axis, axis, leaf_aspect, int(rng.choice([6, 20]))))


def _draw_limbed_body(canvas: _Canvas, rng: np.random.Generator) -> None:
    body = _create_ellipse(0, rng.uniform(0.15, 0.55), rng.uniform(0.3, 0.9), 40)
    canvas.draw_polygon(body)
    base_width = np.exp(rng.uniform(np.log(0.02), np.log(0.13)))
    for start in rng.choice(body, rng.integers(3, 10)):
        limb = _sample_curve(rng, 0.8 * start, rng.normal(np.angle(start), 0.5), rng.uniform(0.3, 0.65), 0.3)
        for index, width in enumerate(np.linspace(1.3, rng.uniform(0.2, 0.8), len(limb) - 1) * base_width):
            canvas.draw_curve(limb[index : index + 2], width)


def _draw_wheeled_frame(canvas: _Canvas, rng: np.random.Generator) -> None:
    tube_width, aspect = rng.uniform(0.02, 0.08), rng.uniform(0.5, 1)
    radius = rng.uniform(0.25, 0.42)
    hubs = np.array([radius - 0.9, 0.9 - radius])
    for hub in hubs[: rng.integers(1, 3)]:
        rim = _create_ellipse(hub, radius * 1j, aspect, 48)
        canvas.draw_curve(np.append(rim, rim[0]), tube_width * rng.uniform(0.7, 1.5))
        for rim_point in rim[:: rng.choice([4, 6, 8, 16, 48])]:
            canvas.draw_curve(np.array([hub, rim_point]), tube_width * 0.3)
    joints = np.array([*hubs, *(_sample_point(rng, 0.7) for _ in range(rng.integers(2, 5)))])
    for _ in range(2):
        canvas.draw_curve(rng.permutation(joints), tube_width)


def _draw_lattice(canvas: _Canvas, rng: np.random.Generator) -> None:
    corners = np.array([[-1 - 1j, 1 - 1j], [-1 + 1j, 1 + 1j]]) * 0.55 + rng.normal(0, 0.09, (2, 2, 2)) @ (1, 1j)
    for start_edge, end_edge in (corners, corners.T):
        bar_count = rng.integers(2, 8)
        width = rng.uniform(0.015, 0.4 / bar_count)
        for start, end in np.linspace((start_edge[0], end_edge[0]), (start_edge[1], end_edge[1]), bar_count):
            canvas.draw_curve(np.array([start, end + (end - start) * rng.choice([0, 0.2])]), width)


def _sample_curve(
    rng: np.random.Generator, start: complex, angle: float, length: float, angle_std: float
) -> np.ndarray:
    """Return 11 points of a random walk, whose direction changes by `angle_std` per step."""
    steps = np.exp(1j * (angle + np.cumsum(rng.normal(0, angle_std, 10)))) * length / 10
    return start + np.append(0, np.cumsum(steps))


def _create_ellipse(center: complex, axis: complex, aspect: float, vertex_count: int) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    return center + axis * (np.cos(angles) + 1j * aspect * np.sin(angles))


def _sample_direction(rng: np.random.Generator) -> complex:
    return complex(np.exp(2j * np.pi * rng.random()))


def _sample_point(rng: np.random.Generator, max_radius: float) -> complex:
    return max_radius * rng.random() ** 0.5 * _sample_direction(rng)
