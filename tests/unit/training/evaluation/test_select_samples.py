from pathlib import Path

import numpy as np
import pytest

from ml_backend.polygons.rasterize import encode_rle
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.evaluator import select_samples


@pytest.mark.parametrize(
    ("dataset_splits", "requested_split", "expected_splits"),
    [
        (["train", "val", "test"], None, ["test"]),
        (["train", "val"], None, ["val"]),
        (["train", None], None, ["train", None]),
        (["train", "val", "test"], "validation", ["val"]),
        (["train", "val", "test"], "all", ["train", "val", "test"]),
    ],
)
def test_select_samples_respects_splits(dataset_splits, requested_split, expected_splits):
    instances = [Instance("Cat", encode_rle(np.ones((4, 4), bool)))]
    records = [ImageRecord(Path(f"{split}.png"), 4, 4, split=split, instances=instances) for split in dataset_splits]
    samples = select_samples(records, 0, 1, requested_split)
    assert [sample.image_record.split for sample in samples] == expected_splits
