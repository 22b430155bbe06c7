"""Requests that exceed a limit, or whose cost could be far out of proportion to their size."""

import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ml_backend.errors import InputError
from ml_backend.label_studio.converters.brush_rle import encode_brush_rle
from ml_backend.label_studio.converters.prompts import parse_strokes
from ml_backend.label_studio.labeling_config import collect_class_aliases, parse_labeling_config
from ml_backend.label_studio.schemas import parse_regions
from ml_backend.structures.prompts import ClickType
from tests.support.predict_requests import (
    CONFIG,
    IMAGE,
    build_click,
    build_predict_request,
    build_result_item,
    build_stroke,
    build_touch,
)
from tests.support.synthetic_image import SIZE

RESOURCE_LIMITED_SCRIPT = """
import resource, psutil
from pydantic import ValidationError
from ml_backend.errors import InputError, format_validation_error
from ml_backend.label_studio.labeling_config import collect_class_aliases, parse_labeling_config
from ml_backend.label_studio.interactive.schemas import PredictRequest
from ml_backend.label_studio.schemas import parse_regions

resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (400 << 20)] * 2)
resource.setrlimit(resource.RLIMIT_CPU, [30] * 2)
try:
    PredictRequest.model_validate_json('{"tasks": [' + "1," * 2_000_000 + "1]}")
except ValidationError as error:
    print(format_validation_error(error))
try:
    parse_regions([{"type": "polygon", "value": {"points": [1] * 2_000_000}}], "polygon")
except InputError as error:
    print(error)
images = "".join(f'<Image name="{index}"/>' for index in range(20_000))
labels = "".join(f'<Label value="{index}"/>' for index in range(20_000))
image_tags = parse_labeling_config(f'<View>{images}<PolygonLabels name="p" toName="0">{labels}</PolygonLabels></View>')
print(len(image_tags), len(collect_class_aliases(image_tags)))
"""
XML_FRAGMENTS = [
    '"',
    "<",
    ">",
    "/>",
    "$",
    "$a[",
    "&",
    ",",
    " ",
    "<!--",
    "<Label/>",
    '<Image name=""/>',
    ' toName="image"',
]


def build_speckled_stroke():
    """Return a brush region with 900 connected components."""
    mask = np.zeros(SIZE[::-1], bool)
    mask[:90:3, :90:3] = True
    return build_result_item("stroke", "brushlabels", {"rle": encode_brush_rle(mask), "brushlabels": ["Include"]})


def test_parsers_handle_long_lists_within_memory_and_cpu_limits():
    output = subprocess.check_output([sys.executable, "-c", RESOURCE_LIMITED_SCRIPT], text=True)
    tasks_error, points_error, config_counts = output.splitlines()
    assert tasks_error.startswith("tasks.0: ")
    assert "value.points.0: " in points_error
    assert config_counts == "20000 20000"


@pytest.mark.parametrize(
    ("build_overrides", "expected_pattern"),
    [
        (lambda: {"config": f"<View>{' ' * 1_000_000}</View>"}, "1,000,000 characters"),
        (lambda: {"config": "<View>" * 51 + IMAGE + "</View>" * 51}, "50 (levels )?deep|depth.* 50"),
        (lambda: {"clicks": [{"type": "keypoint"}] * 20_001}, "20,000 .*regions"),
        (lambda: {"draft": [build_stroke("Include", build_touch([(5, 5)] * 20_001))]}, "20,000 points"),
        (lambda: {"clicks": [build_speckled_stroke()]}, "256 .*strokes"),
    ],
)
def test_predict_names_exceeded_limit(make_client, image_server, build_overrides, expected_pattern):
    arguments = {"clicks": [build_click((180, 170))]} | build_overrides()
    response = make_client().post("/predict", json=build_predict_request(f"{image_server.url}/scene.png", **arguments))
    assert response.status_code == 413
    assert re.search(expected_pattern, response.json["error"])


def test_parse_strokes_splits_scribble_only_at_eraser():
    scribble = [(20, 300), *np.random.default_rng(0).uniform(200, 400, (100, 2))]
    eraser = build_touch([(60, 0), (60, 599)], 10, "eraser")
    (region,) = parse_regions([build_stroke("Include", build_touch(scribble), eraser)], "brush")
    first_points, second_points = (stroke.prompt.points for stroke in parse_strokes(region, ClickType.POSITIVE, SIZE))
    assert (first_points[-1][0], second_points[0][0]) == pytest.approx((55, 65))
    assert len(second_points) == len(scribble)


@given(st.integers(0, len(CONFIG)), st.integers(0, 40), st.sampled_from(["", *XML_FRAGMENTS]))
def test_parse_labeling_config_returns_tags_or_input_error_for_mutated_config(start, length, fragment):
    config = CONFIG[:start] + fragment + CONFIG[start + length :]
    try:
        image_tags = parse_labeling_config(config)
        for image_tag in image_tags.values():
            assert isinstance(image_tag.get_image_url({"image": "a.png"}, None), str)
            assert image_tag.resolve_class(None, None) in (None, *collect_class_aliases(image_tags))
    except InputError as error:
        assert str(error).endswith(".")
        assert "\n" not in str(error)
