from dataclasses import replace
from pathlib import Path

import pytest

from ml_backend.errors import InputError
from training.datasets.splits import (
    ensure_holdout,
    exclude_test_images,
    is_holdout_group,
    parse_split_name,
    select_evaluation_split,
    select_test_images,
    select_training_images,
    split_train_validation,
)
from training.datasets.structures import ImageRecord, Instance


def build_images(count, split=None, is_labeled=True):
    instances = [Instance("Cat", {})] if is_labeled else []
    return [
        ImageRecord(Path(f"{split}-{is_labeled}-{index}.png"), 1, 1, split, instances=instances)
        for index in range(count)
    ]


def test_select_and_exclude_test_images_partition_dataset():
    test_images = build_images(2, "test")
    other_images = build_images(1) + build_images(1, "train") + build_images(1, "val")
    assert select_test_images(test_images + other_images) == test_images
    assert exclude_test_images(test_images + other_images) == other_images


@pytest.mark.parametrize(("labeled_count", "expected_validation_count"), [(2, 1), (19, 1), (20, 2), (900, 80)])
def test_split_train_validation_takes_labeled_images_with_lowest_hashes(labeled_count, expected_validation_count):
    labeled_images = build_images(labeled_count)
    _, validation_images = split_train_validation(labeled_images + build_images(30, is_labeled=False))
    expected_images = sorted(labeled_images, key=lambda image: image.filename_hash)[:expected_validation_count]
    assert validation_images == expected_images


def test_split_train_validation_uses_each_non_test_image_once():
    images = build_images(25) + build_images(3, is_labeled=False)
    training_images, validation_images = split_train_validation(images + build_images(10, "test"))
    paths = [image.path for image in training_images + validation_images]
    assert sorted(paths) == sorted(image.path for image in images)


def test_split_train_validation_is_independent_of_input_order():
    images = build_images(25)
    assert split_train_validation(images) == split_train_validation(images[::-1])


def test_split_train_validation_requires_two_labeled_images():
    with pytest.raises(InputError, match=r"at least 2 .* found 1"):
        split_train_validation(build_images(1) + build_images(5, "test") + build_images(5, is_labeled=False))


@pytest.mark.parametrize(
    ("group_hash", "expected_holdout"), [("00000000", True), ("3fffffffff", True), ("40000000", False)]
)
def test_is_holdout_group_selects_lowest_quarter_of_hashes(group_hash, expected_holdout):
    assert is_holdout_group(group_hash) == expected_holdout


@pytest.mark.parametrize(
    ("name", "expected_split"),
    [("instances_val2017", "val"), ("Valid", "val"), ("Train", "train"), ("contest", None), ("train_test", None)],
)
def test_parse_split_name_matches_whole_words(name, expected_split):
    assert parse_split_name(name) == expected_split


def test_split_train_validation_uses_declared_validation_split():
    images = build_images(5, "train") + build_images(90, "val") + build_images(2, "val", is_labeled=False)
    training_images, validation_images = split_train_validation(images)
    assert [image.split for image in training_images] == ["train"] * 5
    assert [image.split for image in validation_images] == ["val"] * 80


@pytest.mark.parametrize("group_count", [2, 3, 20, 60])
def test_split_train_validation_keeps_groups_together(group_count):
    images = build_images(60) + build_images(20, is_labeled=False)
    for index, image in enumerate(images):
        image.group = str(index % group_count)
    training_images, validation_images = split_train_validation(images)
    assert len(validation_images) >= 6
    assert {image.group for image in training_images}.isdisjoint(image.group for image in validation_images)


def test_split_train_validation_splits_single_group():
    images = [replace(image, group="video") for image in build_images(20)]
    assert [len(subset) for subset in split_train_validation(images)] == [18, 2]


@pytest.mark.parametrize(
    ("splits", "expected_training_splits", "expected_evaluation_split"),
    [
        (["train", "val", "test"], ["train"], "test"),
        (["train", "val"], ["train"], "val"),
        (["val"], ["val"], "val"),
        ([None], [None], None),
    ],
)
def test_split_selection_respects_declared_splits(splits, expected_training_splits, expected_evaluation_split):
    images = [image for split in splits for image in build_images(1, split)]
    assert [image.split for image in select_training_images(images)] == expected_training_splits
    assert select_evaluation_split(images) == expected_evaluation_split


@pytest.mark.parametrize(
    ("splits", "expected_splits"),
    [
        (["train", "val", "test"], ["train", "val", "test"]),
        (["train", "val", "train"], ["train", "test", "train"]),
        (["train", "train", "train"], ["test", "train", "train"]),
    ],
)
def test_ensure_holdout(splits, expected_splits):
    groups = ["00000000", "80000000", "ffffffff"]
    images = [ImageRecord(Path(group), 4, 4, split, group=group) for split, group in zip(splits, groups, strict=True)]
    assert [image.split for image in ensure_holdout(images)] == expected_splits
