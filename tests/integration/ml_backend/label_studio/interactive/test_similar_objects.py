"""The editor script's search requests."""

import numpy as np
import pytest
import shapely
from PIL import Image

from ml_backend.label_studio.converters.regions import get_provenance, is_first_suggestion, region_to_shape
from ml_backend.label_studio.schemas import parse_regions
from tests.support.predict_requests import BRUSH_CONFIG, CONFIG, build_predict_request
from tests.support.scattered_shapes import SIZE, generate_scene
from tests.support.synthetic_image import encode_image, polygon_iou
from tests.support.waiting import wait_until

IMAGE, OBJECTS = generate_scene(0)
SQUARES = [
    shapely.box(item.box.left, item.box.top, item.box.right, item.box.bottom)
    for item in OBJECTS
    if item.label == "square"
]


def build_shape(polygon, role):
    points = (np.array(polygon.exterior.coords) * 100 / SIZE).tolist()
    return {"type": "polygon", "role": role, "to_name": "image", "value": {"points": points}}


@pytest.fixture
def run_search(make_client, image_server):
    image_server.files["shapes.png"] = encode_image(Image.fromarray(IMAGE.pixels))

    def run(shapes, label="Dog", config=CONFIG):
        state, client = {"search": {"id": "search", "label": label, "shapes": shapes}}, make_client()
        body = build_predict_request(f"{image_server.url}/shapes.png", [], config, script=state)

        def poll_search():
            (response,) = client.post("/predict", json=body).json["results"]
            return (response["result"] is not None or "error" in response) and response

        return wait_until(poll_search)

    return run


def test_search_returns_unannotated_object_as_region_without_clicks(run_search):
    response = run_search([build_shape(SQUARES[0], "example"), build_shape(SQUARES[1], "existing")])
    regions = parse_regions(response["result"], "polygon")
    shapes = [region_to_shape(region, IMAGE.size) for region in regions]
    is_found = [any(polygon_iou(shape, square) > 0.5 for shape in shapes) for square in SQUARES]
    assert is_found == [False, False, True]
    assert regions[0].result_items[0]["score"] >= response["threshold"]
    assert {region.value.label for region in regions} == {"Dog"}
    assert {get_provenance(region).clicks for region in regions} == {0}
    assert all(map(is_first_suggestion, regions))


@pytest.mark.parametrize(
    ("role", "options", "expected_message"),
    [
        ("negative", {}, "example"),
        ("example", {"label": "Bird"}, "'Bird' is not among the labels"),
        ("example", {"config": BRUSH_CONFIG}, "needs a Polygon or PolygonLabels tag"),
    ],
)
def test_invalid_search_returns_error_message(run_search, role, options, expected_message):
    assert expected_message in run_search([build_shape(SQUARES[0], role)], **options)["error"]
