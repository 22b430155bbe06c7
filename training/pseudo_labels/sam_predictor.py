"""Unmodified SAM 2.1 on a full image: the teacher for pseudo-labels, and the reference in benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from PIL import Image

from ml_backend.engines.base import Engine
from ml_backend.modeling.pretrained import PretrainedCheckpoint
from ml_backend.modeling.sam.image_encoder import ImageEncoder

NEGATIVE, POSITIVE, BOX_TOP_LEFT, BOX_BOTTOM_RIGHT = range(4)  # SAM's point labels
LabeledPoint = tuple[float, float, int]
"""(x, y, point label) in image pixels. The center of the first pixel is (0.5, 0.5)."""


@dataclass(frozen=True)
class ImageEmbedding:
    features: list[torch.Tensor]
    """Feature maps of shape (1, C, H, W), highest resolution first."""
    width: int
    height: int

    def logits_to_mask(self, logits: np.ndarray) -> np.ndarray:
        """Convert 2D float32 logits of any resolution to a bool mask of shape (height, width)."""
        return cv2.resize(logits, (self.width, self.height)) > 0


def box_to_points(box: Sequence[float]) -> list[LabeledPoint]:
    """Convert an XYXY box to SAM's two corner prompts."""
    return [(box[0], box[1], BOX_TOP_LEFT), (box[2], box[3], BOX_BOTTOM_RIGHT)]


class FullImageSamPredictor:
    def __init__(self, checkpoint: PretrainedCheckpoint, engine: Engine, image_size: int = 1024) -> None:
        self.image_size = image_size
        self.sam = checkpoint.load_sam(image_size)
        example_input = np.zeros((1, image_size, image_size, 3), np.uint8)
        self._encoder = engine.compile(f"encoder {checkpoint.sha256}", lambda: ImageEncoder(self.sam), [example_input])
        self._use_bf16 = engine.name.endswith("cpu bf16")

    def embed_image(self, image: np.ndarray) -> ImageEmbedding:
        """Encode a uint8 RGB image (H, W, 3), resized to a square of `image_size` pixels."""
        pixels = np.array(Image.fromarray(image).resize((self.image_size,) * 2, Image.Resampling.BILINEAR))
        features = [torch.from_numpy(level).permute(0, 3, 1, 2) for level in self._encoder(pixels[None])]
        return ImageEmbedding(features[::-1], image.shape[1], image.shape[0])

    @torch.inference_mode()
    def predict(
        self,
        embedding: ImageEmbedding,
        points: Sequence[LabeledPoint],
        multimask_output: bool,
        mask_input: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict K masks, where K is 3 with `multimask_output` and otherwise 1.

        `mask_input` is one mask's logits from an earlier call.

        Returns:
            logits: float32 of shape (K, image_size / 4, image_size / 4), covering the full image.
            iou_predictions: float32 of shape (K,).
        """
        point_tensor = torch.tensor(points, dtype=torch.float32)[None, None]
        scale = torch.tensor([self.image_size / embedding.width, self.image_size / embedding.height])
        # bfloat16 would round coordinates by several pixels, so prompts are embedded in float32.
        sparse_embeddings, dense_embeddings = self.sam.prompt_encoder(
            input_points=point_tensor[..., :2] * scale - 0.5,
            input_labels=point_tensor[..., 2].long(),
            input_boxes=None,
            input_masks=None if mask_input is None else torch.from_numpy(mask_input)[None, None],
        )
        positional_embeddings = self.sam.get_image_wide_positional_embeddings()
        with torch.autocast("cpu", torch.bfloat16, self._use_bf16):
            logits, iou_predictions, *_ = self.sam.mask_decoder(
                image_embeddings=embedding.features[-1],
                image_positional_embeddings=positional_embeddings,
                sparse_prompt_embeddings=sparse_embeddings,
                dense_prompt_embeddings=dense_embeddings,
                multimask_output=multimask_output,
                high_resolution_features=embedding.features[:-1],
            )
        return logits[0, 0].float().numpy(), iou_predictions[0, 0].float().numpy()
