"""DEXTR as in Nordström and Strigén (2020), sections 3.2 to 3.4: a dilated ResNet-34 with pyramid pooling."""

from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from shapely import Geometry
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ml_backend.modeling.baselines.base import BaselineNetwork, estimate_iou
from ml_backend.modeling.baselines.config import BaselineConfig, BaselineInput
from ml_backend.modeling.layers import zero_init
from ml_backend.modeling.pretrained import PretrainedCheckpoint
from ml_backend.polygons.contours import extract_contours

RESNET34 = PretrainedCheckpoint(
    "timm/resnet34.a1_in1k",
    "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
)
_POOL_SIZES = (1, 2, 3, 6)
_LOGIT_SCALE = 4  # speeds up the training of the zero-initialized last layer


class Dextr(BaselineNetwork):
    def __init__(self, config: BaselineConfig) -> None:
        super().__init__(config)
        self.backbone = timm.create_model(
            "resnet34", in_chans=self.input_channel_count, output_stride=8, num_classes=0, global_pool=""
        )
        self.pools = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(size), nn.Conv2d(512, 64, 1), nn.ReLU()) for size in _POOL_SIZES
        )
        self.classifier = nn.Sequential(
            nn.Conv2d(512 + 64 * len(_POOL_SIZES), 128, 3, padding=1, bias=False),
            nn.BatchNorm2d(128),
            nn.ReLU(),
            zero_init(nn.Conv2d(128, 1, 1)),
        )

    def load_pretrained_weights(self, checkpoint_path: Path | None) -> None:
        tensors = load_file(RESNET34.get_verified_weights())
        state_dict = {name: tensor for name, tensor in tensors.items() if not name.startswith("fc.")}
        state_dict["conv1.weight"] = self.pad_input_channels(state_dict["conv1.weight"])
        self.backbone.load_state_dict(state_dict)

    def load_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Load the state dict of a checkpoint, which may have fewer click channels than this network."""
        stem_name = "backbone.conv1.weight"
        stem_weight = self.pad_input_channels(torch.from_numpy(arrays[stem_name]))
        super().load_arrays(arrays | {stem_name: stem_weight.numpy()})

    def forward(self, inputs: Tensor) -> Tensor:
        """Map the batch (B, C, H, W) from `prepare_inputs` to float32 logits (B, H, W)."""
        features = self.backbone(inputs)
        pooled = [
            interpolate(pool(features), features.shape[2:], mode="bilinear").to(features.dtype) for pool in self.pools
        ]
        logits = _LOGIT_SCALE * self.classifier(torch.cat([features, *pooled], 1))
        return interpolate(logits.float(), inputs.shape[2:], mode="bilinear")[:, 0]

    def predict_shape(self, sample: BaselineInput) -> tuple[Geometry, float]:
        logits = self(self.prepare_inputs([sample]))[0].cpu()
        # The loss ignores other instances, so the mask leaks into them. Clip it to the box of the clicks.
        shape = extract_contours(logits.numpy(), sample.crop) & sample.box.to_polygon()
        return shape, estimate_iou(logits.sigmoid().numpy())
