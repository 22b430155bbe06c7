"""A training-free detector in plain transformers: SAM 2.1 tiny's automatic masks, matched to DINOv2 prototypes."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, normalize
from torchvision.ops import masks_to_boxes, nms
from transformers import Dinov2WithRegistersModel

from benchmarks.latency.sam_reference import ReferenceSam
from benchmarks.support.mask_ap import ScoredMasks
from ml_backend.formats.images import read_image
from ml_backend.modeling.layers import NormalizeImage
from ml_backend.modeling.pretrained import DINOV2, SAM_TINY, silence_transformers
from ml_backend.polygons.rasterize import encode_rle
from training.datasets.structures import ImageRecord

PROMPT_COUNT = 32**2
# The defaults of SAM 2's automatic mask generator, with a lower stability threshold, which keeps more small objects.
_MIN_PREDICTED_IOU, _MIN_STABILITY, _NMS_IOU = 0.8, 0.9, 0.7
_DINOV2_IMAGE_SIZE, _DINOV2_GRID_SIZE = 518, 37


class PrototypeReference:
    def __init__(self, training_images: list[ImageRecord], use_bf16: bool) -> None:
        self._sam = ReferenceSam(SAM_TINY, use_bf16)
        self._batch_size = 64 if self._sam.device == "cuda" else 8
        with silence_transformers():
            dinov2: Any = Dinov2WithRegistersModel.from_pretrained(DINOV2.get_verified_directory())
        self._dinov2 = dinov2.eval().to(self._sam.device, self._sam.dtype)
        descriptors_by_class = defaultdict(list)
        for image_record in training_images:
            tokens = self._encode_tokens(image_record.path)
            for instance in image_record.instances:
                mask = torch.tensor(instance.decode_mask()[None], device=self._sam.device)
                descriptors_by_class[instance.label].append(_pool_tokens(tokens, mask))
        self._classes = list(descriptors_by_class)
        self._prototypes = normalize(torch.stack([torch.cat(rows).mean(0) for rows in descriptors_by_class.values()]))

    @torch.inference_mode()
    def predict_masks(self, image_record: ImageRecord, prompt_count: int = PROMPT_COUNT) -> ScoredMasks:
        """Return the masks with their cosine similarities. Only the first `prompt_count` grid points are decoded."""
        sam = self._sam
        embedding, tokens = sam.embed_image(image_record.path), self._encode_tokens(image_record.path)
        centers = (torch.arange(32, device=sam.device) + 0.5) * 32
        logit_batches, iou_batches = [], []
        for points in torch.cartesian_prod(centers, centers)[:prompt_count].split(self._batch_size):
            output = sam.sam(
                image_embeddings=embedding,
                input_points=points[None, :, None].to(sam.dtype),
                input_labels=torch.ones((1, len(points), 1), dtype=torch.long, device=sam.device),
                multimask_output=True,
            )
            logits, ious = output.pred_masks[0].flatten(0, 1).float(), output.iou_scores.flatten().float()
            stability = (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2)).clamp(min=1)
            is_kept = (ious > _MIN_PREDICTED_IOU) & (stability > _MIN_STABILITY)
            logit_batches.append(logits[is_kept])
            iou_batches.append(ious[is_kept])
        logits = torch.cat(logit_batches)
        if not len(logits):
            return []
        logits = logits[nms(masks_to_boxes(logits > 0), torch.cat(iou_batches), _NMS_IOU)]
        similarities, class_indices = (_pool_tokens(tokens, logits > 0) @ self._prototypes.T).max(1)
        size = (image_record.height, image_record.width)
        masks = (interpolate(mask_logits[None, None], size, mode="bilinear")[0, 0] > 0 for mask_logits in logits)
        return [
            (self._classes[class_index], similarity, encode_rle(mask.cpu().numpy()))
            for class_index, similarity, mask in zip(class_indices.tolist(), similarities.tolist(), masks, strict=True)
        ]

    @torch.inference_mode()
    def _encode_tokens(self, path: Path) -> Tensor:
        """Return the patch tokens (37 * 37, 384) of the whole image."""
        pixels = cv2.resize(read_image(path), (_DINOV2_IMAGE_SIZE,) * 2, interpolation=cv2.INTER_AREA)
        inputs = NormalizeImage()(torch.tensor(pixels[np.newaxis])).to(self._sam.device, self._sam.dtype)
        return self._dinov2(inputs).last_hidden_state[0, -(_DINOV2_GRID_SIZE**2) :].float()


def _pool_tokens(tokens: Tensor, masks: Tensor) -> Tensor:
    """Return the L2-normalized mean token (N, 384) in each of the bool masks (N, H, W)."""
    return normalize(adaptive_avg_pool2d(masks.float(), _DINOV2_GRID_SIZE).flatten(1) @ tokens)
