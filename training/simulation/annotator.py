"""A simulated annotator for training and evaluation. It depends on masks only, not on a model."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from ml_backend.structures.boxes import Box
from ml_backend.structures.prompts import Click, ClickType, Prompt, PromptSequence, Stroke
from training.evaluation.mask_metrics import compute_distance_transform

_MAX_RIDGE_STEPS = 6
_RIDGE_DIRECTION_COUNT = 24
_MIN_TURN_COSINE = 0.64  # 50 degrees
_MIN_RIDGE_DEPTH_RATIO = 0.4


@dataclass
class SimulatedAnnotator:
    """Samples prompts for one instance, in the pixel coordinates of `gt_mask`. Clicks are at pixel centers.

    In every method, `pred_mask` is the current prediction, a bool array of shape (H, W), and `prompts` are the
    prompts so far. A method returns None if no pixel qualifies.

    Attributes:
        gt_mask: Ground truth, bool (H, W).
        valid_mask: bool (H, W). Errors outside it are ignored.
        rng: The source of all randomness.
        jitter: Per-axis standard deviation of extreme clicks, contour clicks and box corners, as a fraction of the
            longer side of the instance's bounding box.
    """

    gt_mask: np.ndarray
    valid_mask: np.ndarray
    rng: np.random.Generator
    jitter: float = 0.0

    def __post_init__(self) -> None:
        x, y, width, height = cv2.boundingRect(self.gt_mask.view(np.uint8))
        self.gt_box = Box(x, y, x + width, y + height)

    def sample_extreme_clicks(self) -> PromptSequence:
        """Return the leftmost, rightmost, topmost and bottommost clicks. Ties are broken randomly."""
        left, top, right, bottom = (int(coordinate) for point in self.gt_box.points for coordinate in point)
        pixels = [(x, self.rng.choice(np.flatnonzero(self.gt_mask[:, x]))) for x in (left, right - 1)]
        pixels += [(self.rng.choice(np.flatnonzero(self.gt_mask[y])), y) for y in (top, bottom - 1)]
        return tuple(Click(ClickType.EXTREME, *self._jitter_point(x + 0.5, y + 0.5)) for x, y in pixels)

    def sample_box(self) -> PromptSequence:
        return (Box.from_points(self._jitter_point(*corner) for corner in self.gt_box.points),)

    def sample_random_contour_click(self, pred_mask: np.ndarray, prompts: PromptSequence) -> Prompt | None:
        return self._create_contour_click(self.rng.choice(self._find_boundary_pixels()))

    def sample_smart_contour_click(self, pred_mask: np.ndarray, prompts: PromptSequence) -> Prompt | None:
        """Click a random ground-truth boundary pixel that is more than 1 pixel from the predicted boundary."""
        pixels, errors = self._compute_boundary_errors(pred_mask)
        return self._create_contour_click(self.rng.choice(pixels[errors > 1])) if errors.max() > 1 else None

    def sample_worst_contour_click(self, pred_mask: np.ndarray, prompts: PromptSequence) -> Prompt | None:
        """Click the ground-truth boundary pixel that is farthest from the predicted boundary."""
        pixels, errors = self._compute_boundary_errors(pred_mask)
        return self._create_contour_click(pixels[errors.argmax()]) if errors.max() > 0 else None

    def sample_spread_contour_click(self, pred_mask: np.ndarray, prompts: PromptSequence) -> Prompt | None:
        """Click the ground-truth boundary pixel that is farthest from all `prompts`."""
        pixels = self._find_boundary_pixels()
        prompt_points = np.array([point for prompt in prompts for point in prompt.points])
        distances = np.linalg.norm(pixels[:, None] - prompt_points, axis=2).min(1)
        return self._create_contour_click(pixels[distances.argmax()])

    def sample_random_click(self, pred_mask: np.ndarray, prompts: PromptSequence) -> Prompt | None:
        """Click the instance or the background near it, regardless of `pred_mask`. A first click is positive."""
        if prompts and self.rng.random() < 0.5:
            margin = round(0.15 * max(self.gt_box.width, self.gt_box.height)) + 2
            kernel = np.ones((2 * margin + 1,) * 2, np.uint8)
            dilated_mask = cv2.dilate(self.gt_mask.view(np.uint8), kernel).view(bool)
            return self._sample_click_in_mask(dilated_mask & ~self.gt_mask & self.valid_mask)
        return self._sample_click_in_mask(self.gt_mask)

    def sample_click_pair(self, pred_mask: np.ndarray | None) -> PromptSequence:
        """Return a positive and a negative click, each on a misclassified pixel if `pred_mask` has one."""
        clicks = []
        for region in (self.gt_mask, ~self.gt_mask & self.valid_mask):
            correction = None if pred_mask is None else self._sample_click_in_mask(region & (pred_mask != self.gt_mask))
            clicks.append(correction or self._sample_click_in_mask(region))
        return tuple(filter(None, clicks))

    def sample_smart_click(self, pred_mask: np.ndarray, prompts: PromptSequence) -> Prompt | None:
        """Click a random misclassified pixel."""
        return self._sample_click_in_mask((pred_mask != self.gt_mask) & self.valid_mask)

    def sample_deepest_click(self, pred_mask: np.ndarray, prompts: PromptSequence) -> Prompt | None:
        """Click the maximum of the distance transform of the error regions, excluding pixels already clicked."""
        _, max_depth, _, (x, y) = cv2.minMaxLoc(self._compute_error_depths(pred_mask, prompts))
        return Click(self._get_click_type(x, y), x + 0.5, y + 0.5) if max_depth else None

    def sample_deep_click(self, pred_mask: np.ndarray, prompts: PromptSequence) -> Prompt | None:
        """Click a random pixel at which the distance transform of the error regions exceeds 60% of its maximum."""
        depths = self._compute_error_depths(pred_mask, prompts)
        return self._sample_click_in_mask(depths > 0.6 * depths.max())

    def sample_stroke(self, pred_mask: np.ndarray, prompts: PromptSequence) -> Prompt | None:
        """Draw a stroke along the ridge of the distance transform, through its maximum."""
        depths = self._compute_error_depths(pred_mask, prompts)
        _, max_depth, _, (x, y) = cv2.minMaxLoc(depths)
        if not max_depth:
            return None
        depths[self.gt_mask != self.gt_mask[y, x]] = 0
        forward_path = _trace_ridge(depths, (x, y), None)
        backward_direction = np.subtract((x, y), forward_path[1]) if len(forward_path) > 1 else None
        path = _trace_ridge(depths, (x, y), backward_direction)[:0:-1] + forward_path
        width = 2 * float(min(depths[y, x] for x, y in path))
        return Stroke(self._get_click_type(x, y), tuple((x + 0.5, y + 0.5) for x, y in path), width)

    def _jitter_point(self, x: float, y: float) -> tuple[float, float]:
        offset = self.rng.normal(0, self.jitter * max(self.gt_box.width, self.gt_box.height), 2)
        x, y = np.clip(np.add((x, y), offset), 0, self.gt_mask.shape[::-1]).tolist()
        return x, y

    def _get_click_type(self, x: int, y: int) -> ClickType:
        return ClickType.POSITIVE if self.gt_mask[y, x] else ClickType.NEGATIVE

    def _sample_click_in_mask(self, mask: np.ndarray) -> Click | None:
        if not mask.any():
            return None
        y, x = divmod(int(self.rng.choice(np.flatnonzero(mask))), mask.shape[1])
        return Click(self._get_click_type(x, y), x + 0.5, y + 0.5)

    def _create_contour_click(self, pixel: np.ndarray) -> Click:
        return Click(ClickType.CONTOUR, *self._jitter_point(*(pixel + 0.5)))

    def _find_boundary_pixels(self) -> np.ndarray:
        """Return the integer (x, y) indices of the ground-truth boundary, with shape (N, 2)."""
        return np.argwhere(_mask_to_boundary(self.gt_mask))[:, ::-1]

    def _compute_boundary_errors(self, pred_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N, 2) ground-truth boundary pixels and their (N,) distances to the predicted boundary."""
        pixels = self._find_boundary_pixels()
        distances = cv2.distanceTransform((~_mask_to_boundary(pred_mask)).view(np.uint8), cv2.DIST_L2, 3)
        return pixels, distances[pixels[:, 1], pixels[:, 0]]

    def _compute_error_depths(self, pred_mask: np.ndarray, prompts: PromptSequence) -> np.ndarray:
        """Return the float32 (H, W) distance transform of the error regions, set to 0 at earlier clicks."""
        false_negatives = self.gt_mask & ~pred_mask & self.valid_mask
        false_positives = pred_mask & ~self.gt_mask & self.valid_mask
        depths = compute_distance_transform(false_negatives) + compute_distance_transform(false_positives)
        for prompt in prompts:
            if isinstance(prompt, Click) and prompt.click_type >= ClickType.POSITIVE:
                depths[int(prompt.y), int(prompt.x)] = 0
        return depths


ClickPolicy = Callable[[SimulatedAnnotator, np.ndarray, PromptSequence], Prompt | None]
"""Takes the predicted mask and the prompts so far. Returns the next prompt, or None if no error is left to correct."""

POLICIES: dict[str, ClickPolicy] = {
    "click-deepest": SimulatedAnnotator.sample_deepest_click,
    "click-deep": SimulatedAnnotator.sample_deep_click,
    "click-smart": SimulatedAnnotator.sample_smart_click,
    "click-random": SimulatedAnnotator.sample_random_click,
    "contour-worst": SimulatedAnnotator.sample_worst_contour_click,
    "contour-smart": SimulatedAnnotator.sample_smart_contour_click,
    "contour-spread": SimulatedAnnotator.sample_spread_contour_click,
    "contour-random": SimulatedAnnotator.sample_random_contour_click,
    "stroke": SimulatedAnnotator.sample_stroke,
}


def _mask_to_boundary(mask: np.ndarray) -> np.ndarray:
    """Return the pixels of the bool (H, W) `mask` that have a 4-connected neighbor outside it."""
    kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    return mask & ~cv2.erode(mask.view(np.uint8), kernel, borderValue=0).view(bool)


def _trace_ridge(depths: np.ndarray, start: tuple[int, int], direction: np.ndarray | None) -> list[tuple[int, int]]:
    """Greedily follow the ridge of a distance transform, turning by at most 50 degrees per step.

    Args:
        depths: float32 distance transform of shape (H, W).
        start: The (x, y) index of the first pixel.
        direction: The initial (dx, dy) direction, or None for any direction.

    Returns:
        The (x, y) indices of the path, beginning with `start`.
    """
    start_depth = float(depths[start[::-1]])
    angles = np.linspace(0, 2 * np.pi, _RIDGE_DIRECTION_COUNT, endpoint=False)
    unit_vectors = np.stack([np.cos(angles), np.sin(angles)], 1)
    max_indices = np.array(depths.shape[::-1]) - 1
    path = [start]
    for _ in range(_MAX_RIDGE_STEPS):
        allowed_vectors = unit_vectors
        if direction is not None:
            allowed_vectors = unit_vectors[unit_vectors @ direction > _MIN_TURN_COSINE * np.linalg.norm(direction)]
        candidates = np.clip(np.rint(path[-1] + allowed_vectors * max(2, start_depth)), 0, max_indices).astype(int)
        x, y = candidates[depths[candidates[:, 1], candidates[:, 0]].argmax()].tolist()
        if depths[y, x] < _MIN_RIDGE_DEPTH_RATIO * start_depth or (x, y) in path:
            break
        direction = np.subtract((x, y), path[-1])
        path.append((x, y))
    return path
