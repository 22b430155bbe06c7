"""PointRend as in Nordström and Strigén (2020), section 3.5: detectron2's Mask R-CNN on the annotator's box."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.projects.point_rend import add_pointrend_config
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from detectron2.utils.file_io import PathManager
from safetensors.torch import load_file
from shapely import Geometry
from torch import Tensor, nn

from ml_backend.errors import InputError
from ml_backend.modeling.baselines.base import BaselineNetwork, estimate_iou
from ml_backend.modeling.baselines.config import BaselineConfig, BaselineInput
from ml_backend.modeling.pretrained import PretrainedCheckpoint
from ml_backend.polygons.contours import extract_contours
from ml_backend.structures.crop import CropRegion

RESNET50 = PretrainedCheckpoint(
    "timm/resnet50.a1_in1k",
    "767268603ca0cb0bfe326fa87277f19c419566ef",
    "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
)
_STEM_WEIGHT_NAME = "backbone.bottom_up.stem.conv1.weight"


def build_mask_rcnn(class_count: int, input_channel_count: int, coco: bool) -> Any:
    """Build a ResNet-50-FPN Mask R-CNN with the PointRend head and no proposal network.

    With `coco`, strides and normalization layers match detectron2's COCO checkpoints instead of timm's ResNet.
    """
    config = get_cfg()
    add_pointrend_config(config)
    model = config.MODEL
    model.DEVICE = "cpu"
    model.MASK_ON = True
    model.PIXEL_MEAN, model.PIXEL_STD = [0.0] * input_channel_count, [1.0] * input_channel_count
    model.BACKBONE.NAME = "build_resnet_fpn_backbone"
    model.BACKBONE.FREEZE_AT = 0  # The stem has to learn the click channels.
    model.RESNETS.OUT_FEATURES = model.FPN.IN_FEATURES = ["res2", "res3", "res4", "res5"]
    model.RESNETS.STRIDE_IN_1X1 = coco
    model.RESNETS.NORM, model.FPN.NORM = ("FrozenBN", "") if coco else ("BN", "GN")
    model.PROPOSAL_GENERATOR.NAME = "PrecomputedProposals"
    model.ROI_HEADS.NAME = "StandardROIHeads"
    model.ROI_HEADS.IN_FEATURES = ["p2", "p3", "p4", "p5"]
    model.ROI_HEADS.NUM_CLASSES = model.POINT_HEAD.NUM_CLASSES = class_count
    model.ROI_BOX_HEAD.NAME = "FastRCNNConvFCHead"
    model.ROI_BOX_HEAD.POOLER_RESOLUTION = 7
    model.ROI_BOX_HEAD.NUM_FC = 2
    model.ROI_MASK_HEAD.NAME = "PointRendMaskHead"
    model.ROI_MASK_HEAD.POOLER_TYPE = ""
    model.ROI_MASK_HEAD.POINT_HEAD_ON = True
    return build_model(config)


class PointRend(BaselineNetwork):
    def __init__(self, config: BaselineConfig) -> None:
        super().__init__(config)
        self.rcnn = build_mask_rcnn(1, self.input_channel_count, config.coco)
        del self.rcnn.roi_heads.box_head, self.rcnn.roi_heads.box_predictor

    def load_pretrained_weights(self, checkpoint_path: Path | None) -> None:
        pretrained = self._load_coco_weights(checkpoint_path) if checkpoint_path else _load_imagenet_weights()
        pretrained[_STEM_WEIGHT_NAME] = self.pad_input_channels(pretrained[_STEM_WEIGHT_NAME])
        # Layers whose shape depends on the class count keep their random initialization.
        state_dict = self.rcnn.state_dict()
        compatible = {
            name: tensor
            for name, tensor in pretrained.items()
            if name in state_dict and state_dict[name].shape == tensor.shape
        }
        if any(".bottom_up." in name and name.endswith("weight") for name in state_dict.keys() - compatible.keys()):
            raise InputError(f"{checkpoint_path} is not a checkpoint of a Mask R-CNN with ResNet-50-FPN.")
        state_dict.update(compatible)
        self.rcnn.load_state_dict(state_dict)
        # Initialize the point head to copy the coarse mask, which would take hundreds of steps to learn.
        self.rcnn.roi_heads.mask_head.point_head.predictor.weight.data[:, -1] = 1

    def compute_loss(self, batch: Sequence[Sequence[tuple[BaselineInput, np.ndarray]]]) -> Tensor:
        """Sum the mask losses. `batch` has, for each image, pairs of an input and a bool mask (H, W) of its size."""
        features = self.extract_features([instances[0][0] for instances in batch])
        targets = []
        for instances in batch:
            samples, gt_masks = zip(*instances, strict=True)
            target = self._build_instances(samples)
            target.proposal_boxes, target.gt_classes = target.pred_boxes, target.pred_classes
            target.gt_masks = BitMasks(self.stack_arrays(gt_masks))
            targets.append(target)
        with EventStorage():
            return torch.stack(list(self.rcnn.roi_heads.mask_head(features, targets).values())).sum()

    def predict_shape(self, sample: BaselineInput) -> tuple[Geometry, float]:
        features = self.extract_features([sample])
        (prediction,) = self.rcnn.roi_heads.mask_head(features, [self._build_instances([sample])])
        probabilities = prediction.pred_masks[0, 0].float().cpu().numpy()
        return extract_contours(probabilities - 0.5, _compute_mask_region(sample)), estimate_iou(probabilities)

    def extract_features(self, samples: Sequence[BaselineInput]) -> dict[str, Tensor]:
        """Return the FPN level "p2" as float32 (B, 256, H/4, W/4), with H and W padded to the backbone's stride."""
        inputs, stride = self.prepare_inputs(samples), self.rcnn.backbone.size_divisibility
        padded = nn.functional.pad(inputs, (0, -inputs.shape[3] % stride, 0, -inputs.shape[2] % stride))
        # Points are sampled in float32, since bf16 rounding would move them by several pixels.
        return {"p2": self.rcnn.backbone(padded)["p2"].float()}

    def _build_instances(self, samples: Sequence[BaselineInput]) -> Instances:
        """Convert the boxes of one image's objects to network input coordinates."""
        height, width = samples[0].pixels.shape[:2]
        box_arrays = []
        for sample in samples:
            corners = _compute_mask_region(sample).denormalize_coords(np.array([[0, 0], [1, 1]]))
            box_arrays.append((sample.crop.normalize_coords(corners) * (width, height)).ravel().astype(np.float32))
        boxes = self.stack_arrays(box_arrays)
        return Instances((height, width), pred_boxes=Boxes(boxes), pred_classes=boxes.new_zeros(len(boxes)).long())

    def _load_coco_weights(self, checkpoint_path: Path) -> dict[str, Tensor]:
        PathManager.set_logging(False)  # This telemetry hook fails without a package that is internal to Meta.
        try:
            arrays = DetectionCheckpointer(self.rcnn)._load_file(str(checkpoint_path))["model"]
            tensors = {_upgrade_tensor_name(name): torch.as_tensor(array) for name, array in arrays.items()}
            # The checkpoint's stem expects mean-subtracted BGR values that are not divided by the standard deviation.
            tensors[_STEM_WEIGHT_NAME] = tensors[_STEM_WEIGHT_NAME].flip(1) * self.normalize.std[:, None, None]
        except Exception as error:
            raise InputError(f"{checkpoint_path} cannot be read as a detectron2 checkpoint of a full model.") from error
        return tensors


def _compute_mask_region(sample: BaselineInput) -> CropRegion:
    """Return the image region that the predicted mask covers: the object's box, rounded outward to whole pixels."""
    box = sample.box
    left, top = math.floor(box.left), math.floor(box.top)
    return CropRegion(left, top, math.ceil(box.right) - left, math.ceil(box.bottom) - top)


def _upgrade_tensor_name(name: str) -> str:
    """Convert a mask head name from before detectron2 0.5."""
    name = name.replace("mask_coarse_head", "mask_head.coarse_head").replace("mask_point_head", "mask_head.point_head")
    return name.replace("coarse_mask_fc", "fc")


def _load_imagenet_weights() -> dict[str, Tensor]:
    """Load timm's ResNet-50 under detectron2's tensor names."""
    tensors = {}
    for name, tensor in load_file(RESNET50.get_verified_weights()).items():
        name = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", name)
        name = re.sub(r"bn(\d)", r"conv\1.norm", name)
        name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
        tensors["backbone.bottom_up." + ("stem." if name.startswith("conv1") else "") + name] = tensor
    return tensors
