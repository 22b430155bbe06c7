"""Copy-paste augmentation. Pasted objects have exact masks and thin structures, which annotated masks lack.

In this module, an image or a foreground is uint8 RGB (H, W, 3), an alpha matte is float32 (H, W) in [0, 1], and a
mask is bool (H, W). A `center` is (x, y) and a `size` is a length, both in pixels of the image.
"""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from ml_backend.formats.images import read_image
from training.augmentation.thin_shapes import render_holes, render_thin_shape
from training.datasets.structures import ImageRecord, Instance

_SUPERSAMPLING_FACTOR = 3
_MIN_SOURCE_AREA = 2500
_MIN_HOST_AREA = 5000
_MAX_UPSCALE = 1.6
_SILHOUETTE_PROBABILITY = 0.3


class CopyPasteAugmenter:
    def __init__(
        self, image_records: list[ImageRecord], rng: np.random.Generator, silhouette_paths: Sequence[Path] = ()
    ) -> None:
        """`silhouette_paths` are images of white shapes on black, which replace some of the generated thin shapes."""
        self._image_records = image_records
        self._silhouette_paths = silhouette_paths
        self._rng = rng
        self._source_instances: list[tuple[ImageRecord, Instance]] = [
            (record, instance)
            for record in image_records
            for instance in record.instances
            if instance.ignore is None and instance.area >= _MIN_SOURCE_AREA
        ]

    def paste_object(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Paste a dataset instance or a synthetic shape at a random position. Return the new image and its mask."""
        rng = self._rng
        size = round(rng.uniform(0.3, 0.85) * min(image.shape[:2]))
        center = size / 2 + rng.random(2) * (np.array(image.shape[1::-1]) - size)
        if self._source_instances and rng.random() < 0.6:
            foreground, alpha = self._sample_cutout(image, center, size)
            if rng.random() < 0.15:
                alpha = alpha * (1 - _translate_matte(render_holes(size, rng), image.shape, center))
            if rng.random() < 0.4:
                image, foreground, alpha = self._add_adjacent_cutout(image, foreground, alpha, size)
            if rng.random() < 0.6:
                foreground, alpha = self._add_thin_structures(foreground, alpha, size)
            return _blend_foreground(image, foreground, alpha, rng.uniform(0.3, 0.9)), alpha > 0.5

        # A synthetic shape, often with low contrast and with similar shapes next to it as distractors.
        size = round(size * rng.uniform(0.35, 1))
        foreground = self._sample_texture(image)
        blur_sigma = rng.uniform(0.3, 1 + size / 50 * rng.random())
        for _ in range(rng.choice([0, 0, 1, 2, 4])):
            angle = rng.uniform(0, 2 * np.pi)
            distractor_center = center + size * rng.uniform(0.65, 1.1) * np.array([np.cos(angle), np.sin(angle)])
            distractor = cv2.convertScaleAbs(foreground, alpha=rng.uniform(0.75, 1.25))
            distractor_alpha = self._sample_shape_alpha(image, distractor_center, size)
            image = _blend_foreground(image, distractor, distractor_alpha, blur_sigma)
        alpha = self._sample_shape_alpha(image, center, size)
        return _blend_foreground(image, foreground, alpha, blur_sigma), alpha > 0.5

    def paste_thin_object(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Paste a shape with thin parts and gaps, sometimes beside a similar one. Return the new image and its mask."""
        rng = self._rng
        size = round(rng.uniform(0.35, 0.95) * min(image.shape[:2]))
        center = size / 2 + rng.random(2) * (np.array(image.shape[1::-1]) - size)
        foreground = self._sample_texture(image, min_opacity=0.7)
        blur_sigma = rng.uniform(0.3, 1.2)
        if rng.random() < 0.25:
            direction = rng.normal(size=2)
            distractor_center = center + size * rng.uniform(0.7, 1) * direction / np.linalg.norm(direction)
            distractor_alpha = _translate_matte(self._sample_thin_matte(size), image.shape, distractor_center)
            image = _blend_foreground(image, foreground, distractor_alpha, blur_sigma)
        alpha = _translate_matte(self._sample_thin_matte(size), image.shape, center)
        if self._source_instances and rng.random() < 0.3:
            cutout, cutout_alpha = self._sample_cutout(image, center, size * rng.uniform(0.3, 0.7))
            foreground, alpha = (
                _blend_foreground(foreground, cutout, cutout_alpha, 0.5),
                np.maximum(alpha, cutout_alpha),
            )
        return _blend_foreground(image, foreground, alpha, blur_sigma), alpha > 0.5

    def paste_pattern(self, image: np.ndarray, host_mask: np.ndarray) -> np.ndarray:
        """Paste a thin shape or patches that stay within the host instance, and so belong to it.

        Without these, a model learns that everything between thin structures is background.
        """
        rng = self._rng
        left, top, width, height = cv2.boundingRect(host_mask.view(np.uint8))
        size = max(8, round(rng.uniform(0.6, 1.2) * max(width, height)))
        matte = self._sample_thin_matte(size) if rng.random() < 0.65 else render_holes(size, rng)
        center = np.array([left, top]) + rng.uniform(0.3, 0.7, 2) * (width, height)
        alpha = _translate_matte(matte, image.shape, center) * cv2.erode(host_mask.view(np.uint8), np.ones((3, 3)))
        return _blend_foreground(image, self._sample_texture(image), alpha, rng.uniform(0.3, 1.2))

    def paste_low_contrast_region(self, image: np.ndarray, host_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Paste a magnified patch of the host instance onto itself. Return the new image and the patch's mask.

        A click on such a region is ambiguous between the region and its host.
        """
        rng = self._rng
        image_size = image.shape[1::-1]
        host_pixels = np.argwhere(host_mask)[:, ::-1]
        center = rng.choice(host_pixels) if len(host_pixels) > _MIN_HOST_AREA else rng.uniform(0.2, 0.8, 2) * image_size
        size = np.exp(rng.uniform(np.log(0.1), np.log(0.45))) * min(image_size)
        transform = cv2.getRotationMatrix2D(center.tolist(), rng.normal(0, 20), rng.uniform(1, 3))
        foreground = cv2.warpAffine(image, transform, image_size, borderMode=cv2.BORDER_REFLECT)
        channel_gains = np.exp(rng.choice([-1, 1]) * rng.uniform(0.08, 0.5)) * rng.uniform(0.92, 1.08, 3)
        foreground = cv2.transform(foreground, np.diag(channel_gains))
        alpha = self._sample_shape_alpha(image, center, size)
        blur_sigma = 0.5 + size / 25 * rng.random()
        return _blend_foreground(image, foreground, alpha, blur_sigma), alpha > 0.5

    def paste_occluder(self, image: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Paste a dataset instance or a bar in front of `mask`. Return the new image and the occluder's mask."""
        rng = self._rng
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        center = (x, y) + rng.random(2) * (width, height)
        size = max(width, height)
        if self._source_instances and rng.random() < 0.5:
            foreground, alpha = self._sample_cutout(image, center, size * rng.uniform(0.3, 0.8))
        else:
            half_extent = rng.normal(0, size, 2)
            endpoints = np.array([center - half_extent, center + half_extent])
            foreground = self._sample_texture(image)
            alpha = _rasterize_alpha(image.shape, endpoints, size * rng.uniform(0.015, 0.08))
        return _blend_foreground(image, foreground, alpha, 0.5), alpha > 0.5

    def _sample_thin_matte(self, size: int) -> np.ndarray:
        rng, paths = self._rng, self._silhouette_paths
        if not paths or rng.random() > _SILHOUETTE_PROBABILITY:
            return render_thin_shape(size, rng)
        silhouette = np.rot90(read_image(paths[int(rng.integers(len(paths)))])[..., 0], int(rng.integers(4)))
        return cv2.resize(silhouette.astype(np.float32) / 255, (size, size), interpolation=cv2.INTER_AREA)

    def _sample_cutout(self, image: np.ndarray, center: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the foreground and alpha matte of a random instance, rotated, scaled and moved to `center`."""
        record, instance = self._source_instances[self._rng.integers(len(self._source_instances))]
        mask = instance.decode_mask().view(np.uint8)
        x, y, width, height = cv2.boundingRect(mask)
        source_center = (x + width / 2, y + height / 2)
        scale = min(size / max(width, height), _MAX_UPSCALE)
        transform = cv2.getRotationMatrix2D(source_center, self._rng.normal(0, 15), scale)
        transform[:, 2] += center - source_center
        # The matte is slightly eroded, to exclude the source image's background.
        alpha = np.clip(3 * cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.9) - 1.3, 0, 1)
        image_size = image.shape[1::-1]
        foreground = cv2.warpAffine(read_image(record.path), transform, image_size, borderMode=cv2.BORDER_REFLECT)
        return foreground, cv2.warpAffine(alpha, transform, image_size)

    def _add_adjacent_cutout(
        self, image: np.ndarray, foreground: np.ndarray, alpha: np.ndarray, size: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Put an instance behind the object's boundary, as a part of it or as background. Only prompts tell which.

        Returns:
            The new image, foreground and alpha matte.
        """
        rng = self._rng
        boundary_pixels = np.argwhere((alpha > 0.1) & (alpha < 0.9))[:, ::-1]
        if not len(boundary_pixels):
            return image, foreground, alpha
        cutout, cutout_alpha = self._sample_cutout(image, rng.choice(boundary_pixels), size * rng.uniform(0.3, 0.8))
        if rng.random() < 0.5:
            return _blend_foreground(image, cutout, cutout_alpha, 0.5), foreground, alpha
        return image, _blend_foreground(cutout, foreground, alpha, 0.5), np.maximum(alpha, cutout_alpha)

    def _add_thin_structures(
        self, foreground: np.ndarray, alpha: np.ndarray, size: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add 1 to 4 thin curves that extend outward from the object, in its colors. Modifies `foreground`."""
        rng = self._rng
        interior_pixels = np.argwhere(alpha > 0.9)[:, ::-1]
        for _ in range(rng.integers(1, 5) if len(interior_pixels) else 0):
            start = rng.choice(interior_pixels)
            outward_angle = np.arctan2(*(start - interior_pixels.mean(0))[::-1])
            angles = outward_angle + np.cumsum(rng.normal(0, 0.18, 12))
            steps = np.stack([np.cos(angles), np.sin(angles)], 1) * size * rng.uniform(0.02, 0.05)
            curve_points = start + np.cumsum(steps, 0) - steps[0]
            curve_alpha = _rasterize_alpha(alpha.shape, curve_points, size * rng.uniform(0.007, 0.035))
            added_mask = (curve_alpha > 0) & (alpha < 0.9)
            color = foreground[start[1], start[0]] * rng.uniform(0.6, 1.1)
            foreground[added_mask] = np.clip(color + rng.normal(0, 5, (added_mask.sum(), 1)), 0, 255)
            alpha = np.maximum(alpha, curve_alpha)
        return foreground, alpha

    def _sample_shape_alpha(self, image: np.ndarray, center: np.ndarray, size: float) -> np.ndarray:
        """Return the alpha matte of a random rectangle, convex heptagon or smooth blob."""
        rng = self._rng
        if rng.random() < 0.2:
            angles = np.pi * (np.arange(4) / 2 + 0.25) if rng.random() < 0.6 else np.sort(rng.uniform(0, 6.3, 7))
            radii = np.ones(len(angles))
        else:
            angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
            harmonics = [
                rng.normal(0, 0.16 / order) * np.cos(order * angles + rng.uniform(0, 6.3)) for order in range(2, 8)
            ]
            radii = 1 + rng.uniform(0.2, 1.3) * np.sum(harmonics, axis=0)
        # Vertices are complex numbers x + iy, so that a rotation is a multiplication.
        vertices = radii * (np.cos(angles) + 1j * rng.uniform(0.5, 1) * np.sin(angles)) * size / 2
        vertices *= np.exp(1j * rng.choice([0, rng.uniform(0, np.pi)], p=[0.15, 0.85]))
        return _rasterize_alpha(image.shape, center + np.stack([vertices.real, vertices.imag], 1), None)

    def _sample_texture(self, image: np.ndarray, min_opacity: float = 0.3) -> np.ndarray:
        """Return an upscaled patch of a random dataset image, opaque or blended with `image`."""
        rng = self._rng
        source = read_image(self._image_records[rng.integers(len(self._image_records))].path)
        height, width = (max(1, round(side * rng.uniform(0.05, 0.6))) for side in source.shape[:2])
        y, x = rng.integers(0, np.array(source.shape[:2]) - (height, width) + 1)
        patch = cv2.resize(source[y : y + height, x : x + width], image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
        opacity = min(1, rng.uniform(min_opacity, 1.6))
        return cv2.addWeighted(patch, opacity, image, 1 - opacity, rng.normal(0, 25))


def _blend_foreground(image: np.ndarray, foreground: np.ndarray, alpha: np.ndarray, blur_sigma: float) -> np.ndarray:
    blurred_alpha = cv2.GaussianBlur(alpha, (0, 0), blur_sigma)
    return cv2.blendLinear(foreground, image, blurred_alpha, 1 - blurred_alpha)


def _translate_matte(matte: np.ndarray, image_shape: tuple[int, ...], center: np.ndarray) -> np.ndarray:
    """Return an alpha matte of the image's size, with the square `matte` at `center`."""
    translation = np.column_stack([np.eye(2), np.rint(center - len(matte) / 2)])
    return cv2.warpAffine(matte, translation, image_shape[1::-1], flags=cv2.INTER_NEAREST)


def _rasterize_alpha(image_shape: tuple[int, ...], points: np.ndarray, thickness: float | None) -> np.ndarray:
    """Return the antialiased matte of a polyline through (N, 2) `points`, or of their polygon if no `thickness`."""
    height, width = image_shape[:2]
    canvas = np.zeros((height * _SUPERSAMPLING_FACTOR, width * _SUPERSAMPLING_FACTOR), np.uint8)
    contours = [np.rint(points * _SUPERSAMPLING_FACTOR).astype(np.int32)]
    if thickness is None:
        cv2.fillPoly(canvas, contours, 255)
    else:
        cv2.polylines(canvas, contours, False, 255, round(max(thickness, 1.5) * _SUPERSAMPLING_FACTOR))
    return cv2.resize(canvas, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32) / 255
