"""The pretrained DETR detector, with input normalization and output decoding."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DetrForObjectDetection

from ml_backend.modeling.layers import NormalizeImage
from ml_backend.modeling.pretrained import silence_transformers


class Detr(nn.Module):
    def __init__(self, checkpoint_directory: Path) -> None:
        super().__init__()
        self.normalize = NormalizeImage()
        with silence_transformers():
            self.detr: Any = DetrForObjectDetection.from_pretrained(checkpoint_directory)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Detect objects in uint8 RGB images of shape (B, H, W, 3), with Q queries.

        Returns:
            probabilities: (B, Q, C) float32, indexed by COCO category ID.
            boxes: (B, Q, 4) float32 in XYXY format, as fractions of the image size.
        """
        hidden_states = self.detr.model(self.normalize(pixels)).last_hidden_state.float()
        with torch.autocast(pixels.device.type, enabled=False):  # bf16 rounding would move a box by several pixels.
            centers, sizes = self.detr.bbox_predictor(hidden_states).sigmoid().chunk(2, -1)
            probabilities = self.detr.class_labels_classifier(hidden_states).softmax(-1)[..., :-1]
        return probabilities, torch.cat([centers - sizes / 2, centers + sizes / 2], -1)
