"""Assignment of images to the training, validation and test splits."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath

from ml_backend.errors import InputError
from training.datasets.structures import ImageRecord

TRAIN_SPLIT = "train"
VALIDATION_SPLIT = "val"
TEST_SPLIT = "test"
SPLIT_NAMES = (TRAIN_SPLIT, VALIDATION_SPLIT, TEST_SPLIT)
HOLDOUT_FRACTION = 0.25
LABELED_IMAGES_PER_VALIDATION_IMAGE = 10
MAX_VALIDATION_IMAGES = 80
_GENERIC_WORDS = {"obj", "data", "dataset", "set", "split", "images", "labels", "masks", "annotations"}
_SPLITS_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), TRAIN_SPLIT),
    **dict.fromkeys(("val", "valid", "validation", "minival"), VALIDATION_SPLIT),
    **dict.fromkeys(("test", "testing"), TEST_SPLIT),
}


def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as "Validation" or "instances_train2017" contains, if there is exactly one."""
    splits = {_SPLITS_BY_WORD[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS_BY_WORD}
    return splits.pop() if len(splits) == 1 else None


def parse_directory_split(relative_path: PurePath) -> str | None:
    """Return the split of the outermost directory that is named for one, such as "val2017" but not "blood test"."""
    for name in relative_path.parts[:-1]:
        other_words = set(re.findall("[a-z]+", name.lower())) - _SPLITS_BY_WORD.keys()
        if other_words <= _GENERIC_WORDS and (split := parse_split_name(name)):
            return split
    return None


def select_training_images(images: Iterable[ImageRecord]) -> list[ImageRecord]:
    """Return the images that a model may be fitted to. The validation split is used only if there is nothing else."""
    candidates = exclude_test_images(images)
    training_images = [image for image in candidates if image.split != VALIDATION_SPLIT]
    return training_images if any(image.all_instances for image in training_images) else candidates


def select_evaluation_split(images: Iterable[ImageRecord]) -> str | None:
    """Return the test split if it has masks, or else the validation split if it has masks, or else None."""
    splits = {image.split for image in images if image.instances}
    return next((split for split in (TEST_SPLIT, VALIDATION_SPLIT) if split in splits), None)


def exclude_test_images(images: Iterable[ImageRecord]) -> list[ImageRecord]:
    return [image for image in images if image.split != TEST_SPLIT]


def select_test_images(images: Iterable[ImageRecord]) -> list[ImageRecord]:
    return [image for image in images if image.split == TEST_SPLIT]


def split_train_validation(images: Iterable[ImageRecord]) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Split the images outside the test split into training and validation images.

    If the dataset has a validation split, at most MAX_VALIDATION_IMAGES of it are used, and none of it is trained on.
    Otherwise whole groups are held out in order of `filename_hash`, so the result does not depend on the order of
    `images` and changes little when images are added.

    Returns:
        The training images and the validation images, each sorted by `filename_hash`.

    Raises:
        InputError: Fewer than 2 images outside the test split have instances.
    """
    candidates = sorted(exclude_test_images(images), key=lambda image: image.filename_hash)
    labeled_images = [image for image in candidates if image.instances]
    if len(labeled_images) < 2:
        raise InputError(
            f"Training needs at least 2 labelled images outside the test split, and found {len(labeled_images)}."
        )
    declared_images = [image for image in labeled_images if image.split == VALIDATION_SPLIT]
    if 0 < len(declared_images) < len(labeled_images):
        return select_training_images(candidates), declared_images[:MAX_VALIDATION_IMAGES]
    validation_images = _select_validation_groups(labeled_images)
    validation_paths = {image.path for image in validation_images}
    # A dataset with a single group can only be split within that group.
    has_several_groups = len({image.group or image.path for image in labeled_images}) > 1
    validation_groups = {image.group for image in validation_images if image.group and has_several_groups}
    training_images = [
        image for image in candidates if image.path not in validation_paths and image.group not in validation_groups
    ]
    # `training_images` is empty only if all records refer to one file.
    return training_images or labeled_images, validation_images[:MAX_VALIDATION_IMAGES]


def _select_validation_groups(labeled_images: list[ImageRecord]) -> list[ImageRecord]:
    """Select the first groups that fit into the validation set, or the smallest group if none fits."""
    target_count = min(max(1, len(labeled_images) // LABELED_IMAGES_PER_VALIDATION_IMAGE), MAX_VALIDATION_IMAGES)
    images_by_group = defaultdict(list)
    for image in labeled_images:
        images_by_group[image.group or image.path].append(image)
    if len(images_by_group) == 1:
        return labeled_images[:target_count]
    selected_images: list[ImageRecord] = []
    for group_images in images_by_group.values():
        if len(selected_images) + len(group_images) <= target_count:
            selected_images += group_images
    smallest_group = min(images_by_group.values(), key=len)
    return sorted(selected_images or smallest_group, key=lambda image: image.filename_hash)


def ensure_holdout(images: list[ImageRecord]) -> list[ImageRecord]:
    """Give exported `images` a test split for the retraining gate, if the tasks' own `split` fields leave none.

    The validation split becomes the test split. Without one, `is_holdout_group` decides, as for tasks without a split.
    """
    splits = {image.split for image in images}
    if TEST_SPLIT in splits:
        return images

    def is_holdout(image: ImageRecord) -> bool:
        if VALIDATION_SPLIT in splits:
            return image.split == VALIDATION_SPLIT
        return image.group is not None and is_holdout_group(image.group)

    return [replace(image, split=TEST_SPLIT) if is_holdout(image) else image for image in images]


def is_holdout_group(group_hash: str) -> bool:
    """Return whether an exported group of images belongs to the test split.

    The result depends only on `group_hash`, a hexadecimal digest, so a group never changes splits between exports.
    """
    return int(group_hash[:8], 16) < HOLDOUT_FRACTION * 16**8
