"""The training module of the interactive segmenter."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from ml_backend.modeling.checkpoint import load_checkpoint
from ml_backend.modeling.pretrained import SAM_TINY
from ml_backend.modeling.sam.network import SegmenterNetwork
from training.core.config import BATCH_SIZE, TrainingConfig
from training.core.feature_cache import EncodedSample, FeatureCache, stack_features
from training.core.module import TrainingModule, split_into_batches
from training.datasets.splits import exclude_test_images
from training.datasets.structures import ImageRecord
from training.segmenter.batches import collate_episodes
from training.segmenter.episodes import Episode
from training.segmenter.losses import StepOutput, run_episode_step
from training.segmenter.sampler import CropSampler, TrainingSample

logger = logging.getLogger(__name__)
# A small batch leaves more time for new crops. Reusing each crop more often would overfit noisy labels.
_FINE_TUNING_BATCH_SIZE = 4
_EPISODE_POOL_SIZE = 8 * BATCH_SIZE
_VALIDATION_ROUNDS = 3


def filter_human_edited(image_records: list[ImageRecord]) -> list[ImageRecord]:
    """Drop predictions that were accepted unchanged, which would reinforce the model's errors, and emptied images."""
    filtered_records = (
        replace(record, instances=[instance for instance in record.instances if not instance.accepted])
        for record in image_records
    )
    return [record for record in filtered_records if record.instances]


class _EncodedEpisode(Episode):
    def __init__(self, encoded_sample: EncodedSample[TrainingSample], rng: np.random.Generator) -> None:
        super().__init__(encoded_sample.sample, rng)
        self.encoded_sample = encoded_sample


def _decode_episodes(network: SegmenterNetwork, episodes: list[_EncodedEpisode]) -> StepOutput:
    frequencies = network.decoder.sam.frequencies
    pixels = np.stack([episode.sample.pixels for episode in episodes])
    features = stack_features([episode.encoded_sample for episode in episodes], frequencies.device)
    return run_episode_step(network, collate_episodes(episodes, pixels, frequencies.cpu().numpy()), features)


class SegmenterTrainingModule(TrainingModule[TrainingSample]):
    component = "model"
    name = "the segmenter"
    metric_name = "iou"
    metric_std = 0.08
    sample_type = TrainingSample
    learning_rates = (1.2e-4, 1.2e-3)
    new_samples_per_step = 1

    def __init__(self, image_records: list[ImageRecord], config: TrainingConfig) -> None:
        usable_records = filter_human_edited(exclude_test_images(image_records))
        has_accepted = any(instance.accepted for record in image_records for instance in record.instances)
        if len(usable_records) < 2 and has_accepted:
            logger.warning("Fewer than 2 images have human-edited polygons. Training on accepted predictions too.")
            usable_records = [record for record in image_records if record.instances]
        super().__init__(usable_records, config)
        is_fine_tuning = config.initial_model_directory is not None and not config.copy_paste
        self.batch_size = _FINE_TUNING_BATCH_SIZE if is_fine_tuning else BATCH_SIZE
        self.default_steps = max(500, 3 * self.instance_count)
        self._episodes: list[_EncodedEpisode] = []

    def create_network(self) -> SegmenterNetwork:
        if self.config.initial_model_directory:
            return SegmenterNetwork.from_state_dict(load_checkpoint(self.config.initial_model_directory).state_dict)
        return SegmenterNetwork.from_sam(SAM_TINY.load_sam())

    def get_pretrained_parameters(self, network: Any) -> Iterable[nn.Parameter]:
        return network.decoder.sam.parameters()

    def create_sampler(
        self, image_records: list[ImageRecord], rng: np.random.Generator, augment: bool
    ) -> Callable[[], TrainingSample | None]:
        copy_paste = augment and self.config.copy_paste
        return CropSampler(image_records, rng, copy_paste, self.config.detector_box_prompts).sample_crop

    def compute_batch_loss(self, network: Any, cache: FeatureCache[TrainingSample], rng: np.random.Generator) -> Tensor:
        """Run one round of `batch_size` episodes from the pool, and replace the episodes that end."""

        def create_episode() -> _EncodedEpisode:
            return _EncodedEpisode(cache[int(rng.integers(len(cache)))], rng)

        if not self._episodes:
            self._episodes = [create_episode() for _ in range(_EPISODE_POOL_SIZE)]
        batch_indices = rng.choice(len(self._episodes), self.batch_size, replace=False)
        output = _decode_episodes(network, [self._episodes[index] for index in batch_indices])
        for index, logits in zip(batch_indices, output.logits, strict=True):
            if not self._episodes[index].advance(logits):
                self._episodes[index] = create_episode()
        return output.loss

    def validate(self, network: Any, validation_cache: FeatureCache[TrainingSample]) -> float:
        """Return the mean IoU over the first rounds of episodes with fixed seeds."""
        ious: list[float] = []
        for indices in split_into_batches(len(validation_cache)):
            episodes = [_EncodedEpisode(validation_cache[index], np.random.default_rng(index)) for index in indices]
            for _ in range(_VALIDATION_ROUNDS):
                output = _decode_episodes(network, episodes)
                ious += output.ious.tolist()
                for episode, logits in zip(episodes, output.logits, strict=True):
                    episode.continue_probability = 1
                    episode.advance(logits)
        return float(np.mean(ious))
