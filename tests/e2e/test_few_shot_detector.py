"""The few-shot detector's commands, its networks against transformers, and detectors of earlier releases."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Dinov2WithRegistersModel

from fourclick import FourclickError, Segmenter
from ml_backend.modeling.checkpoint import DetectorConfig, create_checkpoint, load_model
from ml_backend.modeling.detection.dinov2 import Dinov2Encoder
from ml_backend.modeling.detection.head import DetectorHead
from ml_backend.modeling.pretrained import DINOV2, SAM_TINY
from ml_backend.preannotation.detector_router import DetectorRouter, get_default_classes
from ml_backend.preannotation.few_shot.features import DINOV2_IMAGE_SIZE, get_feature_extractor
from ml_backend.preannotation.few_shot.fitting import fit_detector
from tests.support.cli import run_cli
from tests.support.notched_discs import LABEL, generate_notched_disc, write_dataset
from tests.support.scattered_shapes import create_labeled_image, generate_scene

IMAGE, _ = generate_scene(0)


@pytest.fixture(scope="module")
def one_image_model(tmp_path_factory):
    dataset, directory = write_dataset(tmp_path_factory.mktemp("dataset"), [0], 0), tmp_path_factory.mktemp("model")
    result = run_cli("train", dataset, "--out", directory, "--detector-only")
    assert result.returncode == 0, result.stderr
    return directory


def test_train_detector_only_keeps_click_model(pipeline, one_image_model):
    expected_names = ["detector.json", "detector.safetensors", "model.json", "model.safetensors"]
    assert sorted(path.name for path in one_image_model.iterdir()) == expected_names
    assert load_model(one_image_model).segmenter.metadata == pipeline.model.segmenter.metadata


def test_preannotate_serves_one_image_model_without_torch(one_image_model, tmp_path, monkeypatch):
    Image.fromarray(generate_notched_disc(1)[0]).save(tmp_path / "disc.png")
    monkeypatch.setenv("DEVICE", "cpu")
    arguments = ["preannotate", tmp_path, "--model", one_image_model, "--out", tmp_path / "out.json"]
    script = "import sys; sys.modules['torch'] = None; import fourclick.cli; fourclick.cli.main()"
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    document = json.loads((tmp_path / "out.json").read_text())
    assert [category["name"] for category in document["categories"]] == [LABEL]
    assert len(document["annotations"]) == 1


@pytest.fixture(scope="module")
def segmenter(one_image_model):
    return Segmenter(one_image_model)


def test_segmenter_detect_returns_labeled_outline(segmenter):
    pixels, shape = generate_notched_disc(1)
    (outline,) = segmenter.detect(pixels)
    assert outline.geojson()["properties"]["label"] == LABEL
    assert outline.shape.bounds == pytest.approx(shape.bounds, abs=4)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"classes": ["tumor"]}, "No detector knows"), ({"classes": "car"}, "classes must"), ({"threshold": 2}, "0 to 1")],
)
def test_segmenter_detect_rejects_invalid_argument(segmenter, options, expected_message):
    with pytest.raises(FourclickError, match=expected_message):
        segmenter.detect(IMAGE.pixels, **options)


@torch.inference_mode()
def test_dinov2_encoder_matches_transformers():
    encoder = Dinov2Encoder(DINOV2.get_verified_weights(), DINOV2_IMAGE_SIZE)
    pixels = torch.tensor(IMAGE.full_crop.extract_pixels(IMAGE.pixels, DINOV2_IMAGE_SIZE)[None])
    reference = Dinov2WithRegistersModel.from_pretrained(DINOV2.get_verified_directory())
    expected_tokens = reference(encoder.normalize(pixels)).last_hidden_state[:, 5:]
    assert torch.allclose(encoder(pixels)[1].flatten(1, 2), expected_tokens, atol=1e-2)


@torch.inference_mode()
def test_decode_prompts_matches_transformers(pipeline):
    extractor = get_feature_extractor(pipeline)
    tile = extractor.encode_tile(IMAGE, IMAGE.full_crop)
    logits, iou_predictions, *_ = extractor.decode_prompts(tile, np.array([[21.0, 21, 21, 21]]))
    expected = SAM_TINY.load_sam(448)(
        image_embeddings=[
            torch.tensor(np.asarray(features)).permute(0, 3, 1, 2) for features in reversed(tile.sam_features)
        ],
        input_points=torch.full((1, 1, 1, 2), 4 * 21 - 0.5),
        input_labels=torch.ones((1, 1, 1), dtype=torch.long),
    )
    assert ((logits > 0) == (expected.pred_masks[0, 0].numpy() > 0)).mean() > 0.99
    assert iou_predictions == pytest.approx(expected.iou_scores[0, 0].numpy(), abs=0.03)


def test_dense_detector_serves_alone_and_as_proposal_source(pipeline, tmp_path):
    """The head is untrained, and its bias makes it report a box at each anchor point of stride 32."""
    torch.manual_seed(0)
    head = DetectorHead(1)
    torch.nn.init.constant_(head.box_heads[-1].bias[:1], 8.0)
    state_dict = {name: tensor.numpy() for name, tensor in head.state_dict().items()}
    dense = create_checkpoint(state_dict, {}, DetectorConfig(classes=["legacy"], tile_size=448, threshold=0.4))
    dense_pipeline = pipeline.with_model(replace(pipeline.model, detector=dense))
    few_shot = fit_detector(dense_pipeline, [create_labeled_image(0, ("disc",))], tmp_path)
    served_classes = []
    for model in (dense_pipeline.model, replace(pipeline.model, detector=few_shot)):
        detections, _ = DetectorRouter(pipeline.with_model(model)).detect(IMAGE, get_default_classes(model), None)
        served_classes.append({detection.label for detection in detections})
    assert served_classes == [{"legacy"}, {"legacy", "disc"}]
