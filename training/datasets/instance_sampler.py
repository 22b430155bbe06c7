"""Random selection of training instances."""

import numpy as np

from training.datasets.structures import ImageRecord, Instance


class WeightedInstanceSampler:
    """Samples instances with replacement, with probability proportional to `Instance.sampling_weight`."""

    def __init__(self, images: list[ImageRecord], rng: np.random.Generator) -> None:
        self._instances = [(image, instance) for image in images for instance in image.instances]
        weights = np.array([instance.sampling_weight for _, instance in self._instances])
        self._probabilities = weights / weights.sum()
        self._rng = rng

    def sample_instance(self) -> tuple[int, ImageRecord, Instance]:
        """Return the instance's index among all instances of all images, its image, and the instance."""
        index = int(self._rng.choice(len(self._instances), p=self._probabilities))
        return index, *self._instances[index]
