import pytest

from ml_backend.label_studio.converters.prompts import get_stroke_type
from ml_backend.label_studio.converters.regions import resolve_region_class
from ml_backend.label_studio.labeling_config import parse_labeling_config
from ml_backend.label_studio.schemas import parse_regions
from ml_backend.structures.prompts import ClickType
from tests.support.predict_requests import BRUSH_CONFIG, CONFIG, build_polygon, build_result_item, build_stroke
from tests.support.synthetic_image import RECTANGLE


@pytest.mark.parametrize(
    ("polygon_label", "selector_label", "provenance_label", "expected_class"),
    [
        pytest.param("Cat", "Cat", None, "Cat", id="same class twice"),
        pytest.param("Cat", "Dog", "Cat", "Dog", id="changed in the selector"),
        pytest.param("Dog", "Cat", "Cat", "Dog", id="changed in the polygon row"),
        pytest.param("Cat", "Dog", None, None, id="no recorded class"),
        pytest.param("Cat", "Dog", "Bird", None, id="changed in both"),
        pytest.param("Cat", "occluded", "Cat", "Cat", id="attribute"),
    ],
)
def test_resolve_region_class_returns_last_choice(polygon_label, selector_label, provenance_label, expected_class):
    provenance = {"model": "model", "clicks": 4, "label": provenance_label}
    polygon = build_polygon(RECTANGLE, polygon_label, meta={"fourclick": provenance})
    selector_item = build_result_item("label", "labels", {"labels": [selector_label]}, id=polygon["id"])
    (region,) = parse_regions([polygon, selector_item], "polygon")
    assert resolve_region_class(region, {"Cat", "Dog", "Bird"}) == expected_class


@pytest.mark.parametrize(
    ("label", "config", "expected_type"),
    [
        ("Exclude", CONFIG, ClickType.NEGATIVE),
        ("include", None, ClickType.POSITIVE),
        ("Cat", None, None),
        ("Include", BRUSH_CONFIG, None),
    ],
)
def test_get_stroke_type_separates_prompts_from_annotations(label, config, expected_type):
    (region,) = parse_regions([build_stroke(label)], "brush")
    assert get_stroke_type(region, config and parse_labeling_config(config)["image"]) == expected_type
