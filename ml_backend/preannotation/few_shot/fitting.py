"""Fitting a few-shot detector to labeled images, at a cost that is bounded however many there are."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from ml_backend.errors import InputError
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import Checkpoint, DetectorConfig
from ml_backend.preannotation.few_shot.classifier import fit_classifier
from ml_backend.preannotation.few_shot.features import get_feature_extractor
from ml_backend.preannotation.few_shot.labels import LabeledImage
from ml_backend.preannotation.few_shot.probe import fit_probe
from ml_backend.preannotation.few_shot.sample_cache import SampleCache
from ml_backend.preannotation.few_shot.samples import AUGMENTATIONS, Samples, concatenate_samples, extract_samples
from ml_backend.preannotation.few_shot.storage import create_few_shot_checkpoint, get_dense_head
from ml_backend.preannotation.few_shot.tiles import select_tile_size
from ml_backend.structures.boxes import boxes_to_array
from ml_backend.utils.progress import ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)

MAX_TRAINING_IMAGES = 250
DEFAULT_THRESHOLD = 0.45
"""For the detection score times the polygon's predicted IoU."""

_MAX_CELL_COUNT = 60_000  # 85 MB
_MAX_PROPOSAL_COUNT = 30_000  # 100 MB
_MAX_CACHE_ENTRY_COUNT = MAX_TRAINING_IMAGES + 50
_OBJECTS_PER_SCHEDULE, _MAX_SCHEDULE_FACTOR = 275, 4  # With fewer objects, a longer fit overfits.
_AUGMENTED_VIEW_BUDGET = 8  # in total, so a set of more images gets no augmentation


def fit_detector(
    pipeline: SegmentationPipeline,
    images: Sequence[LabeledImage],
    cache_directory: Path,
    seed: int = 0,
    report_progress: ProgressCallback = ignore_progress,
    should_stop: Callable[[], bool] = lambda: False,
) -> Checkpoint:
    """Fit a new detector. Only images whose samples are not in `cache_directory` are loaded and encoded.

    Args:
        pipeline: Provides the encoder. If its model has a dense head, the new detector keeps it as a proposal source.
        images: Oldest first. At most `MAX_TRAINING_IMAGES` are used: the newest ones of each class.
        should_stop: Polled before each image is encoded. Once it returns True and an object has been sampled,
            uncached images are skipped, so a time limit still yields a detector.

    Raises:
        InputError: No readable image has an object that yields a proposal.
        WeightsError: DINOv2 is neither cached nor downloadable.
    """
    selected = subsample_labeled_images(images)
    boxes = boxes_to_array([labeled.box for image in selected for labeled in image.objects])
    if not len(boxes):
        raise InputError(f"A detector needs at least 1 labeled object, and the {len(images)} images have none.")
    tile_size = select_tile_size(boxes)
    image_samples = _load_samples(pipeline, selected, tile_size, cache_directory, report_progress, should_stop)
    object_counts = Counter(labeled.label for image, _ in image_samples for labeled in image.objects)
    classes = sorted(object_counts)
    class_indices = [
        np.array([*(classes.index(labeled.label) for labeled in image.objects), -1])[samples.object_indices]
        for image, samples in image_samples
    ]
    if not any((indices >= 0).any() for indices in class_indices):
        raise InputError(
            f"None of the {len(boxes)} labeled objects can be learned: their images are unreadable, "
            "or SAM proposes no mask with an IoU above 0.5 for any of them."
        )

    report_progress("Fitting the detector", 0)
    image_count, samples = len(image_samples), concatenate_samples([samples for _, samples in image_samples])
    del image_samples
    rng = np.random.default_rng(seed)
    schedule_factor = min(max(object_counts.total() / _OBJECTS_PER_SCHEDULE, 1), _MAX_SCHEDULE_FACTOR)
    probe = fit_probe(samples.cell_features, samples.cell_targets, rng, schedule_factor)
    classifier = fit_classifier(
        samples.descriptors,
        samples.ious,
        np.concatenate(class_indices),
        samples.box_offsets,
        len(classes),
        rng,
        schedule_factor,
    )
    report_progress("Fitting the detector", 1)
    config = DetectorConfig(
        classes=classes,
        tile_size=tile_size,
        threshold=DEFAULT_THRESHOLD,
        kind="few_shot",
        image_count=image_count,
        object_counts=dict(sorted(object_counts.items())),
    )
    return create_few_shot_checkpoint(
        probe.to_state_dict("probe") | classifier.to_state_dict(),
        config,
        {"images": image_count, "objects": object_counts.total(), "seed": seed},
        get_dense_head(pipeline.model.detector),
    )


def subsample_labeled_images(images: Sequence[LabeledImage]) -> list[LabeledImage]:
    """Take the newest image of each class in turn, up to `MAX_TRAINING_IMAGES`. Empty images count as one class.

    One more image changes the selection by about one image, so nearly all samples stay cached.
    """
    indices_by_class: dict[str, list[int]] = defaultdict(list)
    empty_indices = []
    for index in reversed(range(len(images))):
        image = images[index]
        for label in {labeled.label for labeled in image.objects}:
            indices_by_class[label].append(index)
        if not image.objects and (image.is_exhaustive or image.negatives):
            empty_indices.append(index)
    groups = [*(indices_by_class[label] for label in sorted(indices_by_class)), empty_indices]
    interleaved = dict.fromkeys(index for index in chain.from_iterable(zip_longest(*groups)) if index is not None)
    return [images[index] for index in list(interleaved)[:MAX_TRAINING_IMAGES]]


def _load_samples(
    pipeline: SegmentationPipeline,
    images: list[LabeledImage],
    tile_size: int,
    cache_directory: Path,
    report_progress: ProgressCallback,
    should_stop: Callable[[], bool],
) -> list[tuple[LabeledImage, Samples]]:
    """Return a bounded number of rows for each image that is not skipped.

    The cache key excludes `tile_size`: samples at an earlier size stay valid, and add variation in scale.
    """
    sample_cache = SampleCache(cache_directory)
    infer_background = not any(image.is_exhaustive for image in images)
    augmented_view_count = min(len(AUGMENTATIONS), _AUGMENTED_VIEW_BUDGET // sum(bool(item.objects) for item in images))
    row_limits = (_MAX_CELL_COUNT // len(images), _MAX_PROPOSAL_COUNT // len(images))
    image_samples, has_object_sample = [], False
    for index, labels in enumerate(images):
        report_progress("Encoding images for the detector", index / len(images))
        load_image, digest, views = cache(labels.load_image), labels.compute_digest(), []
        for view_index in range(1 + augmented_view_count * bool(labels.objects)):
            key = f"{digest}-{view_index}{'-inferred' if infer_background else ''}"
            if (samples := sample_cache.read_samples(key, *row_limits)) is None:
                if has_object_sample and should_stop():
                    break
                try:
                    image = load_image()
                except InputError as error:
                    logger.warning("Skipping an image: %s", error)
                    break
                extractor = get_feature_extractor(pipeline)
                samples = extract_samples(extractor, image, labels, tile_size, view_index, infer_background)
                sample_cache.write_samples(key, samples)
                samples = samples.select_rows(*map(slice, row_limits))
            views.append(samples)
            has_object_sample |= bool((samples.object_indices >= 0).any())
        if views:
            image_samples.append((labels, concatenate_samples(views)))
    sample_cache.evict_entries(_MAX_CACHE_ENTRY_COUNT)
    return image_samples
