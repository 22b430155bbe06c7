"""Training data for the baseline models: crops, and simulated clicks as in Nordström and Strigén (2020)."""

from dataclasses import dataclass

import cv2
import numpy as np

from ml_backend.formats.images import read_image
from ml_backend.modeling.baselines.config import BaselineConfig, BaselineInput
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import PromptSequence
from training.augmentation.color import apply_color_jitter
from training.augmentation.label_maps import IGNORE_BIT, OBJECT_BIT, build_label_map, resize_label_map
from training.core.config import BATCH_SIZE
from training.datasets.instance_sampler import WeightedInstanceSampler
from training.datasets.structures import ImageRecord
from training.simulation.annotator import SimulatedAnnotator

# The fraction of examples without correction clicks, since an annotator's first prediction has none.
_UNCORRECTED_FRACTION = 0.25
_CROP_EXPANSION_RANGE = (0.1, 0.2)
_MIN_OBJECT_PIXELS = 6


@dataclass
class BaselineSample:
    pixels: np.ndarray
    """uint8 RGB of shape (H, W, 3), at the network's input size."""
    label_maps: np.ndarray
    """uint8 bit masks (N, h, w) that cover `pixels`, at the lower of its and the image's resolution.

    N is 1 unless the sample is a full image.
    """
    instance_index: int
    """The index of the first instance in its dataset."""


class BaselineSampler:
    def __init__(self, config: BaselineConfig, image_records: list[ImageRecord], rng: np.random.Generator) -> None:
        self._config = config
        self._rng = rng
        self._instance_sampler = WeightedInstanceSampler(image_records, rng)

    def sample_crop(self) -> BaselineSample | None:
        """Sample the crop of one instance. Return None if the instance is too small after resizing."""
        instance_index, record, instance = self._instance_sampler.sample_instance()
        expansion = self._rng.uniform(*_CROP_EXPANSION_RANGE)
        crop = self._config.select_crop(instance.box, record.width, record.height, expansion)
        pixels = self._config.extract_pixels(read_image(record.path), crop)
        shuffled_instances = [record.instances[index] for index in self._rng.permutation(len(record.instances))]
        other_instances = [other for other in shuffled_instances if other is not instance]

        label_map = build_label_map(record, instance)[crop.slices]
        label_maps = [label_map]
        if self._config.uses_full_image:
            trainable_instances = [other for other in other_instances if other.weight]
            label_maps += [build_label_map(record, other) for other in trainable_instances[: BATCH_SIZE - 1]]
        elif self._config.spec.ignores_other_instances:
            for other in other_instances:
                if other.box.to_polygon().intersects(instance.box.expand(1).to_polygon()):
                    label_map[other.decode_mask()[crop.slices] & (label_map == 0)] = IGNORE_BIT

        label_size = (min(crop.width, pixels.shape[1]), min(crop.height, pixels.shape[0]))
        resized_maps = np.stack([resize_label_map(label_map, label_size) for label_map in label_maps])
        is_large_enough = np.count_nonzero(resized_maps & OBJECT_BIT, (1, 2)) >= _MIN_OBJECT_PIXELS
        return BaselineSample(pixels, resized_maps[is_large_enough], instance_index) if is_large_enough[0] else None


@dataclass(frozen=True)
class BaselineExample:
    """One instance of a sample, with augmentation and simulated clicks."""

    network_input: BaselineInput
    """Its crop and prompts are in the coordinate frame of `label_map`."""
    label_map: np.ndarray
    is_flipped: bool

    def compute_soft_mask(self, bit: int) -> np.ndarray:
        """Resize the mask of `bit` bilinearly to the network's input size, as float32 (H, W) in [0, 1]."""
        return cv2.resize((self.label_map & bit > 0).astype(np.float32), self.network_input.pixels.shape[1::-1])


def create_examples(
    config: BaselineConfig,
    sample: BaselineSample,
    rng: np.random.Generator,
    augment: bool,
    pred_mask: np.ndarray | None = None,
) -> list[BaselineExample]:
    """Create one example per instance of `sample`, or only for its first instance if not `augment`.

    Correction clicks target the errors of `pred_mask`, a bool mask of the label maps' size. Without it they are random.
    """
    pixels, label_maps = sample.pixels, sample.label_maps
    is_flipped = augment and rng.random() < 0.5
    if augment:
        pixels = apply_color_jitter(pixels, rng)
    if is_flipped:
        pixels, label_maps = pixels[:, ::-1], label_maps[..., ::-1]
        pred_mask = None if pred_mask is None else pred_mask[:, ::-1].copy()
    examples = []
    for label_map in label_maps if augment else label_maps[:1]:
        annotator = SimulatedAnnotator(label_map & OBJECT_BIT > 0, np.ones(label_map.shape, bool), rng)
        prompts = annotator.sample_extreme_clicks()
        if rng.random() > _UNCORRECTED_FRACTION:
            prompts += sample_correction_clicks(config, annotator, pred_mask)
        network_input = BaselineInput(config, pixels, CropRegion(0, 0, *label_map.shape[::-1]), prompts)
        examples.append(BaselineExample(network_input, label_map, is_flipped))
    return examples


def sample_correction_clicks(
    config: BaselineConfig, annotator: SimulatedAnnotator, pred_mask: np.ndarray | None
) -> PromptSequence:
    """Sample `config.clicks` clicks of each type: by the smart policy if `pred_mask` is given, otherwise at random."""
    clicks: PromptSequence = ()
    for _ in range(config.clicks):
        if config.inputs == "posneg":
            clicks += annotator.sample_click_pair(pred_mask)
        elif config.inputs == "contour":
            smart_click = None if pred_mask is None else annotator.sample_smart_contour_click(pred_mask, ())
            if click := smart_click or annotator.sample_random_contour_click(annotator.gt_mask, ()):
                clicks += (click,)
    return clicks
