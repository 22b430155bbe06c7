import dataclasses
import inspect
import io
import os
import subprocess
import sys

import numpy as np
import pytest
import shapely
from PIL import ExifTags, Image

from fourclick import FourclickError, Segmenter
from tests.support.invalid_arguments import INVALID_VALUES
from tests.support.synthetic_image import RECTANGLE, SIZE, encode_image, polygon_iou, render_pixels

ROTATE_90_CLOCKWISE = 6  # An EXIF orientation.


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter()


@pytest.fixture(scope="module")
def expected_outline(segmenter):
    return segmenter.segment(render_pixels(), box=RECTANGLE.bounds)


@pytest.mark.parametrize("convert_path", [lambda path: path, str, Image.open], ids=["path", "string", "pillow"])
def test_segment_gives_same_result_for_each_image_type(segmenter, synthetic_image_path, expected_outline, convert_path):
    assert segmenter.segment(convert_path(synthetic_image_path), box=RECTANGLE.bounds) == expected_outline


def test_segment_applies_exif_orientation_of_pillow_image(segmenter, expected_outline):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_90_CLOCKWISE
    content = encode_image(Image.fromarray(np.rot90(render_pixels())), exif=exif)
    assert segmenter.segment(Image.open(io.BytesIO(content)), box=RECTANGLE.bounds) == expected_outline


def test_outline_mask_matches_object_area(expected_outline):
    mask = expected_outline.mask()
    assert mask.shape == SIZE[::-1]
    assert mask.sum() == pytest.approx(RECTANGLE.area, rel=0.02)


@pytest.mark.parametrize(
    "truncated_rectangle",
    [shapely.box(620, 60, 800, 220), [(620, 60), (800, 60), (800, 220), (620, 220)]],
    ids=["shapely", "vertices"],
)
def test_segment_corrects_existing_polygon(segmenter, truncated_rectangle):
    outline = segmenter.segment(render_pixels(), include=[[(820, 100), (820, 180)]], polygon=truncated_rectangle)
    assert polygon_iou(outline.shape, RECTANGLE) > 0.95


@pytest.mark.parametrize(
    ("prompts", "expected_message"),
    [
        ({}, "no prompt"),
        ({"extreme": [(1, 1)] * 3}, r"extreme clicks, \w+ 3"),
        ({"positive": [(901, 1)]}, "outside"),
        ({"positive": [(float("nan"), 1)]}, "outside"),
        ({"positive": (5, 5)}, r"positive must be a sequence of \(x, y\) pairs, got .* shape \(2,\)"),
        ({"exclude": [[(5, 5), (6,)]]}, r"exclude\[0\] must be .*, got \[\(5, 5\), \(6,\)\]"),
        ({"box": (9, 9, 1, 1)}, "left, top, right, bottom"),
        ({"box": (9, 9, 1)}, r"box must be four numbers .* shape \(3,\)"),
    ],
)
def test_segment_rejects_invalid_prompts(segmenter, synthetic_image_path, prompts, expected_message):
    with pytest.raises(FourclickError, match=expected_message):
        segmenter.segment(synthetic_image_path, **prompts)


@pytest.mark.parametrize("value", INVALID_VALUES, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("name", list(inspect.signature(Segmenter.segment).parameters)[1:])
def test_segment_raises_fourclick_error_for_each_invalid_argument(segmenter, name, value):
    arguments = {"image": np.zeros((8, 8), np.uint8), "include": [[(1, 1)]]} | {name: value}
    with pytest.raises(FourclickError):
        segmenter.segment(**arguments)


@pytest.mark.parametrize("value", INVALID_VALUES, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("name", inspect.signature(Segmenter).parameters)
def test_segmenter_raises_fourclick_error_for_each_invalid_argument(name, value):
    with pytest.raises(FourclickError):
        Segmenter(**{name: value})


def test_segment_boxes_equals_segment_in_order(segmenter, expected_outline):
    outlines = segmenter.segment_boxes(render_pixels(), np.array([RECTANGLE.bounds] * 2), labels=["a", "b"])
    assert outlines == [dataclasses.replace(expected_outline, label=label) for label in "ab"]


def test_segment_boxes_clips_box_to_image(segmenter):
    (outline,) = segmenter.segment_boxes(render_pixels()[:220, :840], [(620, 60, 845, 225)])
    assert polygon_iou(outline.shape, RECTANGLE) > 0.95


@pytest.mark.parametrize(
    ("method_name", "name"),
    [("segment_boxes", "boxes"), ("segment_boxes", "labels"), ("detect", "classes"), ("detect", "threshold")],
)
def test_batch_method_raises_fourclick_error_for_each_invalid_argument(segmenter, method_name, name):
    arguments = {"boxes": [(1, 1, 4, 4)] * 2} if method_name == "segment_boxes" else {}
    for value in INVALID_VALUES:
        with pytest.raises(FourclickError):
            getattr(segmenter, method_name)(np.zeros((8, 8), np.uint8), **arguments | {name: value})


def test_segment_boxes_names_invalid_box(segmenter):
    with pytest.raises(FourclickError, match=r"boxes\[1\] must .* overlap the 8 x 8 image"):
        segmenter.segment_boxes(np.zeros((8, 8), np.uint8), [(1, 1, 4, 4), (9, 9, 12, 12)])


def test_segment_rejects_float_color_array(segmenter):
    with pytest.raises(FourclickError, match=r"image must be .* got float64 values of shape \(8, 8, 3\)"):
        segmenter.segment(np.zeros((8, 8, 3)), positive=[(1, 1)])


def test_segmenter_on_cpu_imports_neither_telemetry_nor_torch(pipeline):
    code = "import sys, fourclick; fourclick.Segmenter(); print(*(name for name in sys.modules if sys.modules[name]))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"DEVICE": "cpu"}, text=True)
    package_names = {name.partition(".")[0] for name in output.split()}
    assert package_names & {"openvino", "openvino_telemetry", "torch"} == {"openvino"}
