import threading
from itertools import combinations

import numpy as np
import pytest
import shapely

from ml_backend.engines.pytorch import TorchEngine
from ml_backend.inference.embedding_cache import EmbeddingCache
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.prompts import Click, ClickType
from tests.support.synthetic_image import ELLIPSE, RING, compute_extreme_points, polygon_iou, render_pixels

IMAGE = InputImage("synthetic", render_pixels())
OPTIONS = PolygonOptions()


def create_extreme_clicks(shape):
    return tuple(Click(ClickType.EXTREME, *point) for point in compute_extreme_points(shape))


@pytest.fixture(scope="module")
def float32_pipeline():
    return SegmentationPipeline(TorchEngine("cpu", bf16=False))


def test_segment_matches_float32_pytorch(pipeline, float32_pipeline):
    prompts = (*create_extreme_clicks(RING), Click(ClickType.NEGATIVE, 700, 440))
    prediction = pipeline.segment(IMAGE, prompts, OPTIONS)
    expected_prediction = float32_pipeline.segment(IMAGE, prompts, OPTIONS)
    assert polygon_iou(prediction.shape, expected_prediction.shape) > 0.98
    assert prediction.score == pytest.approx(expected_prediction.score, abs=0.02)


@pytest.mark.parametrize("click_type", [ClickType.CONTOUR, ClickType.NEGATIVE])
def test_correction_keeps_logits_on_opposite_side(pipeline, click_type):
    prompts = create_extreme_clicks(ELLIPSE)
    before, after = (
        pipeline.predictor._predict_iteratively(IMAGE, sequence).logits
        for sequence in (prompts, (*prompts, Click(click_type, 262, 120)))
    )
    changes, half_size = np.abs(after - before), len(before) // 2
    assert changes[:half_size, half_size:].max() > 1
    assert changes[half_size:, : half_size // 2].max() < 0.01


def test_segment_result_is_independent_of_caches(pipeline):
    prompts = (
        Click(ClickType.POSITIVE, 120, 450),
        Click(ClickType.POSITIVE, 300, 450),
        Click(ClickType.NEGATIVE, 212, 450),
    )
    incremental_predictions = [pipeline.segment(IMAGE, prompts[:count], OPTIONS) for count in (1, 2, 3)]
    assert pipeline.segment(InputImage("uncached", IMAGE.pixels), prompts, OPTIONS) == incremental_predictions[-1]


@pytest.mark.parametrize(("x", "y"), [(40, 30), (4160, 30), (40, 2570), (4160, 2570)])
def test_segment_has_no_offset_in_corners_of_large_image(pipeline, x, y):
    pixels = np.full((2800, 4400, 3), 60, np.uint8)
    pixels[y : y + 200, x : x + 200] = (230, 180, 40)
    square = shapely.box(x, y, x + 200, y + 200)
    shape = pipeline.segment(InputImage((x, y), pixels), create_extreme_clicks(square), OPTIONS).shape
    assert shape.centroid.distance(square.centroid) < 1
    assert polygon_iou(shape, square) > 0.98


@pytest.mark.parametrize("click_indices", list(combinations(range(4), 3)))
def test_prefetch_crops_saves_encoder_pass_without_changing_result(pipeline, monkeypatch, click_indices):
    # The result must not depend on how many crops a slow machine encodes before the tasks expire.
    monkeypatch.setattr("ml_backend.inference.idle_executor._QUEUE_TTL_SECONDS", float("inf"))
    clicks = create_extreme_clicks(ELLIPSE)
    expected_prediction = pipeline.segment(IMAGE, clicks, OPTIONS)
    image = InputImage(click_indices, IMAGE.pixels)
    pipeline.prefetch_crops(image, tuple(clicks[index] for index in click_indices))
    pipeline.idle_executor.wait_until_idle()
    monkeypatch.setattr(pipeline.embedding_cache, "_encoder", lambda _: pytest.fail("The crop was not prefetched."))
    assert pipeline.segment(image, clicks, OPTIONS) == expected_prediction


@pytest.mark.parametrize(
    ("method_name", "arguments", "expected_call_count"),
    [
        ("segment", (IMAGE, create_extreme_clicks(ELLIPSE), OPTIONS), 1),
        ("predict_in_shared_crop", (IMAGE, Box(*ELLIPSE.bounds), IMAGE.full_crop, OPTIONS), 1),
        ("prefetch_image", (IMAGE,), 1),
        ("prefetch_crops", (IMAGE, create_extreme_clicks(ELLIPSE)[:3]), 2),
        ("warm_up", (), 1),
    ],
)
def test_pipeline_method_holds_inference_slot(pipeline, monkeypatch, method_name, arguments, expected_call_count):
    slot, observed_lock_states = threading.Lock(), []

    def record_lock_state(*_):
        observed_lock_states.append(slot.locked())
        return [record_lock_state] if len(observed_lock_states) == 1 else []  # one follow-up task, if prefetching

    monkeypatch.setattr(pipeline, "_inference_slots", slot)
    monkeypatch.setattr(pipeline.predictor, "predict" if method_name == "segment" else method_name, record_lock_state)
    getattr(pipeline, method_name)(*arguments)
    pipeline.idle_executor.wait_until_idle()
    assert observed_lock_states == [True] * expected_call_count
    assert not slot.locked()


def test_segment_preempts_prefetching_that_holds_last_slot(pipeline, monkeypatch):
    encoder, prefetch_started = pipeline.embedding_cache.encoder, threading.Event()

    def encode_until_cancelled(image, clicks):
        prefetch_started.set()
        for _ in range(100):
            encoder(image.full_crop.extract_pixels(image.pixels)[None])
        completed_tasks.append(clicks)
        return ()

    completed_tasks, clicks = [], create_extreme_clicks(ELLIPSE)
    monkeypatch.setattr(pipeline, "_inference_slots", threading.Semaphore(1))
    monkeypatch.setattr(pipeline.predictor, "prefetch_crops", encode_until_cancelled)
    pipeline.prefetch_crops(IMAGE, clicks[:3])
    assert prefetch_started.wait(60)
    assert polygon_iou(pipeline.segment(IMAGE, clicks, OPTIONS).shape, ELLIPSE) > 0.9
    pipeline.idle_executor.wait_until_idle()
    assert not completed_tasks


def test_encode_batch_encodes_each_crop_once_with_unbatched_result(float32_pipeline, monkeypatch):
    encoder, batch_sizes = float32_pipeline.embedding_cache.encoder, []

    def encode(pixels):
        batch_sizes.append(len(pixels))
        return encoder(pixels)

    monkeypatch.setattr(float32_pipeline.engine, "batch_size", 2)  # A GPU engine has a batch size above 1.
    cache = EmbeddingCache(float32_pipeline.engine, 1 << 28)
    monkeypatch.setattr(cache, "_encoder", encode)
    crops = [CropRegion(left, 0, 300, 300) for left in (0, 200, 400)]
    for index in range(len(crops)):
        cache.encode_batch(IMAGE, crops[index:])
    *features, _ = cache.get_embedding(IMAGE, crops[1])
    assert batch_sizes == [2, 1]
    for level, expected_level in zip(features, encoder(crops[1].extract_pixels(IMAGE.pixels)[None]), strict=True):
        assert np.allclose(level, expected_level, atol=1e-3)
