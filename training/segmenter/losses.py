"""The segmenter's forward pass and losses for one round of a batch of episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate, smooth_l1_loss

from ml_backend.engines.pytorch import has_bf16
from ml_backend.modeling.sam.network import SegmenterNetwork
from ml_backend.structures.prompts import ClickType
from ml_backend.transforms.logit_filters import smooth_uncertain_logits
from ml_backend.transforms.point_sampling import gather_point_features, select_uncertain_points
from training.segmenter.batches import EpisodeBatch

_IOU_PREDICTION_LOSS_WEIGHT = 0.5
_THIN_REGION_WEIGHT = 1.0
_POINT_LOSS_WEIGHT = 0.25
_POINTS_PER_EPISODE = 768


@dataclass
class StepOutput:
    loss: Tensor
    logits: np.ndarray
    """float32 mask logits of shape (B, H, W), with the shape of `EpisodeBatch.targets`."""
    ious: np.ndarray
    """(B,) IoUs of the predicted masks with the targets."""


def run_episode_step(network: SegmenterNetwork, batch: EpisodeBatch, features: Sequence[Tensor]) -> StepOutput:
    """Decode `batch`, given the encoder's `features` of its pixels on the device of `network`."""
    device = features[0].device
    *decoder_inputs, targets, loss_weights, thin_masks = (torch.from_numpy(array).to(device) for array in batch[:-3])
    with torch.autocast(device.type, torch.bfloat16, has_bf16(device)):
        logits, iou_predictions, point_feature_maps = network.decoder(*features, *decoder_inputs)

    dense_prompts = decoder_inputs[1]
    ious = _compute_soft_iou((logits > 0).float(), (targets > 0.5).float(), loss_weights)
    loss = _compute_mask_loss(logits, targets, loss_weights, thin_masks, dense_prompts)
    loss = loss + _IOU_PREDICTION_LOSS_WEIGHT * smooth_l1_loss(iou_predictions, ious, beta=0.03)
    detached_logits = logits.detach().cpu().numpy()
    if network.training:
        loss = loss + _POINT_LOSS_WEIGHT * _compute_point_loss(network, batch, detached_logits, point_feature_maps)
    return StepOutput(loss, detached_logits, ious.cpu().numpy())


def _compute_soft_iou(masks: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return (B,) weighted IoUs, smoothed by 1 pixel. All arguments are float (B, H, W) in [0, 1]."""
    intersection = (masks * targets * weights).sum((1, 2))
    return (intersection + 1) / (((masks + targets) * weights).sum((1, 2)) - intersection + 1)


def _compute_mask_loss(
    logits: Tensor, targets: Tensor, loss_weights: Tensor, thin_masks: Tensor, dense_prompts: Tensor
) -> Tensor:
    """Combine soft IoU with cross-entropy normalized by area, and upweighted in thin regions and near corrections.

    `logits`, `targets`, `loss_weights` and `thin_masks` are (B, H, W), and `dense_prompts` (B, H / 2, W / 2, C).
    """
    correction_map = dense_prompts[..., ClickType.CONTOUR : ClickType.NEGATIVE + 1].amax(-1)
    correction_weights = interpolate(8 * correction_map[:, None], scale_factor=2.0)[:, 0]
    pixel_weights = loss_weights * (1 + correction_weights + _THIN_REGION_WEIGHT * thin_masks)
    cross_entropy = binary_cross_entropy_with_logits(logits, targets, pixel_weights, reduction="none").sum((1, 2))
    cross_entropy = cross_entropy / (targets.sum((1, 2)) + 0.05 * targets[0].numel())
    sample_losses = 0.5 * cross_entropy + 1 - _compute_soft_iou(logits.sigmoid(), targets, loss_weights)
    # log1p keeps a few failed predictions from dominating the gradient of the many nearly correct ones.
    return torch.log1p(2 * sample_losses).mean()


def _compute_point_loss(
    network: SegmenterNetwork, batch: EpisodeBatch, logits: np.ndarray, point_feature_maps: Tensor
) -> Tensor:
    """Return the point head's cross-entropy at uncertain points of the smoothed logits, which it gets in serving.

    `logits` (B, H, W) and `point_feature_maps` (B, ...) are the decoder's outputs for `batch`.
    """
    device = point_feature_maps.device
    losses = []
    for index, pixels, point_targets in zip(*batch[-3:], strict=True):
        if index < 0:
            continue
        upsampled_logits = cv2.resize(smooth_uncertain_logits(logits[index]), pixels.shape[:2])
        point_indices = select_uncertain_points(upsampled_logits)
        if len(point_indices):
            point_indices = point_indices[:: math.ceil(len(point_indices) / _POINTS_PER_EPISODE)]
            point_inputs = gather_point_features(point_indices, pixels, upsampled_logits)
            (point_logits,) = network.head(
                point_feature_maps[index, None], *(torch.from_numpy(array[None]).to(device) for array in point_inputs)
            )
            targets, weights = (torch.from_numpy(array.take(point_indices)).to(device) for array in point_targets)
            losses.append(binary_cross_entropy_with_logits(point_logits[0], targets, weights))
    return torch.stack(losses).mean() if losses else point_feature_maps.new_zeros((), dtype=torch.float32)
