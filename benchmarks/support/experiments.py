"""Dataset splits and result caching for resumable benchmarks."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_backend.utils.files import write_atomic
from training.datasets import read_dataset
from training.datasets.splits import TEST_SPLIT, exclude_test_images, select_test_images
from training.datasets.structures import ImageRecord


def load_or_compute_json(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the JSON value at `path`. If the file is missing, call `compute` and store its result first."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, json.dumps(compute()).encode())
    return json.loads(path.read_bytes())


def load_splits(
    directory: Path, validation: bool = False, require_masks: bool = True
) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Return the training and test images. With `validation`, every fifth training image replaces the test split."""
    image_records = read_dataset(directory, require_masks=require_masks).images
    training_images = exclude_test_images(image_records)
    if validation:
        return [record for index, record in enumerate(training_images) if index % 5 != 2], [
            replace(record, split=TEST_SPLIT) for record in training_images[2::5]
        ]
    return training_images, select_test_images(image_records)
