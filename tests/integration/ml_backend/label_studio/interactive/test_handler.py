"""New objects from the stock editor's prompts."""

import itertools

import pytest
import shapely
from PIL import Image
from shapely import Point

from fourclick.label_studio.config_builder import add_prompt_tools
from ml_backend.label_studio.converters.brush_rle import decode_brush_rle, encode_brush_rle
from ml_backend.polygons.rasterize import rasterize_shape
from tests.support import synthetic_image
from tests.support.predict_requests import (
    BOX_CONFIG,
    BRUSH_CONFIG,
    CLASSES,
    IMAGE,
    TWO_GROUP_CONFIG,
    build_box,
    build_click,
    build_extreme_clicks,
    build_predict_request,
    build_result_item,
    build_stroke,
    build_touch,
)
from tests.support.synthetic_image import (
    CIRCLE,
    ELLIPSE,
    OCCLUDED_RECTANGLE,
    RECTANGLE,
    RING,
    SIZE,
    parse_polygon,
    polygon_iou,
)
from training.evaluation.mask_metrics import compute_iou

STROKE_POINTS = [(100, 235), (120, 215)]


def test_predict_responds_at_fourth_extreme_click(post_predict):
    clicks = build_extreme_clicks(ELLIPSE, label="Dog")
    assert [post_predict(clicks[:count]) for count in (1, 2, 3)] == [None] * 3
    (item,) = post_predict(clicks)
    assert (item["from_name"], item["value"]["polygonlabels"]) == ("poly", ["Dog"])
    assert polygon_iou(parse_polygon(item), ELLIPSE) > 0.97


def test_predict_ignores_order_of_extreme_clicks(post_predict):
    orders = list(itertools.permutations(build_extreme_clicks(ELLIPSE)))[::7]
    assert len({str(post_predict(list(order))[0]["value"]["points"]) for order in orders}) == 1


def test_predict_returns_four_vertices_for_rectangle(post_predict):
    assert len(post_predict(build_extreme_clicks(RECTANGLE))[0]["value"]["points"]) == 4


def test_predict_ignores_keypoints_without_is_positive(post_predict):
    keypoint = build_click((700, 100), "outline")
    del keypoint["is_positive"]
    assert post_predict([keypoint]) is None
    assert polygon_iou(parse_polygon(post_predict([keypoint, *build_extreme_clicks(ELLIPSE)])[0]), ELLIPSE) > 0.97


def test_predict_returns_empty_result_for_empty_context(post_predict):
    assert post_predict([]) == []


def test_predict_splits_clicks_of_two_objects(post_predict):
    clicks = build_extreme_clicks(ELLIPSE) + build_extreme_clicks(RECTANGLE, label="Dog")
    assert post_predict(clicks[:5]) is None
    first, second = post_predict(clicks)
    assert [item["value"]["polygonlabels"] for item in (first, second)] == [["Cat"], ["Dog"]]
    assert first["id"] != second["id"]
    assert polygon_iou(parse_polygon(first), ELLIPSE) > 0.97
    assert polygon_iou(parse_polygon(second), RECTANGLE) > 0.97


def test_predict_drops_rejected_click_before_extreme_clicks(post_predict):
    rejected_click = build_click((850, 560), "outline")
    clicks = [rejected_click, *build_extreme_clicks(ELLIPSE)]
    (item,) = post_predict(clicks, script={"result": clicks, "contour": [rejected_click["id"]]})
    assert polygon_iou(parse_polygon(item), ELLIPSE) > 0.97


def test_predict_satisfies_box_and_clicks(post_predict):
    points = [(85, 110), (180, 170), STROKE_POINTS[1]]
    clicks = [build_click(point, positive=point != points[2]) for point in points]
    shape = parse_polygon(post_predict([build_box(ELLIPSE), *clicks], config=BOX_CONFIG)[0])
    assert [shape.contains(Point(point)) for point in points] == [True, True, False]


def test_predict_uses_corners_of_rotated_box(post_predict):
    value = {"x": 840 / 9, "y": 10, "width": 160 / 9, "height": 220 / 6, "rotation": 90}
    (item,) = post_predict([build_result_item("box", "rectangle", value)], config=BOX_CONFIG)
    assert polygon_iou(parse_polygon(item), RECTANGLE) > 0.97


def test_predict_joins_parts_into_one_ring(post_predict):
    (item,) = post_predict(build_extreme_clicks(OCCLUDED_RECTANGLE))
    assert parse_polygon(item).is_valid
    assert polygon_iou(parse_polygon(item), OCCLUDED_RECTANGLE) > 0.95


def test_predict_links_parts_if_configured(make_post_predict):
    first, second = make_post_predict(fourclick_parts="linked")(build_extreme_clicks(OCCLUDED_RECTANGLE))
    assert second["parentID"] == first["id"] != second["id"]


def test_predict_keeps_hole(post_predict):
    shape = parse_polygon(post_predict([*build_extreme_clicks(RING), build_click((700, 440), positive=False)])[0])
    assert shape.is_valid
    assert polygon_iou(shape, RING) > 0.95


def test_predict_uses_draft_stroke_for_one_object_and_deletes_it(post_predict):
    stroke, clicks = build_stroke("Exclude", build_touch(STROKE_POINTS)), build_extreme_clicks(ELLIPSE)
    polygon, deletion = post_predict(clicks, stale_draft=[stroke])
    assert not parse_polygon(polygon).intersects(shapely.LineString(STROKE_POINTS))
    assert deletion == stroke | {"id": f"{stroke['id']}#delete", "dynamic": True}
    assert len(post_predict([*clicks, build_click((180, 170))], stale_draft=[stroke])) == 2
    (next_polygon,) = post_predict(build_extreme_clicks(ELLIPSE), stale_draft=[stroke])
    assert parse_polygon(next_polygon).contains(Point(STROKE_POINTS[1]))


@pytest.mark.parametrize("clicks", [build_extreme_clicks(RECTANGLE), [build_click((730, 140))]])
def test_predict_ignores_stroke_on_another_object(post_predict, clicks):
    (item,) = post_predict(clicks, draft=[build_stroke("Include", build_touch([(150, 170), (200, 170)]))])
    assert polygon_iou(parse_polygon(item), RECTANGLE) > 0.95


def test_predict_ignores_erased_stroke(post_predict):
    stroke = build_stroke("Exclude", build_touch(STROKE_POINTS), build_touch(STROKE_POINTS, 30, "eraser"))
    (item,) = post_predict(build_extreme_clicks(ELLIPSE), draft=[stroke])
    assert polygon_iou(parse_polygon(item), ELLIPSE) > 0.97


def test_predict_accepts_rle_stroke(post_predict):
    mask = rasterize_shape(shapely.LineString([(450, 290), (490, 310)]).buffer(8), *SIZE)
    value = {"rle": encode_brush_rle(mask), "brushlabels": ["Include"]}
    (item,) = post_predict([build_result_item("stroke", "brushlabels", value)])
    assert polygon_iou(parse_polygon(item), CIRCLE) > 0.95


def test_predict_returns_brush_mask_without_polygon_control(post_predict):
    (item,) = post_predict([build_click((730, 140), label="Dog")], config=BRUSH_CONFIG)
    assert (item["from_name"], item["value"]["brushlabels"]) == ("mask", ["Dog"])
    assert compute_iou(decode_brush_rle(item["value"]["rle"], *SIZE), rasterize_shape(RECTANGLE, *SIZE)) > 0.97


def test_predict_applies_lone_keypoint_setting(make_post_predict):
    config = f"""<View>{IMAGE}<KeyPointLabels name="outline" toName="image">{CLASSES}</KeyPointLabels>
        <PolygonLabels name="p" toName="image"><Label value="cat" alias="c1"/><Label value="Dog"/></PolygonLabels>
        </View>"""
    (item,) = make_post_predict()([build_click((180, 170), "outline")], config=config)
    assert item["value"]["polygonlabels"] == ["c1"]
    post_predict, clicks = make_post_predict(fourclick_lone_keypoint="extreme"), build_extreme_clicks(ELLIPSE)
    assert post_predict(clicks[:1], config=config) is None
    assert polygon_iou(parse_polygon(post_predict(clicks, config=config)[0]), ELLIPSE) > 0.97


def test_predict_stores_class_of_bare_polygon_in_labels(post_predict):
    config = f"""<View>{IMAGE}<Labels name="l" toName="image">{CLASSES}</Labels>
        <KeyPoint name="inside" toName="image"/><Polygon name="p" toName="image"/></View>"""
    shape_item, label_item = post_predict([build_click((180, 170), label="Dog")], config=config)
    assert (shape_item["type"], shape_item["id"]) == ("polygon", label_item["id"])
    assert label_item["value"]["labels"] == ["Dog"]


def test_predict_uses_polygon_group_of_requested_class(post_predict):
    config = add_prompt_tools(TWO_GROUP_CONFIG, strokes=False)
    (item,) = post_predict(build_extreme_clicks(ELLIPSE, label="Plate"), config=config)
    assert (item["from_name"], item["value"]["polygonlabels"]) == ("dishes", ["Plate"])


def test_predict_reuses_image_and_embedding_after_task_switch(make_client, image_server, monkeypatch):
    client = make_client()
    inverted_image = Image.fromarray(255 - synthetic_image.render_pixels())
    image_server.files["other.png"] = synthetic_image.encode_image(inverted_image)
    urls = [f"{image_server.url}/{name}" for name in ("scene.png", "other.png")]
    bodies = [build_predict_request(url, build_extreme_clicks(ELLIPSE)) for url in urls]
    expected_results = [client.post("/predict", json=body).json["results"] for body in bodies]
    monkeypatch.setattr("ml_backend.structures.crop.CropRegion.extract_pixels", None)  # every encoder pass calls it
    monkeypatch.setattr("ml_backend.modeling.checkpoint.load_checkpoint", None)
    assert client.post("/setup", json={"project": "1.17"}).status_code == 200
    assert [client.post("/predict", json=body).json["results"] for body in bodies] == expected_results
    assert len(image_server.seen) == 2
