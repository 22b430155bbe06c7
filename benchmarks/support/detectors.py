"""The classes that the detector benchmarks score."""

from collections import Counter

from training.datasets.structures import ImageRecord

MIN_CLASS_INSTANCES = 30


def select_frequent_classes(training_images: list[ImageRecord]) -> list[str]:
    counts = Counter(instance.label for image_record in training_images for instance in image_record.instances)
    return [name for name, count in counts.most_common() if count >= MIN_CLASS_INSTANCES]
