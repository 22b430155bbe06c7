"""The image region that is resized to the model's square input, and conversions to and from its coordinates.

Image coordinates are (x, y) in pixels from the top-left corner. Normalized coordinates span 0 to 1 across a crop.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from ml_backend.structures.boxes import Box
from ml_backend.structures.constants import BACKGROUND_LOGIT, IMAGE_SIZE

CONTEXT_PIXELS = 5
"""Added to the relative margin on each side, so that tiny objects have context too."""
MAX_ASPECT_RATIO = 2
_MIN_SNAPPED_MARGIN = 0.09
_MIN_GRID_STEPS = 8  # a crop's side spans 8 to 16 steps of the snapping grid
_UNBOUNDED_SIZE = 1 << 30
_MAX_CUBIC_DOWNSCALE = 1.25  # beyond this factor, cubic interpolation aliases


@dataclass(frozen=True)
class CropRegion:
    left: int
    top: int
    width: int
    height: int

    @classmethod
    def from_box(
        cls, box: Box, margin: float, image_width: int, image_height: int, context_pixels: int = CONTEXT_PIXELS
    ) -> "CropRegion":
        """Pad `box` on each side by `margin` times its size plus `context_pixels`, and clip it to the image.

        Before clipping, the shorter side is extended to keep the aspect ratio within MAX_ASPECT_RATIO.
        """
        width, height = (side * (1 + 2 * margin) + 2 * context_pixels for side in (box.width, box.height))
        width, height = max(width, height / MAX_ASPECT_RATIO), max(height, width / MAX_ASPECT_RATIO)
        left, right = _compute_clipped_interval((box.left + box.right) / 2, width, image_width)
        top, bottom = _compute_clipped_interval((box.top + box.bottom) / 2, height, image_height)
        return cls(left, top, right - left, bottom - top)

    @classmethod
    def from_box_snapped(cls, box: Box, image_width: int, image_height: int) -> "CropRegion":
        """Pad `box` and snap it outward to a power-of-two grid. The margin is BOX_CROP_MARGIN on average.

        Similar boxes get the same crop, so few candidates need prefetching after the third extreme click.
        """
        min_crop = cls.from_box(box, _MIN_SNAPPED_MARGIN, _UNBOUNDED_SIZE, _UNBOUNDED_SIZE)
        left, right = _snap_interval(min_crop.left, min_crop.width, image_width)
        top, bottom = _snap_interval(min_crop.top, min_crop.height, image_height)
        return cls(left, top, right - left, bottom - top)

    @property
    def slices(self) -> tuple[slice, slice]:
        """Row and column slices into the image."""
        return np.s_[self.top : self.top + self.height, self.left : self.left + self.width]

    @property
    def area(self) -> int:
        return self.width * self.height

    def contains(self, other: "CropRegion") -> bool:
        return (
            self.left <= other.left
            and self.top <= other.top
            and other.left + other.width <= self.left + self.width
            and other.top + other.height <= self.top + self.height
        )

    def normalize_coords(self, points: np.ndarray) -> np.ndarray:
        """Convert (N, 2) image coordinates to float64 normalized coordinates."""
        return (points - (self.left, self.top)) / (self.width, self.height)

    def denormalize_coords(self, normalized_points: np.ndarray) -> np.ndarray:
        """Convert (N, 2) normalized coordinates to image coordinates."""
        return normalized_points * (self.width, self.height) + (self.left, self.top)

    def extract_pixels(self, image: np.ndarray, size: int = IMAGE_SIZE) -> np.ndarray:
        """Crop an (H, W, ...) image and resize it to (size, size, ...). The cost is independent of H and W."""
        pixels = image[self.slices]
        if max(self.width, self.height) <= _MAX_CUBIC_DOWNSCALE * size:
            return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_CUBIC)
        supersampled = cv2.resize(pixels, (2 * size, 2 * size), interpolation=cv2.INTER_LINEAR)
        return cv2.resize(supersampled, (size, size), interpolation=cv2.INTER_AREA)

    def resample_logits(self, logits: np.ndarray, source: "CropRegion") -> np.ndarray:
        """Resample float32 (S, S) logits from the crop `source` to this crop, with BACKGROUND_LOGIT outside it."""
        if source == self:
            return logits
        size = len(logits)
        cell_centers = (np.arange(size)[:, None].repeat(2, 1) + 0.5) / size
        source_centers = source.normalize_coords(self.denormalize_coords(cell_centers))
        xs, ys = np.meshgrid(*source_centers.T.astype(np.float32))
        resampled = cv2.remap(logits, xs * size - 0.5, ys * size - 0.5, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        return np.where((xs < 0) | (xs > 1) | (ys < 0) | (ys > 1), np.float32(BACKGROUND_LOGIT), resampled)

    def mask_to_box(self, mask: np.ndarray) -> Box | None:
        """Return the bounding box, in image coordinates, of a 2D bool mask that covers this crop. None if empty."""
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        corners = self.denormalize_coords(np.array([[x, y], [x + width, y + height]]) / mask.shape[::-1])
        return Box(*corners.ravel().tolist()) if width else None


def _compute_clipped_interval(center: float, length: float, limit: int) -> tuple[int, int]:
    return max(0, math.floor(center - length / 2)), min(limit, math.ceil(center + length / 2))


def _snap_interval(start: int, length: int, limit: int) -> tuple[int, int]:
    step = 1 << max(0, (length // _MIN_GRID_STEPS).bit_length() - 1)
    return start // step * step, min(limit, math.ceil((start + length) / step) * step)
