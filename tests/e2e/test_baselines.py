"""Train each baseline model on a few objects, then evaluate and serve it."""

import json
import os
import pickle
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
import shapely
import torch
from typer.testing import CliRunner

from fourclick import FourclickError, Segmenter
from fourclick.cli import app as cli_app
from fourclick.processes import ChildProcess, find_free_port
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.baselines.base import get_network_class
from ml_backend.modeling.baselines.config import ARCHITECTURES, BaselineConfig, BaselineInput, create_baseline_config
from ml_backend.modeling.pretrained import PretrainedCheckpoint
from ml_backend.utils.progress import ignore_progress
from tests.support.cli import run_cli
from tests.support.notched_discs import generate_notched_disc, write_dataset
from tests.support.predict_requests import build_click, build_extreme_clicks, build_predict_request
from tests.support.synthetic_image import CIRCLE, compute_extreme_points, parse_polygon, polygon_iou
from training.baselines import modules
from training.core import trainer
from training.core.config import TrainingConfig
from training.core.run import train_model
from training.datasets import read_dataset

TRAINING_STEPS = {"dextr": 60, "polygon-rnn": 70, "pointrend": 40}
REDUCED_CROP_SIZE = 96
CLI_WITH_CROP_SIZE = """
from dataclasses import replace
from fourclick.cli import main
from ml_backend.modeling.baselines.config import ARCHITECTURES
ARCHITECTURES[{arch!r}] = replace(ARCHITECTURES[{arch!r}], crop_size={crop_size})
main()
"""
ARCHS = ["dextr", "polygon-rnn", pytest.param("pointrend", marks=pytest.mark.detectron2)]
PIXELS, GT_SHAPE = generate_notched_disc(0)
EXTREME_POINTS = compute_extreme_points(GT_SHAPE)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("dataset"), range(3), 0)


@pytest.fixture(scope="module", params=ARCHS)
def arch(request):
    """The architecture under test, with a smaller crop if it is fully convolutional."""
    spec = ARCHITECTURES[request.param]
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not spec.predicts_vertices:
            monkeypatch.setitem(ARCHITECTURES, request.param, replace(spec, crop_size=REDUCED_CROP_SIZE))
        yield request.param


@pytest.fixture(scope="module")
def model_directory(arch, dataset_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("baseline") / arch
    baseline_config = create_baseline_config(arch, None, None, None, False)
    config = TrainingConfig(None, max_steps=TRAINING_STEPS[arch], baseline_config=baseline_config)
    image_records = read_dataset(dataset_directory).images
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(modules, "BATCH_SIZE", 2)
        monkeypatch.setattr(trainer, "VALIDATION_COUNT", 4)
        train_model(image_records, output_directory, config, False, time.monotonic(), ignore_progress)
    return output_directory


@pytest.fixture(scope="module")
def segmenter(model_directory):
    return Segmenter(model_directory)


def test_segment_overfits_training_object(segmenter):
    outline = segmenter.segment(PIXELS, extreme=EXTREME_POINTS)
    # A model that has not learned the notch cannot beat the convex hull.
    assert polygon_iou(outline.shape, GT_SHAPE) > polygon_iou(GT_SHAPE.convex_hull, GT_SHAPE) + 0.03
    assert 0 < outline.score <= 1


def test_segment_applies_correction_click(arch, segmenter):
    left, top, right, bottom = GT_SHAPE.bounds
    point = ((left + right) / 2, top + (bottom - top) / 6)
    correction = {"negative" if arch == "dextr" else "contour": [point]}
    outline = segmenter.segment(PIXELS, extreme=EXTREME_POINTS)
    corrected_outline = segmenter.segment(PIXELS, extreme=EXTREME_POINTS, **correction)
    assert corrected_outline.shape != outline.shape
    if arch == "polygon-rnn":
        assert corrected_outline.shape.exterior.distance(shapely.Point(point)) < 1.5
    assert segmenter.segment(PIXELS, polygon=outline, **correction).shape.area < outline.shape.area


def test_segment_rejects_strokes(arch, segmenter):
    with pytest.raises(FourclickError, match=f"{arch} model takes four extreme clicks.*cannot use strokes"):
        segmenter.segment(PIXELS, extreme=EXTREME_POINTS, include=[[EXTREME_POINTS[0]]])


def test_evaluate_needs_no_pretrained_weights_and_holds_slot(arch, model_directory, dataset_directory, monkeypatch):
    slot, observed_lock_states = threading.Lock(), set()
    network_class = get_network_class(arch)
    prepare_inputs = network_class.prepare_inputs

    def record_lock_state(network, samples):
        observed_lock_states.add(slot.locked())
        return prepare_inputs(network, samples)

    monkeypatch.setattr(network_class, "prepare_inputs", record_lock_state)
    monkeypatch.setattr(SegmentationPipeline, "acquire_inference_slot", lambda _: slot)
    monkeypatch.setattr(PretrainedCheckpoint, "download_file", lambda *_: pytest.fail("Pretrained weights were read."))
    arguments = ["evaluate", str(dataset_directory), "--model", str(model_directory), "--json", "--limit", "1"]
    summary = json.loads(CliRunner().invoke(cli_app, arguments, catch_exceptions=False).stdout)
    assert observed_lock_states == {True}
    assert summary["iou"] > 0.7
    assert "noc90" not in summary
    assert list(summary["iou_after_corrections"]) == ["click-deepest" if arch == "dextr" else "contour-worst"]
    if arch == "polygon-rnn":
        strictest, *_, loosest = summary["vertex_corrections"].values()
        assert strictest["clicks"] >= loosest["clicks"]
        assert strictest["iou"] > 0.8


def test_serve_needs_no_pretrained_weights(arch, model_directory, image_server, tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    port, code = find_free_port(), CLI_WITH_CROP_SIZE.format(arch=arch, crop_size=ARCHITECTURES[arch].crop_size)
    command = [sys.executable, "-c", code, "serve", "--port", str(port), "--model", str(model_directory)]
    with ChildProcess("The backend", command, environment, port, tmp_path / "backend.log") as backend:
        backend.wait_until_healthy()

        def post_predict(clicks):
            body = build_predict_request(f"{image_server.url}/scene.png", clicks)
            return httpx.post(f"{backend.url}/predict", json=body, timeout=60)

        rejected_response = post_predict([build_click((470, 300))])
        response = post_predict(build_extreme_clicks(CIRCLE))
    assert polygon_iou(parse_polygon(response.json()["results"][0]["result"][0]), CIRCLE) > 0.5
    assert rejected_response.status_code == 400
    assert "takes four extreme clicks" in rejected_response.json()["error"]


def test_train_model_skips_step_that_would_exceed_time_limit(dataset_directory, tmp_path, monkeypatch):
    step_durations = []

    def compute_batch_loss(module, network, cache, rng):
        step_durations.append(25)
        return network.classifier[-1].bias.sum()

    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: sum(step_durations)))
    monkeypatch.setattr(modules.DextrTrainingModule, "compute_batch_loss", compute_batch_loss)
    monkeypatch.setattr(modules.DextrTrainingModule, "validate", lambda *_: 0.5)
    config = TrainingConfig(None, time_limit_minutes=1, baseline_config=BaselineConfig(arch="dextr", inputs="extreme"))
    train_model(read_dataset(dataset_directory).images, tmp_path, config, False, 0, ignore_progress)
    assert sum(step_durations) == 50


@pytest.mark.detectron2
@torch.no_grad()
def test_load_pretrained_weights_reproduces_features_of_coco_checkpoint(tmp_path):
    from ml_backend.modeling.baselines.pointrend import build_mask_rcnn

    torch.manual_seed(0)
    reference_model, checkpoint_path = build_mask_rcnn(80, 3, True).eval(), tmp_path / "model_final.pkl"
    arrays = {name: tensor.numpy() for name, tensor in reference_model.state_dict().items()}
    checkpoint_path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    config = create_baseline_config("pointrend", None, None, None, True)
    network = get_network_class("pointrend")(config).eval()
    network.load_pretrained_weights(checkpoint_path)
    bgr_image = torch.tensor(PIXELS[..., ::-1] - (103.53, 116.28, 123.675)).float().permute(2, 0, 1)[None]
    expected_features = reference_model.backbone(bgr_image)["p2"]
    features = network.extract_features([BaselineInput(config, PIXELS, None, ())])["p2"]
    assert (features - expected_features).norm() < 1e-4 * expected_features.norm()


@pytest.mark.detectron2
def test_train_rejects_corrupt_coco_checkpoint(dataset_directory, tmp_path):
    checkpoint_path = tmp_path / "model_final.pkl"
    checkpoint_path.write_bytes(b"not a checkpoint")
    options = ["--arch", "pointrend", "--checkpoint", checkpoint_path, "--out", tmp_path / "model"]
    process = run_cli("train", dataset_directory, *options)
    assert "cannot be read as a detectron2 checkpoint" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.detectron2
def test_train_supports_uncropped_inputs(dataset_directory, tmp_path):
    options = ["--arch", "pointrend", "--inputs", "uncropped", "--steps", "2", "--out", str(tmp_path)]
    result = CliRunner().invoke(cli_app, ["train", str(dataset_directory), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    assert GT_SHAPE.envelope.buffer(2).covers(Segmenter(tmp_path).segment(PIXELS, box=GT_SHAPE.bounds).shape)
