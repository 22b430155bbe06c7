from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import shapely

from ml_backend.engines.base import InferenceCancelledError
from ml_backend.errors import InputError
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.preannotation.few_shot.features import FeatureExtractor
from ml_backend.preannotation.similar.finder import MIN_SCORE, SimilarObjectFinder
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.structures.image import InputImage
from tests.support.similar_scene import DISCS, IMAGE, list_disc_indices


@pytest.fixture(scope="module")
def finder():
    return SimilarObjectFinder()


@pytest.fixture(scope="module")
def find_similar(finder, pipeline):
    return partial(finder.find, pipeline, IMAGE, options=PolygonOptions())


def test_find_needs_no_proposal_after_interrupted_prefetch(finder, pipeline, find_similar):
    decode_prompts, errors = FeatureExtractor.decode_prompts, [InferenceCancelledError]

    def cancel_once(*arguments):
        if errors:
            raise errors.pop()
        return decode_prompts(*arguments)

    with patch.object(FeatureExtractor, "decode_prompts", cancel_once):
        finder.prefetch(pipeline, IMAGE, DISCS[:1])
        pipeline.idle_executor.wait_until_idle()
    with patch.object(FeatureExtractor, "decode_prompts", None):
        assert list_disc_indices(result.shape for result in find_similar(SimilarQuery(DISCS[:1]))) == [1, 2]


@pytest.mark.parametrize("field_name", ["examples", "negative_examples", "rejected", "existing"])
def test_find_never_duplicates_query_shape(find_similar, field_name):
    fields = {"examples": DISCS[:2]} if field_name == "examples" else {"examples": DISCS[:1], field_name: DISCS[1:2]}
    assert 1 not in list_disc_indices(result.shape for result in find_similar(SimilarQuery(**fields), min_score=0.05))


def test_find_returns_objects_inside_large_existing_shape(find_similar):
    results = find_similar(SimilarQuery(DISCS[:1], existing=[shapely.box(0, 0, *IMAGE.size)]))
    assert list_disc_indices(result.shape for result in results) == [1, 2]


@pytest.mark.parametrize("field_name", ["negative_examples", "rejected"])
def test_find_drops_wrong_results_that_resemble_negative(finder, pipeline, field_name):
    discs = [shapely.Point(x, 70).buffer(24) for x in (50, 130, 205)]
    squares = [shapely.box(x, 155, x + 46, 201) for x in (25, 105, 185)]
    pixels = np.full((256, 256, 3), 60, np.uint8)
    pixels[rasterize_shape(shapely.MultiPolygon(discs + squares), 256, 256)] = (220, 50, 40)
    find_similar = partial(finder.find, pipeline, InputImage.from_pixels(pixels), options=PolygonOptions())
    first_results = find_similar(SimilarQuery(discs[:1]))
    second_results = find_similar(SimilarQuery(discs[:1], **{field_name: squares[:1]}))
    assert sum(result.shape.centroid.y > 128 for result in first_results) > 1
    assert [result.shape.centroid.y < 128 for result in second_results] == [True, True]


def test_find_reports_rising_progress(find_similar):
    fractions = []
    find_similar(SimilarQuery(DISCS[:1]), min_score=MIN_SCORE, report_progress=lambda _, value: fractions.append(value))
    assert fractions == sorted(fractions)
    assert 0.7 < fractions[-1] <= 1


def test_find_stops_on_request(find_similar):
    with pytest.raises(InferenceCancelledError):
        find_similar(SimilarQuery(DISCS[:1]), should_stop=iter([False, False, True]).__next__)


def test_find_rejects_example_outside_image(find_similar):
    with pytest.raises(InputError, match="at least 1 example with an area inside the image"):
        find_similar(SimilarQuery([shapely.box(300, 300, 310, 310)]))
