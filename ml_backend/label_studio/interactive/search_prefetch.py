"""Decides for which images the search for similar objects is prepared while the first example is outlined."""

import threading
from collections.abc import Sequence

from cachetools import LRUCache
from shapely import Geometry

from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.pretrained import DINOV2
from ml_backend.preannotation.similar.finder import SimilarObjectFinder
from ml_backend.structures.image import InputImage

INITIAL_IMAGE_BUDGET = 3
"""The number of images that are prepared for a project that has not searched since the server started."""
IMAGE_BUDGET_AFTER_SEARCH = 30
_MAX_CACHE_ENTRIES = 1000


class SearchPrefetcher:
    """Thread-safe."""

    def __init__(self, finder: SimilarObjectFinder) -> None:
        self._finder = finder
        self._image_budgets = LRUCache[int | None, int](_MAX_CACHE_ENTRIES)
        self._first_examples = LRUCache[object, Sequence[Geometry]](_MAX_CACHE_ENTRIES)
        """By the cache key of each image that is being prepared. Empty until its first object is outlined."""
        self._lock = threading.Lock()

    def renew_budget(self, project_id: int | None) -> None:
        with self._lock:
            self._image_budgets[project_id] = IMAGE_BUDGET_AFTER_SEARCH

    def prefetch(
        self, pipeline: SegmentationPipeline, project_id: int | None, image: InputImage, examples: Sequence[Geometry]
    ) -> None:
        """Start or resume the preparation of `image` without blocking, if the project's budget allows it.

        Only the image's first non-empty `examples` are used, since each further object size would add tiles.
        """
        with self._lock:
            if image.cache_key not in self._first_examples:
                image_budget = self._image_budgets.get(project_id, INITIAL_IMAGE_BUDGET)
                # Only a search may download the weights.
                if not (image_budget and DINOV2.find_cached_file("model.safetensors")):
                    return
                self._image_budgets[project_id] = image_budget - 1
            examples = self._first_examples[image.cache_key] = self._first_examples.get(image.cache_key) or examples
        self._finder.prefetch(pipeline, image, examples)
