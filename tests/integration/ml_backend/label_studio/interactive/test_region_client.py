"""Corrections of finished polygons in the stock editor and with the first release of the editor script."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import shapely
from shapely import Point, affinity

from ml_backend.label_studio.converters.regions import get_provenance, is_unedited
from ml_backend.label_studio.interactive import editor_state
from ml_backend.label_studio.schemas import parse_regions
from tests.support.predict_requests import (
    build_click,
    build_extreme_clicks,
    build_polygon,
    build_result_item,
    to_percent,
)
from tests.support.synthetic_image import CIRCLE, ELLIPSE, RECTANGLE, parse_polygon, polygon_iou
from tests.support.waiting import wait_until

SHORT_RECTANGLE = shapely.box(620, 60, 800, 220)
OUTSIDE_POINT, CORNER, OPPOSITE_CORNER = (820, 140), (635, 75), (785, 205)


def build_negative_click(point, **options):
    return build_click(point, positive=False, **options)


def replace_shape(item, shape):
    return item | {"value": item["value"] | {"points": to_percent(shape.exterior.coords[:-1])}}


def build_selector_item(polygon, label):
    return build_result_item("label", "labels", polygon["value"] | {"labels": [label]}, id=polygon["id"])


@pytest.fixture
def server_drafts(mock_label_studio):
    """Answers every request to the mock Label Studio. Its `return_value` is the task's list of drafts."""
    mock_label_studio.inject_fault = Mock(return_value=[])
    return mock_label_studio.inject_fault


def test_correction_keeps_id_class_attributes_and_distant_vertices(post_predict):
    polygon = build_polygon(SHORT_RECTANGLE, "Dog", meta={"text": ["check"]}, parentID="other")
    choice = build_result_item("state", "choices", polygon["value"] | {"choices": ["worn"]}, id=polygon["id"])
    item, choice_item = post_predict([build_click(OUTSIDE_POINT, label="Dog")], draft=[polygon, choice])
    assert (item["id"], item["parentID"], item["meta"]["text"]) == (polygon["id"], "other", ["check"])
    assert (item["value"]["polygonlabels"], choice_item["value"]["choices"]) == (["Dog"], ["worn"])
    assert polygon_iou(parse_polygon(item), RECTANGLE) > 0.95
    vertices = shapely.MultiPoint(parse_polygon(item).exterior.coords)
    assert max(vertices.distance(Point(point)) for point in ((620, 60), (620, 220))) < 1e-6


def test_successive_corrections_accumulate_provenance(post_predict):
    (first,) = post_predict(build_extreme_clicks(RECTANGLE))
    (second,) = post_predict([build_negative_click(CORNER)], draft=[first])
    (third,) = post_predict([build_negative_click(OPPOSITE_CORNER)], draft=[second])
    assert third["id"] == first["id"]
    assert not parse_polygon(third).intersects(shapely.MultiPoint([CORNER, OPPOSITE_CORNER]))
    (region,) = parse_regions([third], "polygon")
    assert (get_provenance(region).clicks, get_provenance(region).corrections) == (6, 2)
    assert is_unedited(region)


def test_correction_does_not_depend_on_earlier_requests(make_post_predict):
    polygon, clicks = build_polygon(RECTANGLE), [build_negative_click(CORNER), build_negative_click(OPPOSITE_CORNER)]
    post_predict = make_post_predict()
    post_predict(clicks[:1], draft=[polygon])
    assert post_predict(clicks, draft=[polygon]) == make_post_predict()(clicks, draft=[polygon])


def test_correction_waits_for_draft_with_manual_edit(make_post_predict, mock_label_studio, server_drafts):
    post_predict = make_post_predict(**{name.lower(): value for name, value in mock_label_studio.environment.items()})
    (polygon,) = post_predict(build_extreme_clicks(RECTANGLE))
    edited = replace_shape(polygon, shapely.Polygon([(620, 60), (840, 60), (880, 140), (840, 220), (620, 220)]))
    click = build_negative_click(CORNER)
    with ThreadPoolExecutor() as executor:
        future = executor.submit(post_predict, [click], stale_draft=[polygon])
        wait_until(lambda: server_drafts.called)
        server_drafts.return_value = [{"result": [polygon]}, {"result": [edited, click]}]
    (item,) = future.result()
    assert parse_polygon(item).contains(Point(870, 140))
    assert not is_unedited(parse_regions([item], "polygon")[0])


def test_newer_click_cancels_wait_for_draft(make_post_predict, mock_label_studio, server_drafts, monkeypatch):
    monkeypatch.setattr(editor_state, "DRAFT_TIMEOUT_SECONDS", 60)
    post_predict = make_post_predict(**{name.lower(): value for name, value in mock_label_studio.environment.items()})
    polygon, clicks = build_polygon(RECTANGLE), [build_negative_click(CORNER), build_negative_click(OPPOSITE_CORNER)]
    with ThreadPoolExecutor() as executor:
        future = executor.submit(post_predict, clicks[:1], stale_draft=[polygon])
        wait_until(lambda: server_drafts.called)
        post_predict(clicks, draft=[polygon])
        assert future.result(timeout=30) == []


@pytest.mark.parametrize("click", [build_negative_click(CORNER), build_click(OUTSIDE_POINT)])
@pytest.mark.parametrize("source", ["stale_draft", "predictions", "annotations"])
def test_polygon_of_unknown_current_shape_is_not_corrected(post_predict, click, source):
    items = [build_polygon(SHORT_RECTANGLE)]
    assert post_predict([click], **{source: items if source == "stale_draft" else [{"result": items}]}) == []


def test_rejected_suggestion_is_not_corrected(post_predict):
    post_predict(build_extreme_clicks(RECTANGLE))
    assert post_predict([build_negative_click(CORNER)], draft=[]) == []


@pytest.mark.parametrize(
    ("parent_id", "selector_label", "click_label", "has_relation", "expected_correction"),
    [
        pytest.param(None, None, "Cat", False, True, id="class proves no selection"),
        pytest.param(None, "Cat", None, False, True, id="cleared class proves no selection"),
        pytest.param(None, "Cat", "Cat", False, False, id="may be selected"),
        pytest.param(None, None, None, False, False, id="may be selected, without selector item"),
        pytest.param(None, None, "Cat", True, False, id="relation"),
        pytest.param("", "Cat", "Cat", True, True, id="plain identifier"),
        pytest.param("", "Cat", "Dog", False, False, id="second class"),
    ],
)
def test_correction_is_rejected_if_unsafe_for_the_editor(
    post_predict, parent_id, selector_label, click_label, has_relation, expected_correction
):
    polygon = build_polygon(RECTANGLE, parentID=parent_id)
    draft = [polygon, *([build_selector_item(polygon, selector_label)] if selector_label else [])]
    draft += [{"type": "relation", "from_id": "other", "to_id": polygon["id"]}] * has_relation
    items = post_predict([build_negative_click(CORNER, label=click_label)], draft=draft)
    assert {item["id"] for item in items} == ({polygon["id"]} if expected_correction else set())


def test_is_unedited_detects_translation(post_predict):
    (polygon,) = post_predict(build_extreme_clicks(RECTANGLE))
    translated = replace_shape(polygon, affinity.translate(parse_polygon(polygon), 1, 0))
    assert [is_unedited(parse_regions([item], "polygon")[0]) for item in (polygon, translated)] == [True, False]


def test_ambiguous_target_is_not_corrected(post_predict):
    draft = [build_polygon(SHORT_RECTANGLE), build_polygon(shapely.box(630, 70, 810, 200))]
    assert post_predict([build_negative_click((700, 140))], draft=draft) == []
    assert post_predict([build_click(OUTSIDE_POINT)], draft=draft)[0]["id"] not in [item["id"] for item in draft]


@pytest.mark.parametrize(
    ("polygon", "point", "expected_shape"),
    [
        pytest.param(build_polygon(ELLIPSE), (730, 140), RECTANGLE, id="distant"),
        pytest.param(build_polygon(shapely.box(150, 100, 400, 330)), (450, 300), CIRCLE, id="neighbor"),
        pytest.param(build_polygon(SHORT_RECTANGLE, "Dog"), OUTSIDE_POINT, RECTANGLE, id="other class"),
        pytest.param(build_polygon(SHORT_RECTANGLE, readonly=True), OUTSIDE_POINT, RECTANGLE, id="read-only"),
    ],
)
def test_positive_click_on_another_object_creates_polygon(post_predict, polygon, point, expected_shape):
    (item,) = post_predict([build_click(point)], draft=[polygon])
    assert item["id"] != polygon["id"]
    assert polygon_iou(parse_polygon(item), expected_shape) > 0.9


def test_v1_script_state_overrides_draft(post_predict):
    (polygon,) = post_predict(build_extreme_clicks(RECTANGLE))
    state = {"result": [build_polygon(SHORT_RECTANGLE), replace_shape(polygon, SHORT_RECTANGLE)]}
    (item,) = post_predict([build_negative_click(CORNER)], draft=[polygon], script=state | {"selected": polygon["id"]})
    assert item["id"] == polygon["id"]
    assert parse_polygon(item).bounds[2] < 801


@pytest.mark.parametrize("point", [(640, 80), (800, 180), (825, 205)])
def test_negative_click_on_uniform_surface_keeps_most_of_the_polygon(post_predict, point):
    (polygon,) = post_predict(build_extreme_clicks(RECTANGLE))
    (item,) = post_predict([build_negative_click(point)], draft=[polygon])
    assert not parse_polygon(item).contains(Point(point))
    assert parse_polygon(item).area > 0.6 * RECTANGLE.area
