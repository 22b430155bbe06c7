import numpy as np
import pytest

from ml_backend.preannotation.coverage.selection import LabeledRegions, select_images
from ml_backend.preannotation.few_shot.labels import LabeledObject
from tests.support.image_regions import OBJECT_BOX, build_regions

LABELED = [
    LabeledRegions(build_regions(appearance=0, background=background), [LabeledObject("Cat", OBJECT_BOX)])
    for background in range(2)
]


def test_select_images_starts_with_most_common_appearance():
    candidates = [build_regions(appearance) for appearance in (1, 0, 0, 0)]
    assert select_images(candidates, [], [], 2) == [1, 0]


def test_select_images_prefers_new_object_to_new_background():
    candidates = [build_regions(0, background=2), build_regions(None), build_regions(1)]
    assert select_images(candidates, LABELED, [], 1) == [2]


def test_select_images_counts_pending_images_as_covered():
    candidates = [build_regions(appearance) for appearance in (1, 1, 2)]
    assert select_images(candidates, LABELED, [build_regions(1)], 1) == [2]


@pytest.mark.parametrize("labeled", [[], LABELED, [LabeledRegions(build_regions(None), [])]])
@pytest.mark.parametrize("candidate_count", [0, 1, 3])
def test_select_images_returns_each_identical_candidate_once(labeled, candidate_count):
    with np.errstate(invalid="raise", divide="raise"):
        indices = select_images([build_regions(None)] * candidate_count, labeled, [], 5)
    assert indices == list(range(candidate_count))
