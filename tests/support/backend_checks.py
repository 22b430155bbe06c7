"""Requests to a backend that runs in another process."""

import httpx

from tests.support.predict_requests import build_extreme_clicks, build_predict_request
from tests.support.synthetic_image import ELLIPSE, parse_polygon, polygon_iou


def post_clicks(backend_url, image_server, clicks):
    body = build_predict_request(f"{image_server.url}/scene.png", clicks)
    return httpx.post(f"{backend_url}/predict", json=body, timeout=120).json()["results"][0]["result"]


def assert_segments_ellipse(backend_url, image_server):
    clicks = build_extreme_clicks(ELLIPSE)
    assert post_clicks(backend_url, image_server, clicks[:3]) is None
    assert polygon_iou(parse_polygon(post_clicks(backend_url, image_server, clicks)[0]), ELLIPSE) > 0.97
