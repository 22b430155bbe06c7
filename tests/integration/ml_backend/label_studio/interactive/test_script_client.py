"""Requests of the editor script."""

import pytest
import shapely
from shapely import Point

from ml_backend.label_studio.interactive.search_prefetch import SearchPrefetcher
from tests.support.predict_requests import (
    build_click,
    build_extreme_clicks,
    build_polygon,
    build_predict_request,
    build_script_prompt,
    build_stroke,
    build_touch,
)
from tests.support.synthetic_image import ELLIPSE, parse_polygon, polygon_iou

EXTREME_PROMPTS = [build_script_prompt(click, "extreme") for click in build_extreme_clicks(ELLIPSE)]
STROKE = build_stroke("Exclude", build_touch([(100, 235), (120, 215)]))


@pytest.fixture(autouse=True)
def prefetched_examples(monkeypatch):
    """The `examples` of each call to `SearchPrefetcher.prefetch`, which would otherwise run beside later tests."""
    calls = []
    monkeypatch.setattr(SearchPrefetcher, "prefetch", lambda *_, examples: calls.append(examples))
    return calls


@pytest.fixture
def post_interaction(make_client, image_server):
    def post(prompts, **fields):
        state = {"interaction": {"id": "interaction", "prompts": prompts, "label": "Cat"} | fields}
        body = build_predict_request(f"{image_server.url}/scene.png", [], script=state)
        return make_client().post("/predict", json=body).json["results"][0]

    return post


def test_interaction_returns_polygon_without_editor_workarounds(post_interaction):
    (item,) = post_interaction([*EXTREME_PROMPTS, build_script_prompt(STROKE, "negative")], label="Dog")["result"]
    assert item["value"].keys() == {"points", "closed", "polygonlabels"}
    assert item["value"]["polygonlabels"] == ["Dog"]
    assert polygon_iou(parse_polygon(item), ELLIPSE) > 0.7
    assert not parse_polygon(item).contains(Point(120, 215))


def test_first_click_and_polygon_prepare_search(post_interaction, prefetched_examples):
    post_interaction(EXTREME_PROMPTS[:1])
    post_interaction(EXTREME_PROMPTS)
    assert list(map(len, prefetched_examples)) == [0, 1]
    assert polygon_iou(prefetched_examples[1][0], ELLIPSE) > 0.95


def test_stock_editor_does_not_prepare_search(post_predict, prefetched_examples):
    post_predict(build_extreme_clicks(ELLIPSE))
    assert prefetched_examples == []


@pytest.mark.parametrize(("is_tentative", "expected_correction"), [(False, True), (True, False)])
def test_tentative_target_is_dropped_for_separate_object(post_interaction, is_tentative, expected_correction):
    target = build_polygon(shapely.box(150, 100, 400, 330))
    prompts = [build_script_prompt(build_click((450, 300)), "positive")]
    (item,) = post_interaction(prompts, target=[target], is_target_tentative=is_tentative)["result"]
    assert (item["id"] == target["id"]) == expected_correction


@pytest.mark.parametrize(
    ("prompts", "fields", "expected_message"),
    [
        (EXTREME_PROMPTS, {"label": "Bird"}, "'Bird' is not among the labels"),
        (EXTREME_PROMPTS, {"target": [build_polygon(ELLIPSE), build_polygon(ELLIPSE)]}, "got 2 polygon regions"),
        ([build_script_prompt(STROKE, "contour")], {}, "positive or negative"),
        ([build_script_prompt(STROKE, "negative")], {}, "Select the polygon first"),
    ],
)
def test_invalid_interaction_returns_error_message(post_interaction, prompts, fields, expected_message):
    assert expected_message in post_interaction(prompts, **fields)["error"]
