"""Augmented crops of a dataset, distributed like the crops that inference selects."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ml_backend.formats.images import read_image
from ml_backend.preannotation.crop_grouping import MAX_CROP_TO_OBJECT_RATIO
from ml_backend.structures.boxes import Box
from ml_backend.structures.constants import IMAGE_SIZE
from ml_backend.structures.crop import CropRegion
from ml_backend.transforms.crop_selection import BOX_CROP_MARGIN, MASK_CROP_MARGIN
from training.augmentation.color import apply_color_jitter
from training.augmentation.copy_paste import CopyPasteAugmenter
from training.augmentation.label_maps import (
    BACKGROUND_LABEL,
    OBJECT_BIT,
    build_label_map,
    merge_adjacent_instance,
    perturb_boundary,
    resize_label_map,
    truncate_instance,
)
from training.datasets.instance_sampler import WeightedInstanceSampler
from training.datasets.structures import ImageRecord, Instance


class _Augmentation(NamedTuple):
    probability: float
    crop_mode_probabilities: tuple[float, float, float]
    """In the order of _CROP_MODES."""


_CROP_MODES = ["tight", "loose", "full"]
# Without copy-paste augmentation, every sample is "none", and more crops are those of extreme clicks.
_UNAUGMENTED_CROP_MODE_PROBABILITIES = (0.7, 0.23, 0.07)
_AUGMENTATIONS = {
    "none": _Augmentation(0.39, (0.48, 0.38, 0.14)),
    "merge": _Augmentation(0.11, (0.55, 0.37, 0.08)),
    "truncate": _Augmentation(0.02, (0.9, 0.1, 0)),
    "paste": _Augmentation(0.17, (0.6, 0.37, 0.03)),
    "thin": _Augmentation(0.1, (0.65, 0.32, 0.03)),
    "pattern": _Augmentation(0.08, (0.65, 0.32, 0.03)),
    "occlude": _Augmentation(0.05, (0.6, 0.37, 0.03)),
    "low_contrast": _Augmentation(0.08, (0.2, 0.3, 0.5)),
}
_SHARED_CROP_PROBABILITY = 0.35
_AUGMENTED_SHARED_CROP_PROBABILITY = 0.15  # without `shared_crops`, since a general model serves detectors too
_DOWNSCALE_PROBABILITY = 0.3
_PADDING_PROBABILITY = 0.4
_SNAPPED_CROP_PROBABILITY = 0.7
_MAX_SECONDARY_INSTANCES = 4
_MIN_INSTANCE_AREA = 6


@dataclass
class TrainingSample:
    pixels: np.ndarray
    """uint8 RGB of shape (S, S, 3), where S is the sampler's `image_size`."""
    labels: np.ndarray
    """uint8 label maps (N, H, W) of the crop, at the image's resolution but at most S per side.

    The first is the primary instance, for which the crop was selected.
    """
    is_tight_crop: bool
    """Whether the crop is one that extreme clicks on the primary instance would select."""
    is_shared_crop: bool
    """Whether the crop is one that pre-annotation would share between neighboring boxes."""


class CropSampler:
    def __init__(
        self,
        image_records: list[ImageRecord],
        rng: np.random.Generator,
        copy_paste: bool,
        shared_crops: bool,
        image_size: int = IMAGE_SIZE,
        silhouette_paths: Sequence[Path] = (),
    ) -> None:
        self._rng = rng
        self._image_size = image_size
        self._shared_crop_probability = (
            _SHARED_CROP_PROBABILITY if shared_crops else _AUGMENTED_SHARED_CROP_PROBABILITY * copy_paste
        )
        self._instance_sampler = WeightedInstanceSampler(image_records, rng)
        self._augmenter = CopyPasteAugmenter(image_records, rng, silhouette_paths) if copy_paste else None

    def sample_crop(self) -> TrainingSample | None:
        """Return a random sample, or None if its primary instance is smaller than _MIN_INSTANCE_AREA pixels."""
        rng = self._rng
        _, record, instance = self._instance_sampler.sample_instance()
        augmentation, crop_mode_probabilities = "none", _UNAUGMENTED_CROP_MODE_PROBABILITIES
        if self._augmenter:
            augmentation = rng.choice(list(_AUGMENTATIONS), p=[entry.probability for entry in _AUGMENTATIONS.values()])
            crop_mode_probabilities = _AUGMENTATIONS[augmentation].crop_mode_probabilities
        image, label_map = self._load_augmented_image(record, instance, augmentation)
        full_crop = CropRegion(0, 0, *label_map.shape[::-1])
        box = full_crop.mask_to_box(label_map & OBJECT_BIT > 0)
        if box is None:
            return None
        crop_mode = rng.choice(_CROP_MODES, p=crop_mode_probabilities)
        if rng.random() < self._shared_crop_probability:
            crop_mode = "shared"

        scale = 1.0
        can_downscale = self._augmenter and augmentation != "thin" and self._image_size == IMAGE_SIZE
        if can_downscale and crop_mode != "full" and rng.random() < _DOWNSCALE_PROBABILITY:
            # A downscaled large instance has a far more accurate mask than an instance that was annotated small.
            scale = min(1, np.exp(rng.uniform(np.log(9), np.log(70))) / max(box.width, box.height))
            scaled_size = (max(1, round(full_crop.width * scale)), max(1, round(full_crop.height * scale)))
            image = cv2.resize(image, scaled_size, interpolation=cv2.INTER_AREA)
            label_map = resize_label_map(label_map, scaled_size)
            full_crop = CropRegion(0, 0, *scaled_size)
            box = full_crop.mask_to_box(label_map & OBJECT_BIT > 0)
            if box is None:
                return None

        crop = full_crop if crop_mode == "full" else self._sample_crop_region(box, crop_mode, full_crop)
        label_maps = [label_map]
        if crop_mode != "tight" and augmentation == "none" and scale == 1:
            secondary_instances = self._sample_secondary_instances(record, instance, crop, crop_mode)
            label_maps += [build_label_map(record, secondary) for secondary in secondary_instances]
        can_perturb = self._augmenter is not None and augmentation != "thin"  # A shift would erase thin parts.
        return self._build_sample(image, label_maps, crop, crop_mode, can_perturb)

    def _load_augmented_image(
        self, record: ImageRecord, instance: Instance, augmentation: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the uint8 RGB image (H, W, 3) and the uint8 label map (H, W) of the primary instance."""
        image, label_map = read_image(record.path), build_label_map(record, instance)
        if self._augmenter is None or augmentation == "none":
            return image, label_map
        if augmentation == "merge":
            return image, merge_adjacent_instance(record, instance, label_map, self._rng)
        if augmentation == "truncate":
            return image, truncate_instance(label_map, self._rng)
        if augmentation == "pattern":
            return self._augmenter.paste_pattern(image, label_map & OBJECT_BIT > 0), label_map
        if augmentation == "occlude":
            image, occluder_mask = self._augmenter.paste_occluder(image, label_map & OBJECT_BIT > 0)
            label_map[occluder_mask] = BACKGROUND_LABEL
            return image, label_map
        if augmentation == "low_contrast":
            image, mask = self._augmenter.paste_low_contrast_region(image, label_map & OBJECT_BIT > 0)
        else:
            if self._rng.random() < _PADDING_PROBABILITY:
                image = _pad_image(image, self._image_size)
            paste = self._augmenter.paste_thin_object if augmentation == "thin" else self._augmenter.paste_object
            image, mask = paste(image)
        return image, mask.astype(np.uint8)

    def _sample_crop_region(self, box: Box, crop_mode: str, full_crop: CropRegion) -> CropRegion:
        rng = self._rng
        image_size = (full_crop.width, full_crop.height)
        if crop_mode == "shared":
            side = max(box.width, box.height) * np.exp(rng.uniform(np.log(1.5), np.log(MAX_CROP_TO_OBJECT_RATIO)))
            free_space = side - np.array([box.width, box.height])
            top_left = np.array(box.points[0]) - rng.uniform(0.05, 0.95, 2) * free_space
            return CropRegion.from_box(Box(*top_left, *(top_left + side)), 0, *image_size)
        if crop_mode == "tight":
            if rng.random() < _SNAPPED_CROP_PROBABILITY:
                return CropRegion.from_box_snapped(box, *image_size)
            return CropRegion.from_box(box, BOX_CROP_MARGIN * rng.uniform(0.65, 1.5), *image_size)
        # Without extreme clicks, the crop follows the predicted mask, which may cover only a part of the instance.
        corner_offsets = rng.normal(0, rng.choice([0.05, 0.15, 0.3]), (2, 2)) * (box.width, box.height)
        predicted_box = Box.from_points(np.clip(box.points + corner_offsets, 0, image_size).tolist())
        return CropRegion.from_box(predicted_box, MASK_CROP_MARGIN * rng.uniform(0.6, 1.8), *image_size)

    def _sample_secondary_instances(
        self, record: ImageRecord, primary: Instance, crop: CropRegion, crop_mode: str
    ) -> list[Instance]:
        candidates = [instance for instance in record.instances if instance is not primary]
        if crop_mode == "shared":
            candidates = [
                instance
                for instance in candidates
                if crop.contains(CropRegion.from_box(instance.box, 0, record.width, record.height, context_pixels=0))
            ]
        return [candidates[index] for index in self._rng.permutation(len(candidates))[:_MAX_SECONDARY_INSTANCES]]

    def _build_sample(
        self, image: np.ndarray, label_maps: list[np.ndarray], crop: CropRegion, crop_mode: str, can_perturb: bool
    ) -> TrainingSample | None:
        """Crop, jitter and flip the uint8 RGB `image` (H, W, 3) and its uint8 `label_maps` (H, W)."""
        rng, size = self._rng, self._image_size
        label_size = (min(crop.width, size), min(crop.height, size))
        label_maps = [resize_label_map(label_map[crop.slices], label_size) for label_map in label_maps]
        if can_perturb and rng.random() < (0.4 if max(label_size) < 100 else 0.1):
            label_maps[0] = perturb_boundary(label_maps[0], rng)
        areas = [np.count_nonzero(label_map & OBJECT_BIT) for label_map in label_maps]
        if areas[0] < _MIN_INSTANCE_AREA:
            return None
        min_area_ratio = 0.001 if crop_mode == "shared" else 0.002
        min_secondary_area = max(_MIN_INSTANCE_AREA, min_area_ratio * label_size[0] * label_size[1])
        labels = np.stack(label_maps)[np.array([True, *(area >= min_secondary_area for area in areas[1:])])]

        # Noise is added after downsampling and before upsampling, as in a real image.
        patch = image[crop.slices] if max(crop.width, crop.height) <= size else crop.extract_pixels(image, size)
        patch = apply_color_jitter(patch, rng)
        pixels = CropRegion(0, 0, *patch.shape[1::-1]).extract_pixels(patch, size)
        if rng.random() < 0.5:
            pixels, labels = pixels[:, ::-1], labels[:, :, ::-1]
        return TrainingSample(
            np.ascontiguousarray(pixels), np.ascontiguousarray(labels), crop_mode == "tight", crop_mode == "shared"
        )


def _pad_image(image: np.ndarray, min_side: int) -> np.ndarray:
    """Extend `image` by reflection, so that a crop of a pasted object can have the encoder's full resolution."""
    bottom, right = (max(0, min_side - side) for side in image.shape[:2])
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REFLECT)
