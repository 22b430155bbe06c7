"""The point prompts of one tile: the most similar positions that no earlier mask explains."""

from collections import deque

import cv2
import numpy as np

from ml_backend.preannotation.few_shot.features import MASK_SIZE, TOKEN_GRID_SIZE
from ml_backend.preannotation.few_shot.proposals import Proposals, downsample_masks
from ml_backend.preannotation.similar.appearance import compute_component_iou

SEED_BATCH_SIZE = 4
_GRID_SIZE = 2 * TOKEN_GRID_SIZE
_CELL_SIZE = MASK_SIZE // _GRID_SIZE
_CROWDED_PRIORITY, _WEAK_PRIORITY, _STRONG_PRIORITY = 0.02, 0.17, 0.5
_EXPLAINED_FACTOR = 0.3  # An explained position gets a second prompt only after the other objects got their first.
_MIN_EXPLAINING_IOU = 0.5
# A tile is crowded while enough of its latest seeds each yield a new, precise mask of about the expected area.
_RECENT_SEED_COUNT, _MIN_RECENT_OBJECT_COUNT = 16, 6
_MIN_OBJECT_IOU, _MAX_OBJECT_AREA_RATIO = 0.75, 2.5
# Once this many objects coincide with a component of the examples' color, every such component gets a seed.
_TRUSTED_COMPONENT_COUNT, _MIN_COMPONENT_IOU, _COMPONENT_PRIORITY = 5, 0.6, 0.6


class SeedSelector:
    def __init__(
        self,
        similarity_map: np.ndarray,
        components: np.ndarray,
        is_occupied: np.ndarray,
        object_area: float,
        blur: float,
    ) -> None:
        """Start with no seed.

        Args:
            similarity_map: See `AppearanceModel.compute_similarity_map`.
            components: See `AppearanceModel.label_color_components`.
            is_occupied: bool (MASK_SIZE, MASK_SIZE), which gets no seed.
            object_area: The expected area of an object, in tile coordinates.
            blur: The standard deviation in tile coordinates. A higher value prefers larger objects.
        """
        upsampled = cv2.resize(similarity_map, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_CUBIC)
        self._priorities: np.ndarray = cv2.GaussianBlur(upsampled, (0, 0), blur / _CELL_SIZE)
        self._is_explained = downsample_masks(is_occupied[None], _GRID_SIZE)[0] > 0.5
        self._priorities[self._is_explained] = 0
        self._components, self._matched_component_count = components, 0
        self._object_area, self._seed_count = object_area, 0
        self._recent_objects: deque[bool] = deque(maxlen=_RECENT_SEED_COUNT)

    def select_seeds(self, weak_limit: int, strong_limit: int) -> list[tuple[np.ndarray, float]]:
        """Return the next batch of (point prompt, priority) pairs, which is empty at the end.

        A tile gets up to `strong_limit` seeds, of which only the first `weak_limit` may have a low priority,
        unless the tile is crowded. There, the objects make up the mean token, so all similarities are low.
        """
        min_priority = _WEAK_PRIORITY if self._seed_count < weak_limit else _STRONG_PRIORITY
        if sum(self._recent_objects) >= _MIN_RECENT_OBJECT_COUNT:
            min_priority = _CROWDED_PRIORITY
        side, remaining = self._object_area**0.5, self._priorities.copy()
        seeds: list[tuple[np.ndarray, float]] = []
        while len(seeds) < SEED_BATCH_SIZE and self._seed_count < strong_limit and remaining.max() > min_priority:
            y, x = divmod(int(remaining.argmax()), _GRID_SIZE)
            seeds.append(((np.array([x, y, x, y], np.float32) + 0.5) * _CELL_SIZE, float(remaining[y, x])))
            self._seed_count += 1
            # The seeds of one batch are far apart, because none of their masks is known yet.
            cv2.circle(remaining, (x, y), int(np.clip(0.6 * side, 3, 10)), 0, cv2.FILLED)
            cv2.circle(self._priorities, (x, y), int(np.clip(0.2 * side + 1, 2, 3)), 0, cv2.FILLED)
        return seeds

    def explain_seed(self, proposals: Proposals) -> int | None:
        """Lower the priority inside the most plausible of one seed's `proposals`, and return its index, if any."""
        self._recent_objects.append(False)
        if not len(proposals):
            return None
        areas = proposals.masks.sum((1, 2))
        size_errors = np.abs(np.log(areas / self._object_area))
        index = int((proposals.iou_predictions - 0.15 * size_errors).argmax())
        if proposals.iou_predictions[index] > _MIN_EXPLAINING_IOU and areas[index] < max(6 * self._object_area, 900):
            coverage = downsample_masks(proposals.masks[index, None], _GRID_SIZE)[0]
            self._recent_objects[-1] = bool(
                proposals.iou_predictions[index] > _MIN_OBJECT_IOU
                and size_errors[index] < np.log(_MAX_OBJECT_AREA_RATIO)
                and coverage[self._is_explained].sum() < coverage.sum() / 2
            )
            is_covered = cv2.dilate(coverage, np.ones((2, 2), np.uint8)) > 0.4
            self._priorities[is_covered] *= _EXPLAINED_FACTOR
            self._is_explained |= is_covered
            if (
                self._recent_objects[-1]
                and compute_component_iou(proposals.masks[index], self._components) > _MIN_COMPONENT_IOU
            ):
                self._matched_component_count += 1
                if self._matched_component_count == _TRUSTED_COMPONENT_COUNT:
                    self._prioritize_components()
        return index

    def _prioritize_components(self) -> None:
        """Raise the priority at the center of each unexplained color component of about the expected area."""
        _, _, statistics, centroids = cv2.connectedComponentsWithStats((self._components > 0).view(np.uint8))
        size_errors = np.abs(np.log(statistics[1:, cv2.CC_STAT_AREA] / self._object_area))
        for x, y in ((centroids[1:][size_errors < np.log(_MAX_OBJECT_AREA_RATIO)] + 0.5) // _CELL_SIZE).astype(int):
            if not self._is_explained[y, x]:
                self._priorities[y, x] = max(self._priorities[y, x], _COMPONENT_PRIORITY)
