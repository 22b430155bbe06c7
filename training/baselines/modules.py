"""Training modules of the baseline models. They have no frozen encoder, so only crops are cached."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ml_backend.engines.pytorch import has_bf16
from ml_backend.modeling.baselines.base import BaselineNetwork, get_network_class
from ml_backend.modeling.checkpoint import load_checkpoint
from ml_backend.polygons.rasterize import rasterize_shape
from training.augmentation.label_maps import IGNORE_BIT, OBJECT_BIT
from training.baselines.polygon_rnn import compute_polygon_loss
from training.baselines.sampler import BaselineExample, BaselineSample, BaselineSampler, create_examples
from training.core.config import BATCH_SIZE, TrainingConfig
from training.core.feature_cache import FeatureCache
from training.core.module import TrainingModule
from training.datasets.structures import ImageRecord
from training.evaluation.mask_metrics import compute_iou

_SECOND_PHASE_LOSS_THRESHOLD = 0.6
_MAX_CACHED_PREDICTIONS = 50_000  # bit-packed masks of at most 8 KB each


class BaselineTrainingModule(TrainingModule[BaselineSample]):
    component = "model"
    metric_name = "iou"
    metric_std = 0.25
    sample_type = BaselineSample
    pretrained_name_pattern = "backbone"
    new_samples_per_step = 4.0
    max_sample_bytes = 270_000
    warmup_steps = 8

    def __init__(self, image_records: list[ImageRecord], config: TrainingConfig) -> None:
        super().__init__([record for record in image_records if record.instances], config)
        assert config.baseline_config
        self.baseline_config = config.baseline_config
        self.name = config.baseline_config.arch
        self.default_steps = max(500, 2 * self.instance_count)
        # Validation is many times slower per sample than for the default model, so its size follows the run's length.
        if config.time_limit_minutes:
            validation_budget = 4 * config.time_limit_minutes
        else:
            validation_budget = (config.max_steps or self.default_steps) / 20
        validation_instance_count = sum(len(record.instances) for record in self.validation_images)
        self.max_validation_samples = int(min(max(BATCH_SIZE, validation_budget), validation_instance_count))
        self._network_class = get_network_class(self.baseline_config.arch)

    @abstractmethod
    def compute_loss(self, network: Any, samples: list[BaselineSample], rng: np.random.Generator) -> Tensor: ...

    def create_encoder(self, device: torch.device) -> None:
        return None

    def create_network(self) -> BaselineNetwork:
        network = self._network_class(self.baseline_config)
        if self.config.initial_model_directory:
            network.load_arrays(load_checkpoint(self.config.initial_model_directory).state_dict)
        else:
            network.load_pretrained_weights(self.config.coco_checkpoint_path)
        return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def create_sampler(
        self, image_records: list[ImageRecord], rng: np.random.Generator, augment: bool
    ) -> Callable[[], BaselineSample | None]:
        return BaselineSampler(self.baseline_config, image_records, rng).sample_crop

    def compute_batch_loss(self, network: Any, cache: FeatureCache[BaselineSample], rng: np.random.Generator) -> Tensor:
        indices = rng.integers(len(cache), size=1 if self.baseline_config.uses_full_image else BATCH_SIZE)
        with _create_autocast(network):
            return self.compute_loss(network, [cache[int(index)].sample for index in indices], rng)

    def validate(self, network: Any, validation_cache: FeatureCache[BaselineSample]) -> float:
        """Return the mean IoU. Correction clicks are random under both training policies, as in the thesis."""
        ious = []
        for index in range(len(validation_cache)):
            sample, rng = validation_cache[index].sample, np.random.default_rng(index)
            (example,) = create_examples(self.baseline_config, sample, rng, augment=False)
            with _create_autocast(network):
                shape, _ = network.predict_shape(example.network_input)
            pred_mask = rasterize_shape(shape, *example.label_map.shape[::-1])
            ious.append(compute_iou(pred_mask, example.label_map & OBJECT_BIT > 0))
        return float(np.mean(ious))


class DextrTrainingModule(BaselineTrainingModule):
    """The smart policy has two phases.

    The first uses only extreme clicks, until the validation loss falls below _SECOND_PHASE_LOSS_THRESHOLD. In the
    second, correction clicks target the errors of the network's last prediction for the same instance.
    """

    learning_rates = (6e-4, 2e-3)

    def __init__(self, image_records: list[ImageRecord], config: TrainingConfig) -> None:
        super().__init__(image_records, config)
        self._uses_smart_policy = self.baseline_config.policy == "smart"
        self._is_first_phase = self._uses_smart_policy
        self._last_predictions: LRUCache[int, np.ndarray] = LRUCache(_MAX_CACHED_PREDICTIONS)

    def compute_loss(self, network: Any, samples: list[BaselineSample], rng: np.random.Generator) -> Tensor:
        config = self.baseline_config.model_copy(update={"clicks": 0}) if self._is_first_phase else self.baseline_config
        examples = [
            create_examples(config, sample, rng, network.training, self._get_last_prediction(sample))[0]
            for sample in samples
        ]
        logits = network(network.prepare_inputs([example.network_input for example in examples]))
        if self._uses_smart_policy and network.training:
            for sample, example, sample_logits in zip(samples, examples, logits.detach().cpu().numpy(), strict=True):
                pred_mask = cv2.resize(sample_logits, example.label_map.shape[::-1]) > 0
                unflipped_mask = pred_mask[:, ::-1] if example.is_flipped else pred_mask
                self._last_predictions[int(sample.instance_index)] = np.packbits(unflipped_mask)
        return _compute_balanced_cross_entropy(network, logits, examples)

    def validate(self, network: Any, validation_cache: FeatureCache[BaselineSample]) -> float:
        self.restore_state(network, validation_cache)
        return super().validate(network, validation_cache)

    def restore_state(self, network: Any, validation_cache: FeatureCache[BaselineSample]) -> None:
        """Switch to the second phase if the validation loss is low enough."""
        if self._is_first_phase:
            samples = [validation_cache[index].sample for index in range(min(len(validation_cache), 2 * BATCH_SIZE))]
            with torch.no_grad(), _create_autocast(network):
                loss = self.compute_loss(network, samples, np.random.default_rng(0))
            self._is_first_phase = loss.item() >= _SECOND_PHASE_LOSS_THRESHOLD

    def _get_last_prediction(self, sample: BaselineSample) -> np.ndarray | None:
        packed_mask = self._last_predictions.get(int(sample.instance_index))
        if packed_mask is None:
            return None
        label_map = sample.label_maps[0]
        return np.unpackbits(packed_mask, count=label_map.size).view(bool).reshape(label_map.shape)


class PointRendTrainingModule(BaselineTrainingModule):
    learning_rates = (3e-4, 4e-4)
    pretrained_name_pattern = "bottom_up"

    def __init__(self, image_records: list[ImageRecord], config: TrainingConfig) -> None:
        super().__init__(image_records, config)
        if self.baseline_config.coco:
            self.learning_rates = (2e-5, 2e-4)  # With frozen batch norm, higher rates are unstable.
        if self.baseline_config.uses_full_image:
            self.new_samples_per_step = 0.5
            self.max_sample_bytes = 12_000_000
            self.max_validation_samples = min(self.max_validation_samples, 2 * BATCH_SIZE)

    def compute_loss(self, network: Any, samples: list[BaselineSample], rng: np.random.Generator) -> Tensor:
        batch = []
        for sample in samples:
            examples = create_examples(self.baseline_config, sample, rng, augment=True)
            batch.append([(example.network_input, example.compute_soft_mask(OBJECT_BIT) > 0.5) for example in examples])
        return network.compute_loss(batch)


class PolygonRnnTrainingModule(BaselineTrainingModule):
    learning_rates = (5e-5, 2e-3)

    def compute_loss(self, network: Any, samples: list[BaselineSample], rng: np.random.Generator) -> Tensor:
        examples = [create_examples(self.baseline_config, sample, rng, augment=True)[0] for sample in samples]
        return compute_polygon_loss(network, examples, rng)


BASELINE_TRAINING_MODULES: dict[str, Callable[[list[ImageRecord], TrainingConfig], BaselineTrainingModule]] = {
    "dextr": DextrTrainingModule,
    "pointrend": PointRendTrainingModule,
    "polygon-rnn": PolygonRnnTrainingModule,
}


def _compute_balanced_cross_entropy(
    network: BaselineNetwork, logits: Tensor, examples: list[BaselineExample]
) -> Tensor:
    """Average the foreground and background losses of `logits` (B, H, W) equally, excluding ignored pixels."""
    foreground, ignored = (
        network.stack_arrays([example.compute_soft_mask(bit) for example in examples])
        for bit in (OBJECT_BIT, IGNORE_BIT)
    )
    weights = torch.stack([foreground, 1 - foreground]) * (1 - ignored)
    losses = torch.stack(
        [binary_cross_entropy_with_logits(logits, torch.full_like(logits, label), reduction="none") for label in (1, 0)]
    )
    return ((losses * weights).sum((1, 2, 3)) / (weights.sum((1, 2, 3)) + 1)).mean()


def _create_autocast(network: BaselineNetwork) -> torch.autocast:
    return torch.autocast(network.device.type, torch.bfloat16, has_bf16(network.device))
