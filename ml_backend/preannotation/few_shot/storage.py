"""The few-shot detector's checkpoint: `detector.safetensors` and `detector.json` with `"kind": "few_shot"`.

Tensor names start with `probe.`, `objectness_head.` or `class_head.`, or with `dense_head.` for a retained dense head.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ml_backend.modeling.checkpoint import BaseDetectorConfig, Checkpoint, DetectorConfig, create_checkpoint

_DENSE_HEAD_PREFIX = "dense_head."


@dataclass(frozen=True)
class DenseHead:
    """A convolutional detector that an earlier release trained."""

    state_dict: dict[str, np.ndarray]
    config: BaseDetectorConfig


def is_few_shot(detector: Checkpoint | None) -> bool:
    config = detector.metadata.detector_config if detector else None
    return config is not None and config.kind == "few_shot"


def get_dense_head(detector: Checkpoint | None) -> DenseHead | None:
    """Return the dense head that `detector` is, or that it has retained."""
    if detector is None or (config := detector.metadata.detector_config) is None:
        return None
    if config.kind == "dense":
        return DenseHead(detector.state_dict, BaseDetectorConfig.model_validate(config.model_dump()))
    state_dict = {
        name.removeprefix(_DENSE_HEAD_PREFIX): array
        for name, array in detector.state_dict.items()
        if name.startswith(_DENSE_HEAD_PREFIX)
    }
    return DenseHead(state_dict, config.dense_head) if config.dense_head else None


def create_few_shot_checkpoint(
    state_dict: dict[str, np.ndarray],
    config: DetectorConfig,
    training_metadata: dict[str, Any],
    dense_head: DenseHead | None,
) -> Checkpoint:
    if dense_head:
        state_dict = state_dict | {_DENSE_HEAD_PREFIX + name: array for name, array in dense_head.state_dict.items()}
        config = config.model_copy(update={"dense_head": dense_head.config})
    return create_checkpoint(state_dict, training_metadata, config)


def with_class_settings(
    detector: Checkpoint, class_thresholds: Mapping[str, float], withheld_classes: Collection[str] = ()
) -> Checkpoint:
    """Return a copy of `detector` with both settings replaced. Its hash changes if they do.

    Args:
        class_thresholds: Minimum instance scores from 0 to 1, by requested class. Other classes use the default.
        withheld_classes: Requested classes for which no detector reports anything.
    """
    assert detector.metadata.detector_config
    settings = {
        "class_thresholds": dict(sorted(class_thresholds.items())),
        "withheld_classes": sorted(withheld_classes),
    }
    config = DetectorConfig.model_validate(detector.metadata.detector_config.model_dump() | settings)
    return create_checkpoint(detector.state_dict, detector.metadata.training, config)
