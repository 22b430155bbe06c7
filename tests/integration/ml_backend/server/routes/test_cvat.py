import base64
from unittest.mock import patch

import numpy as np
import pytest
import shapely
from cvat_sdk.masks import decode_mask, encode_mask
from PIL import Image

from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.server.routes import cvat
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.predictions import PolygonPrediction
from tests.support import similar_scene
from tests.support.cvat_masks import compute_cvat_mask_iou
from tests.support.synthetic_image import ELLIPSE, RECTANGLE, RING, SIZE, compute_extreme_points, encode_image

ENCODED_IMAGE = base64.b64encode(encode_image()).decode()


def post_frame(client, route, **fields):
    return client.post(f"/cvat/{route}", json={"image": ENCODED_IMAGE} | fields)


@pytest.mark.parametrize(
    ("route", "fields", "expected_shape"),
    [
        ("extreme", {"pos_points": compute_extreme_points(ELLIPSE), "neg_points": [], "obj_bbox": []}, ELLIPSE),
        ("extreme", {"pos_points": [*compute_extreme_points(RING), (620, 440)], "neg_points": [(700, 440)]}, RING),
        ("points", {"pos_points": [(730.5, 140.25)], "obj_bbox": None}, RECTANGLE),
        ("points", {"pos_points": [], "obj_bbox": [(840, 60), (620, 220)]}, RECTANGLE),
    ],
)
def test_interactor_returns_same_mask_in_both_formats(make_client, route, fields, expected_shape):
    (shape,) = post_frame(make_client(fourclick_cvat_reply="shapes"), route, **fields).json["shapes"]
    assert shape["type"] == "mask"
    assert compute_cvat_mask_iou(shape["points"], expected_shape, SIZE) > 0.95
    (confidence,) = shape["attributes"]
    assert confidence["spec_id"] == 0
    assert isinstance(confidence["value"], str)
    assert 0.5 < float(confidence["value"]) <= 1
    mask_response = post_frame(make_client(fourclick_cvat_reply="mask"), route, **fields).json
    assert mask_response.keys() == {"mask"}
    assert encode_mask(np.array(mask_response["mask"], bool)) == shape["points"]


@pytest.mark.parametrize(("max_pixels", "formats"), [(SIZE[0] * SIZE[1], ["mask", "shapes"]), (100, ["shapes"])])
def test_interactor_default_reply_has_both_formats_up_to_size_limit(make_client, monkeypatch, max_pixels, formats):
    monkeypatch.setattr(cvat, "_MAX_AUTO_MASK_PIXELS", max_pixels)
    default_reply, *replies = (
        post_frame(client, "points", obj_bbox=[(840, 60), (620, 220)]).json
        for client in (make_client(), *(make_client(fourclick_cvat_reply=name) for name in formats))
    )
    assert default_reply == {name: reply[name] for name, reply in zip(formats, replies, strict=True)}


def test_interactor_confidence_is_visible_in_cvat(make_client, pipeline):
    with patch.object(pipeline, "segment", return_value=PolygonPrediction(RECTANGLE, 0.3)):
        (shape,) = post_frame(make_client(), "points", pos_points=[(730, 140)]).json["shapes"]
    assert float(shape["attributes"][0]["value"]) == 0.5


@pytest.mark.parametrize(
    ("positive_indices", "negative_indices", "expected_indices"),
    [([0], [], [0, 1, 2]), ([1], [2], [0, 1])],
)
def test_similar_returns_examples_and_results(make_client, positive_indices, negative_indices, expected_indices):
    centers = shapely.get_coordinates(shapely.centroid(similar_scene.DISCS))
    fields = {
        "image": base64.b64encode(encode_image(Image.fromarray(similar_scene.IMAGE.pixels))).decode(),
        "obj_bbox": np.reshape(similar_scene.DISCS[0].bounds, (2, 2)).tolist(),
        "pos_points": centers[positive_indices].tolist(),
        "neg_points": centers[negative_indices].tolist(),
    }
    visible_shapes = [
        mask_to_polygons(decode_mask(shape["points"], image_width=256, image_height=256))
        for shape in post_frame(make_client(), "similar", **fields).json["shapes"]
        if float(shape["attributes"][0]["value"]) >= 0.5
    ]
    assert similar_scene.list_disc_indices(visible_shapes) == expected_indices


def test_interactor_correction_needs_no_encoder_pass(make_client, monkeypatch):
    extreme_points = compute_extreme_points(RECTANGLE)
    post_frame(make_client(), "extreme", pos_points=extreme_points)
    monkeypatch.setattr(CropRegion, "extract_pixels", None)  # Every encoder pass calls it.
    assert post_frame(make_client(), "extreme", pos_points=extreme_points, neg_points=[(630, 70)]).json["shapes"]


@pytest.mark.parametrize(
    ("route", "fields", "expected_status", "expected_message"),
    [
        ("points", {"image": "no base64!", "pos_points": [(1, 1)]}, 400, "not valid base64"),
        ("detect", {"image": "AAAA"}, 400, "cannot be read"),
        ("points", {"pos_points": [(1000, 1)]}, 400, "outside the 900 x 600 image"),
        ("points", {"pos_points": [(1, 2, 3)]}, 400, "pos_points"),
        ("points", {"pos_points": [(1, 1)] * 257}, 413, "at most 256"),
        ("points", {}, 400, "no prompt"),
        ("extreme", {"pos_points": [(1, 1)] * 3}, 400, "4 extreme clicks, got only 3"),
        ("similar", {"neg_points": [], "obj_bbox": None}, 400, "at least 1 example"),
        ("similar", {"obj_bbox": [(1, 1)] * 3}, 400, "2 corners for each box, got 3"),
        ("points?project=9", {"pos_points": [(1, 1)]}, 400, "not the id of a known project"),
        ("points", {"image": "A" * 2**22}, 413, "FOURCLICK_MAX_BODY_MB"),
    ],
)
def test_cvat_routes_reject_invalid_input(make_client, route, fields, expected_status, expected_message):
    response = post_frame(make_client(fourclick_max_body_mb=3), route, **fields)
    assert response.status_code == expected_status
    assert expected_message in response.json["error"]


@pytest.mark.parametrize("image_cache_mb", [0, 512])
def test_detect_decodes_frame_once(make_client, image_cache_mb):
    client = make_client(fourclick_image_cache_mb=image_cache_mb)
    with patch("PIL.Image.open", wraps=Image.open) as open_image:
        assert post_frame(client, "detect", classes={"unknown class": []}).json == []
    assert open_image.call_count == 1


def test_detect_reuses_frame_decoded_by_interactor(make_client, monkeypatch):
    client = make_client()
    assert post_frame(client, "points", pos_points=[(730, 140)]).json["shapes"]
    monkeypatch.setattr(Image, "open", None)
    assert post_frame(client, "detect", classes={"unknown class": []}).json == []
