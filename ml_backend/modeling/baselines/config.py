"""The specification of each baseline architecture, and the configuration and input of a baseline model.

Training and serving share this module. It does not import torch.
"""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from pydantic import BaseModel

from ml_backend.errors import InputError
from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import (
    Click,
    ClickType,
    PromptSequence,
    Stroke,
    compute_prompt_box,
    defines_bounding_box,
)
from ml_backend.transforms.crop_selection import BOX_CROP_MARGIN
from ml_backend.transforms.prompt_encoding import render_click_heatmap

DEFAULT_ARCH = "fourclick"


@dataclass(frozen=True)
class ArchitectureSpec:
    """Everything that code outside an architecture's own network and training module needs to know about it."""

    network_class_path: str
    """The `BaselineNetwork` subclass as "module:Class". It is imported on demand, since detectron2 is optional."""
    input_modes: tuple[str, ...]
    """The values of `--inputs`, the default first."""
    click_policies: tuple[str, ...] = ("random",)
    """The values of `--policy` for input modes with correction clicks, the default first."""
    crop_size: int = 256
    uses_crop_expansion: bool = False
    """Whether the crop is the box expanded by a given ratio, instead of the default model's box crop."""
    predicts_vertices: bool = False
    """Whether the network decodes a vertex sequence, in which a contour click replaces a vertex."""
    ignores_other_instances: bool = False
    """Whether the loss excludes the pixels of other instances."""
    supports_coco_checkpoint: bool = False


ARCHITECTURES = {
    "dextr": ArchitectureSpec(
        "ml_backend.modeling.baselines.dextr:Dextr",
        input_modes=("posneg", "rgb", "extreme", "contour"),
        click_policies=("smart", "random"),
        ignores_other_instances=True,
    ),
    "pointrend": ArchitectureSpec(
        "ml_backend.modeling.baselines.pointrend:PointRend",
        input_modes=("contour", "uncropped", "cropped", "extreme"),
        supports_coco_checkpoint=True,
    ),
    "polygon-rnn": ArchitectureSpec(
        "ml_backend.modeling.baselines.polygon_rnn:PolygonRnn",
        input_modes=("rgb",),
        crop_size=224,
        uses_crop_expansion=True,
        predicts_vertices=True,
    ),
}
_CLICK_CHANNELS: dict[str, tuple[tuple[ClickType, ...], ...]] = {
    "extreme": ((ClickType.EXTREME,),),
    "contour": ((ClickType.EXTREME, ClickType.CONTOUR),),
    "posneg": ((ClickType.EXTREME,), (ClickType.POSITIVE,), (ClickType.NEGATIVE,)),
}
_CLICK_SIGMA = 10  # in network input pixels
# detectron2's default size limits for a full image.
_MAX_SHORT_SIDE = 800
_MAX_LONG_SIDE = 1333


class BaselineConfig(BaseModel, frozen=True):
    """Stored as `design` in model.json."""

    arch: str
    inputs: str
    clicks: int = 1
    """The number of correction clicks of each type during training."""
    policy: Literal["random", "smart"] = "random"
    coco: bool = False
    """Whether training started from a detectron2 COCO checkpoint, whose ResNet has its strides in other layers."""

    @property
    def spec(self) -> ArchitectureSpec:
        return ARCHITECTURES[self.arch]

    @property
    def is_supported(self) -> bool:
        return self.arch in ARCHITECTURES and self.inputs in self.spec.input_modes

    @property
    def uses_full_image(self) -> bool:
        return self.inputs == "uncropped"

    @property
    def click_channels(self) -> tuple[tuple[ClickType, ...], ...]:
        """The click types that are rendered into each input channel after RGB."""
        return _CLICK_CHANNELS.get(self.inputs, ())

    @property
    def correction_types(self) -> set[ClickType]:
        if self.spec.predicts_vertices:
            return {ClickType.CONTOUR}
        return {click_type for channel in self.click_channels for click_type in channel} - {ClickType.EXTREME}

    def validate_prompts(self, prompts: PromptSequence) -> None:
        """Raise InputError if the model cannot use one of `prompts`, or if they do not locate the object."""
        accepts_box = not self.click_channels
        corrections = " and ".join(click_type.name.lower() for click_type in sorted(self.correction_types))
        usage = (
            f"This {self.arch} model takes four extreme clicks{' or a box' if accepts_box else ''}, and "
            f"{f'then {corrections} clicks' if corrections else 'no corrections'}."
        )
        for prompt in prompts:
            if isinstance(prompt, Stroke):
                raise InputError(f"{usage} It cannot use strokes.")
            if isinstance(prompt, Click) and prompt.click_type not in {ClickType.EXTREME, *self.correction_types}:
                raise InputError(f"{usage} It cannot use {prompt.click_type.name.lower()} clicks.")
        if not any(defines_bounding_box(prompt) and (accepts_box or not isinstance(prompt, Box)) for prompt in prompts):
            raise InputError(f"{usage} Start with the extreme clicks.")

    def select_crop(self, box: Box, image_width: int, image_height: int, expansion: float = 0.15) -> CropRegion:
        """Select the crop for `box`. With `spec.uses_crop_expansion`, its size grows by the fraction `expansion`."""
        if self.uses_full_image:
            return CropRegion(0, 0, image_width, image_height)
        if self.spec.uses_crop_expansion:
            return CropRegion.from_box(box, expansion / 2, image_width, image_height, context_pixels=0)
        return CropRegion.from_box(box, BOX_CROP_MARGIN, image_width, image_height)

    def extract_pixels(self, pixels: np.ndarray, crop: CropRegion) -> np.ndarray:
        """Crop a uint8 RGB image (H, W, 3), and resize the result to the network's input size."""
        if not self.uses_full_image:
            return crop.extract_pixels(pixels, self.spec.crop_size)
        size = np.array([crop.width, crop.height])
        scale = min(1, _MAX_SHORT_SIDE / size.min(), _MAX_LONG_SIDE / size.max())
        return cv2.resize(pixels, np.ceil(size * scale).astype(int).tolist(), interpolation=cv2.INTER_AREA)


def create_baseline_config(
    arch: str, inputs: str | None, clicks: int | None, policy: str | None, coco: bool
) -> BaselineConfig:
    """Validate the options of `fourclick train`, and apply the architecture's defaults to those that are None."""
    if arch not in ARCHITECTURES:
        raise InputError(f"--arch must be one of {DEFAULT_ARCH}, {', '.join(ARCHITECTURES)}, got {arch!r}.")
    spec = ARCHITECTURES[arch]
    config = BaselineConfig(arch=arch, inputs=inputs or spec.input_modes[0])
    if not config.is_supported:
        raise InputError(f"--inputs for {arch} must be one of {', '.join(spec.input_modes)}, got {inputs!r}.")
    trains_on_corrections = config.inputs in ("contour", "posneg")
    if (clicks or policy) and not trains_on_corrections:
        raise InputError(f"--clicks and --policy require --inputs contour or posneg, got {config.inputs!r}.")
    policies = spec.click_policies if trains_on_corrections else ("random",)
    if policy and policy not in policies:
        raise InputError(f"--policy for {arch} must be {' or '.join(policies)}, got {policy!r}.")
    if coco and not spec.supports_coco_checkpoint:
        supported = " or ".join(name for name, other in ARCHITECTURES.items() if other.supports_coco_checkpoint)
        raise InputError(f"--checkpoint requires --arch {supported}, got {arch!r}.")
    return config.model_copy(update={"clicks": clicks or 1, "policy": policy or policies[0], "coco": coco})


@dataclass(frozen=True)
class BaselineInput:
    """The network input for one object."""

    config: BaselineConfig
    pixels: np.ndarray
    """uint8 RGB of shape (H, W, 3), covering `crop`."""
    crop: CropRegion
    prompts: PromptSequence
    """In the same coordinate frame as `crop`."""

    def encode_clicks(self) -> np.ndarray:
        """Render the click channels as float32 heatmaps of shape (H, W, C), in [0, 1]."""
        heatmaps = np.zeros((len(self.config.click_channels), *self.pixels.shape[:2]), np.float32)
        for heatmap, click_types in zip(heatmaps, self.config.click_channels, strict=True):
            for prompt in self.prompts:
                if isinstance(prompt, Click) and prompt.click_type in click_types:
                    click_heatmap = render_click_heatmap(prompt, self.crop, len(heatmap), _CLICK_SIGMA)
                    np.maximum(heatmap, click_heatmap, out=heatmap)
        return heatmaps.transpose(1, 2, 0)

    @property
    def box(self) -> Box:
        return compute_prompt_box(self.prompts)
