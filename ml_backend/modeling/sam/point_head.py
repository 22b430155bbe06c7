"""A PointRend-style head that refines the logits of single points from decoder features and neighboring pixels."""

import torch
from torch import Tensor, nn

from ml_backend.modeling.layers import build_mlp, zero_init
from ml_backend.structures.constants import POINT_FEATURE_DIM
from ml_backend.transforms.point_sampling import NEIGHBOR_OFFSETS

_COLOR_BANDWIDTHS = (6.0, 16.0, 40.0)  # of the affinity kernels, in 8-bit intensity levels


class PointHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        in_features = POINT_FEATURE_DIM + 3 * len(NEIGHBOR_OFFSETS) + len(_COLOR_BANDWIDTHS) + 3
        self.layers = nn.Sequential(build_mlp(in_features, 64, 64), nn.ReLU(), zero_init(nn.Linear(64, 1)))

    def forward(self, feature_map: Tensor, positions: Tensor, colors: Tensor, logits: Tensor) -> tuple[Tensor]:
        """Refine N points, each with K = len(NEIGHBOR_OFFSETS) neighbors of which the first is the point itself.

        Args:
            feature_map: (B, H, W, POINT_FEATURE_DIM) point features from the mask decoder.
            positions: (B, N, 2) XY coordinates in the crop, in [-1, 1].
            colors: (B, N, K, 3) uint8 RGB.
            logits: (B, N, K) float32 mask logits.

        Returns:
            A 1-tuple of float32 logits (B, N).
        """
        feature_map = feature_map.float().permute(0, 3, 1, 2)
        sampled = nn.functional.grid_sample(feature_map, positions[:, None], align_corners=False)
        point_features = sampled[:, :, 0].transpose(1, 2)

        color_deltas = colors.float().permute(3, 0, 1, 2)
        color_deltas = color_deltas - color_deltas[..., :1]
        color_distances = (color_deltas[0].abs() + color_deltas[1].abs() + color_deltas[2].abs()) / 3
        soft_labels = torch.tanh(logits / 3)
        # Bilateral filtering: average the neighbors' labels, weighted by color similarity.
        affinities = [torch.exp(-color_distances / bandwidth) for bandwidth in _COLOR_BANDWIDTHS]
        filtered_labels = [(soft_labels * affinity).sum(-1, True) / affinity.sum(-1, True) for affinity in affinities]

        # Compare the point's color with the local mean colors of the foreground and the background.
        foreground_mean, background_mean = (
            (color_deltas * weight).sum(-1, True) / (weight.sum(-1, True) + 0.01)
            for weight in (soft_labels.relu(), (-soft_labels).relu())
        )
        foreground_distance, background_distance, separation = (
            (delta**2).sum(0) for delta in (foreground_mean, background_mean, foreground_mean - background_mean)
        )
        color_score = torch.tanh((background_distance - foreground_distance) / (separation + 50))

        inputs = [
            point_features,
            soft_labels,
            affinities[1],
            soft_labels * affinities[1],
            *filtered_labels,
            color_score,
            torch.tanh(separation / 3000),
            logits[..., :1] / 3,
        ]
        residual = self.layers(torch.cat(inputs, -1))
        return (logits[..., 0] + 2 * residual[..., 0].float(),)
