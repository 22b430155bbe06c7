"""Simulated interaction with one instance. Each round of an episode is one training example."""

from enum import IntEnum
from typing import NamedTuple

import cv2
import numpy as np

from ml_backend.structures.constants import IMAGE_SIZE
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import PromptSequence
from training.augmentation.label_maps import IGNORE_BIT, OBJECT_BIT
from training.evaluation.mask_metrics import compute_iou
from training.segmenter.sampler import TrainingSample
from training.simulation.annotator import POLICIES, SimulatedAnnotator

# The probability of each policy in POLICIES.
_FIRST_CLICK_POLICIES = {"click-deepest": 0.5, "click-deep": 0.42, "stroke": 0.08}
_CLICK_POLICIES = {"click-deepest": 0.55, "click-deep": 0.24, "click-smart": 0.07, "click-random": 0.04, "stroke": 0.1}
_CONTOUR_POLICIES = {"contour-worst": 0.5, "contour-smart": 0.28, "contour-spread": 0.11, "contour-random": 0.11}
_MAX_ROUNDS = 20
_FAILURE_IOU = 0.6
_THIN_WIDTH_RATIO = 0.03  # of the crop's side


class _InitialPrompt(IntEnum):
    EXTREME_CLICKS = 0
    BOX = 1
    CLICK = 2


class Targets(NamedTuple):
    """Arrays with the shape of the decoder's logits."""

    mask: np.ndarray
    """float32, from 0 to 1."""
    loss_weights: np.ndarray
    """float32, from 0 to 1."""
    thin_mask: np.ndarray
    """bool: thin parts and narrow gaps."""


class Episode:
    """The prompts and the mask input of the current round, in the pixel coordinates of the sample's label map."""

    def __init__(self, sample: TrainingSample, rng: np.random.Generator) -> None:
        self.sample = sample
        self.rng = rng
        label_map = sample.labels[rng.integers(len(sample.labels)) if rng.random() < 0.5 else 0]
        jitter = rng.choice([0, 0.005, 0.01, 0.02], p=[0.55, 0.2, 0.18, 0.07])
        if sample.is_shared_crop:
            jitter = rng.uniform(0.01, 0.06)  # the error of a detector's box
        self.annotator = SimulatedAnnotator(label_map & OBJECT_BIT > 0, label_map & IGNORE_BIT == 0, rng, jitter)
        self.crop = CropRegion(0, 0, *label_map.shape[::-1])
        self._targets_by_size: dict[int, Targets] = {}
        self.target = self.get_targets(IMAGE_SIZE).mask
        self.mask_input: np.ndarray | None = None
        self.round_count = 0

        probabilities = [0.82, 0.1, 0.08] if sample.is_tight_crop else [0.06, 0.02, 0.92]
        initial_prompt = _InitialPrompt(rng.choice(len(_InitialPrompt), p=probabilities))
        if sample.is_shared_crop:
            initial_prompt = _InitialPrompt.BOX
        self.prompts: PromptSequence = {
            _InitialPrompt.EXTREME_CLICKS: self.annotator.sample_extreme_clicks,
            _InitialPrompt.BOX: self.annotator.sample_box,
            _InitialPrompt.CLICK: self._sample_first_click,
        }[initial_prompt]()
        self.contour_probability = 0.45 if initial_prompt == _InitialPrompt.EXTREME_CLICKS else 0.05
        self.continue_probability = 0.66 if initial_prompt == _InitialPrompt.CLICK else 0.45
        if rng.random() < 0.12:
            self.continue_probability = 0.92  # a minority of long episodes
        if initial_prompt == _InitialPrompt.CLICK and self.target.mean() < 0.03:
            self.continue_probability = 0.3  # inference would re-crop around such a small instance

    def get_targets(self, image_size: int) -> Targets:
        """Return the targets for an encoder input of `image_size` pixels."""
        if image_size not in self._targets_by_size:
            mask, loss_weights = self.resize_targets(image_size // 2)
            self._targets_by_size[image_size] = Targets(mask, loss_weights, _find_thin_regions(mask > 0.5))
        return self._targets_by_size[image_size]

    def resize_targets(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the soft target mask and the per-pixel loss weights, both float32 (size, size) in [0, 1]."""
        target, loss_weights = (
            cv2.resize(mask.astype(np.float32), (size, size))
            for mask in (self.annotator.gt_mask, self.annotator.valid_mask)
        )
        if self.crop.area < size * size / 2:
            target = np.clip(3 * target - 1, 0, 1)  # sharpen the edge that upsampling blurred
        return target, loss_weights

    def advance(self, logits: np.ndarray) -> bool:
        """Prepare the next round, and return False if the episode has ended.

        Args:
            logits: float32 mask logits predicted in the current round, with the shape of `target`.
        """
        rng = self.rng
        self.round_count += 1
        has_failed = compute_iou(logits > 0, self.target > 0.5) < _FAILURE_IOU
        if (
            self.sample.is_shared_crop
            or self.round_count >= _MAX_ROUNDS
            or rng.random() > max(self.continue_probability, 0.8 * has_failed)
        ):
            return False

        self.mask_input = logits
        random_value = rng.random()
        if random_value < 0.05:
            # Simulate re-cropping: the same prompts, with a lower-resolution mask input.
            downsampled = cv2.resize(logits, (int(rng.integers(14, 70)),) * 2, interpolation=cv2.INTER_AREA)
            self.mask_input = cv2.resize(downsampled, logits.shape)
            return True
        if random_value < 0.17:
            # Simulate the correction of an existing polygon: a nearly binary mask input and no earlier prompts.
            self.prompts, self.mask_input = (), np.clip(20 * logits, -12, 12)
        elif random_value < (0.34 if has_failed else 0.2):
            self.mask_input = None  # inference drops the mask input when a click shows that it is the wrong object

        pred_mask = cv2.resize(logits, (self.crop.width, self.crop.height)) > 0
        use_contour_click = self.prompts and rng.random() < self.contour_probability
        policy = POLICIES[self._sample_policy_name(_CONTOUR_POLICIES if use_contour_click else _CLICK_POLICIES)]
        prompt = policy(self.annotator, pred_mask, self.prompts)
        self.prompts += (prompt,) if prompt else ()
        return prompt is not None

    def _sample_policy_name(self, probabilities: dict[str, float]) -> str:
        return self.rng.choice(list(probabilities), p=list(probabilities.values()))

    def _sample_first_click(self) -> PromptSequence:
        policy = POLICIES[self._sample_policy_name(_FIRST_CLICK_POLICIES)]
        empty_mask = np.zeros_like(self.annotator.gt_mask)
        prompt = policy(self.annotator, empty_mask, ()) or self.annotator.sample_random_click(empty_mask, ())
        return (prompt,) if prompt else ()


def _find_thin_regions(mask: np.ndarray) -> np.ndarray:
    """Return the parts of a square bool `mask`, and the gaps in it, that are narrower than _THIN_WIDTH_RATIO."""
    kernel = np.ones((round(_THIN_WIDTH_RATIO * len(mask)) | 1,) * 2, np.uint8)
    closed, opened = (cv2.morphologyEx(mask.view(np.uint8), mode, kernel) for mode in (cv2.MORPH_CLOSE, cv2.MORPH_OPEN))
    return closed != opened
