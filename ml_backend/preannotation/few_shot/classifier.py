"""The proposal classifier: whether a mask is one whole object of the project's classes, and of which class."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ml_backend.preannotation.few_shot.mlp import (
    Mlp,
    MlpConfig,
    compute_standardizing_gains,
    fit_mlp,
    sigmoid,
    softmax,
)
from ml_backend.preannotation.few_shot.proposals import DESCRIPTOR_BLOCKS, DESCRIPTOR_DIM, STANDARDIZED_BLOCKS

MATCH_IOU = 0.5
"""A proposal with a higher IoU is an example of its object's class and box."""

_OBJECTNESS_IOU_RANGE = (0.35, 0.8)  # The target rises from 0 to 1 here, so parts and groups are negatives.
_OBJECTNESS_CONFIG = MlpConfig(hidden_dim=128, step_count=250, batch_size=128, input_dropout=0.4)
_CLASS_CONFIG = MlpConfig(hidden_dim=64, step_count=200, batch_size=96, input_dropout=0.5)
# Color is used for the class only: as an objectness feature it rejects every image with another stain or lighting.
_OBJECTNESS_GAINS = dict.fromkeys(DESCRIPTOR_BLOCKS, 1.0) | {"geometry": 5.0, "color": 0.0, "hue": 0.0}
_CLASS_GAINS = {"final_inside": 1.0, "geometry": 2.0, "color": 3.0, "hue": 6.0}
_CLASS_BALANCE_EXPONENT = 0.8
_BOX_OFFSET_UNIT = 0.1  # relative to the box's width or height
_BOX_OFFSET_SHRINKAGE = 0.5  # The full correction overfits.


@dataclass(frozen=True)
class ClassifierOutput:
    objectness: np.ndarray
    """(N,) from 0 to 1."""
    class_probabilities: np.ndarray
    """(N, class_count), given that the proposal is an object. Rows sum to 1."""
    box_offsets: np.ndarray
    """(N, 4) corrections of the XYXY edges, relative to the box's width or height."""


@dataclass(frozen=True)
class ProposalClassifier:
    objectness_head: Mlp
    class_head: Mlp

    def __call__(self, descriptors: np.ndarray) -> ClassifierOutput:
        outputs = self.objectness_head(descriptors)
        box_offsets = (_BOX_OFFSET_SHRINKAGE * _BOX_OFFSET_UNIT * outputs[:, 1:]).clip(-0.3, 0.3)
        return ClassifierOutput(sigmoid(outputs[:, 0]), softmax(self.class_head(descriptors)), box_offsets)

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, np.ndarray]) -> "ProposalClassifier":
        return cls(Mlp.from_state_dict(state_dict, "objectness_head"), Mlp.from_state_dict(state_dict, "class_head"))

    def to_state_dict(self) -> dict[str, np.ndarray]:
        return self.objectness_head.to_state_dict("objectness_head") | self.class_head.to_state_dict("class_head")


def fit_classifier(
    descriptors: np.ndarray,
    ious: np.ndarray,
    class_indices: np.ndarray,
    box_offsets: np.ndarray,
    class_count: int,
    rng: np.random.Generator,
    schedule_factor: float = 1,
) -> ProposalClassifier:
    """Fit both heads on N proposals, of which at least one has a class.

    Args:
        descriptors: (N, DESCRIPTOR_DIM).
        ious: (N,) each proposal's highest IoU with a labeled object, which is 0 for background.
        class_indices: (N,) the class of that object, or -1 if the proposal is no example of a class.
        box_offsets: (N, 4) that object's box minus the proposal's, relative to the proposal's width or height.
        schedule_factor: See `MlpConfig.scale_schedule`.
    """
    is_matched = class_indices >= 0
    objectness_targets = np.interp(ious, _OBJECTNESS_IOU_RANGE, (0, 1))[:, None]
    offset_targets = box_offsets / _BOX_OFFSET_UNIT

    def compute_objectness_gradient(outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        offset_gradient = 0.2 * is_matched[rows, None] * (2 * (outputs[:, 1:] - offset_targets[rows])).clip(-1, 1)
        return np.hstack([sigmoid(outputs[:, :1]) - objectness_targets[rows], offset_gradient])

    matched_classes, matched_descriptors = class_indices[is_matched], descriptors[is_matched]
    class_sizes = np.bincount(matched_classes, minlength=class_count)
    objectness_weights = np.ones(len(descriptors))
    objectness_weights[is_matched] = (class_sizes.max() / class_sizes[matched_classes]).clip(max=100) ** 0.3
    objectness_head = fit_mlp(
        descriptors,
        _compute_gains(descriptors, _OBJECTNESS_GAINS),
        np.zeros(5),
        compute_objectness_gradient,
        _OBJECTNESS_CONFIG.scale_schedule(schedule_factor),
        rng,
        objectness_weights,
    )
    one_hot = np.eye(class_count, dtype=np.float32)
    class_head = fit_mlp(
        matched_descriptors,
        _compute_gains(matched_descriptors, _CLASS_GAINS),
        np.zeros(class_count),
        lambda outputs, rows: softmax(outputs) - one_hot[matched_classes[rows]],
        _CLASS_CONFIG.scale_schedule(schedule_factor),
        rng,
        class_sizes[matched_classes] ** -_CLASS_BALANCE_EXPONENT,
    )
    return ProposalClassifier(objectness_head, class_head)


def _compute_gains(descriptors: np.ndarray, block_gains: Mapping[str, float]) -> np.ndarray:
    gains = np.zeros(DESCRIPTOR_DIM, np.float32)
    for name, gain in block_gains.items():
        columns = DESCRIPTOR_BLOCKS[name]
        is_standardized = name in STANDARDIZED_BLOCKS
        gains[columns] = gain if is_standardized else gain * compute_standardizing_gains(descriptors[:, columns])
    return gains
