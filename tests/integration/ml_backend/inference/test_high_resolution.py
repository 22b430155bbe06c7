import cv2
import numpy as np
import pytest
import shapely

from ml_backend.inference.pipeline import SegmentationPipeline, load_pipeline
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.settings import read_settings
from ml_backend.structures.boxes import Box
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import ExistingPolygon
from ml_backend.structures.prompts import Click, ClickType
from tests.support.synthetic_image import ELLIPSE, polygon_iou, render_pixels

pytestmark = pytest.mark.slow
OPTIONS = PolygonOptions(single_ring=False)
SPOKE_ENDS = 450 + 350j + 300 * np.exp(2j * np.pi * np.arange(12) / 12)
SPOKES = shapely.MultiLineString([[(450, 350), (end.real, end.imag)] for end in SPOKE_ENDS])
STAR = SPOKES.buffer(2.5).union(shapely.Point(450, 350).buffer(80))


@pytest.fixture(scope="module")
def high_pipeline():
    return load_pipeline(read_settings(fourclick_quality="high"), None)


def test_segment_with_high_quality_resolves_thin_parts(pipeline, high_pipeline):
    pixels = np.where(rasterize_shape(STAR, 900, 700)[..., None], np.uint8((200, 170, 60)), np.uint8((60, 80, 110)))
    image, prompts = InputImage("star", pixels), (Box(*STAR.bounds),)
    fast_iou, high_iou = (
        polygon_iou(candidate.segment(image, prompts, OPTIONS).shape, STAR) for candidate in (pipeline, high_pipeline)
    )
    assert high_iou > fast_iou + 0.05


@pytest.mark.parametrize(
    ("quality", "is_gpu", "expected_interactive", "expected_batch"),
    [("auto", False, "fast", "high"), ("auto", True, "high", "high"), ("fast", True, "fast", "fast")],
)
def test_quality_selects_resolution(
    pipeline, high_pipeline, monkeypatch, quality, is_gpu, expected_interactive, expected_batch
):
    image, prompts = InputImage("synthetic", render_pixels()), (Box(*ELLIPSE.bounds),)
    expected = {
        "fast": pipeline.segment(image, prompts, OPTIONS),
        "high": high_pipeline.segment(image, prompts, OPTIONS),
    }
    monkeypatch.setattr(pipeline.engine, "is_gpu", is_gpu)
    candidate = SegmentationPipeline(pipeline.engine, quality=quality)
    assert expected["fast"] != expected["high"]
    assert candidate.segment(image, prompts, OPTIONS) == expected[expected_interactive]
    assert candidate.batch_pipeline.segment(image, prompts, OPTIONS) == expected[expected_batch]


def test_segment_with_high_quality_skips_small_crop(pipeline, high_pipeline):
    image = InputImage("quarter size", cv2.resize(render_pixels(), None, fx=0.25, fy=0.25))
    prompts = (Box(*(coordinate / 4 for coordinate in ELLIPSE.bounds)),)
    assert high_pipeline.segment(image, prompts, OPTIONS) == pipeline.segment(image, prompts, OPTIONS)


def test_segment_with_high_quality_keeps_polygon_after_lone_negative_click(high_pipeline):
    image, click = InputImage("synthetic", render_pixels()), Click(ClickType.NEGATIVE, 280, 170)
    shape = high_pipeline.segment(image, (click,), OPTIONS, ExistingPolygon(ELLIPSE)).shape
    assert not shape.contains(shapely.Point(click.points[0]))
    assert polygon_iou(shape, ELLIPSE) > 0.8
