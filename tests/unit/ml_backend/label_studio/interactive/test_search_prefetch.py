from unittest.mock import create_autospec

import numpy as np
import pytest
import shapely

from ml_backend.label_studio.interactive.search_prefetch import (
    IMAGE_BUDGET_AFTER_SEARCH,
    INITIAL_IMAGE_BUDGET,
    SearchPrefetcher,
)
from ml_backend.modeling.pretrained import PretrainedCheckpoint
from ml_backend.preannotation.similar.finder import SimilarObjectFinder
from ml_backend.structures.image import InputImage

IMAGES = [InputImage(str(index), np.zeros((8, 8, 3), np.uint8)) for index in range(IMAGE_BUDGET_AFTER_SEARCH + 5)]


@pytest.fixture
def finder(monkeypatch, tmp_path):
    monkeypatch.setattr(PretrainedCheckpoint, "find_cached_file", lambda *_: tmp_path)
    return create_autospec(SimilarObjectFinder, instance=True)


@pytest.mark.parametrize(
    ("searching_project_id", "expected_count"), [(1, IMAGE_BUDGET_AFTER_SEARCH), (2, INITIAL_IMAGE_BUDGET)]
)
def test_prefetch_stops_at_image_budget_of_project(finder, searching_project_id, expected_count):
    prefetcher = SearchPrefetcher(finder)
    prefetcher.renew_budget(searching_project_id)
    for image in IMAGES:
        prefetcher.prefetch(None, 1, image, ())
    assert finder.prefetch.call_count == expected_count


def test_prefetch_resumes_with_first_example_of_image(finder):
    prefetcher, first, second = SearchPrefetcher(finder), (shapely.box(0, 0, 2, 2),), (shapely.box(0, 0, 6, 6),)
    for examples in ((), first, (), second, ()):
        prefetcher.prefetch(None, 1, IMAGES[0], examples)
    assert [call.args[2] for call in finder.prefetch.call_args_list] == [(), first, first, first, first]


def test_prefetch_does_not_download_weights(finder, monkeypatch):
    monkeypatch.setattr(PretrainedCheckpoint, "find_cached_file", lambda *_: None)
    SearchPrefetcher(finder).prefetch(None, 1, IMAGES[0], ())
    finder.prefetch.assert_not_called()
