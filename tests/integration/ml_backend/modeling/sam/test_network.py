"""Compare the reimplemented networks with transformers' SAM 2."""

import cv2
import numpy as np
import pytest
import torch

from ml_backend.modeling.pretrained import SAM_TINY
from ml_backend.modeling.sam.image_encoder import CropEncoder, ImageEncoder
from ml_backend.modeling.sam.network import SegmenterNetwork
from ml_backend.structures.constants import IMAGE_SIZE
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import Click, ClickType
from ml_backend.transforms.prompt_encoding import encode_prompts
from tests.support import synthetic_image

CROP = CropRegion(0, 0, IMAGE_SIZE, IMAGE_SIZE)


@pytest.fixture(scope="module")
def sam():
    return SAM_TINY.load_sam(IMAGE_SIZE)


@pytest.fixture(scope="module")
def pixels():
    return torch.from_numpy(CROP.extract_pixels(synthetic_image.render_pixels()))[None]


@pytest.fixture(scope="module")
def features(sam, pixels):
    with torch.no_grad():
        return ImageEncoder(sam)(pixels)


@torch.no_grad()
def test_image_encoder_matches_sam(sam, pixels, features):
    normalized = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    neck_output = sam.vision_encoder(normalized.permute(0, 3, 1, 2)).fpn_hidden_states[-1]
    assert np.allclose(features[0], neck_output.permute(0, 2, 3, 1) + sam.no_memory_embedding, atol=1e-3)


@torch.no_grad()
def test_crop_encoder_matches_image_encoder(sam, pixels, features):
    for level, expected_level in zip(CropEncoder(sam)(pixels), features, strict=True):
        assert np.allclose(level, expected_level, atol=1e-3)


@torch.no_grad()
def test_from_sam_predicts_same_logits_as_sam(sam, pixels, features):
    decoder = SegmenterNetwork.from_sam(sam).decoder
    prompts = (Click(ClickType.POSITIVE, 180.5, 170.5),)
    prompt_inputs = encode_prompts(prompts, CROP, None, decoder.sam.frequencies.numpy())
    logits, _, _ = decoder(*features, pixels, *(torch.from_numpy(array[None]) for array in prompt_inputs))
    expected_logits = sam(
        image_embeddings=[level.permute(0, 3, 1, 2) for level in features[::-1]],
        input_points=torch.tensor([[[[180.0, 170.0]]]]),
        input_labels=torch.tensor([[[1]]]),
        multimask_output=False,
    ).pred_masks[0, 0, 0]
    assert np.allclose(logits[0], cv2.resize(expected_logits.numpy(), logits.shape[1:]), atol=1e-3)
