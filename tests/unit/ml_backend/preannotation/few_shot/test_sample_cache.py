import os

import numpy as np
import pytest

from ml_backend.preannotation.few_shot.sample_cache import SampleCache
from ml_backend.preannotation.few_shot.samples import Samples

SAMPLES = Samples(
    np.ones((9, 4), np.float16), np.ones((9, 6)), np.ones((5, 3)), np.ones(5), np.arange(5), np.ones((5, 4))
)


@pytest.mark.parametrize(
    ("row_limits", "expected_row_counts"), [((4, 2), (4, 2)), ((100, 100), (9, 5)), ((0, 5), (0, 5))]
)
def test_read_samples_returns_first_rows(tmp_path, row_limits, expected_row_counts):
    cache = SampleCache(tmp_path)
    cache.write_samples("key", SAMPLES)
    samples = cache.read_samples("key", *row_limits)
    assert (len(samples.cell_features), len(samples.descriptors)) == expected_row_counts


def test_read_samples_returns_entry_without_rows(tmp_path):
    cache = SampleCache(tmp_path)
    cache.write_samples("key", SAMPLES.select_rows(slice(0), slice(0)))
    assert cache.read_samples("key", 5, 5).descriptors.shape == (0, 3)


def test_read_samples_treats_truncated_file_as_missing(tmp_path):
    cache = SampleCache(tmp_path)
    cache.write_samples("key", SAMPLES)
    (path,) = tmp_path.iterdir()
    os.truncate(path, path.stat().st_size - 1)
    assert cache.read_samples("key", 5, 5) is None


def test_evict_entries_keeps_recently_read_entry(tmp_path):
    cache = SampleCache(tmp_path)
    for key in "abc":
        cache.write_samples(key, SAMPLES)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    cache.read_samples("a", 1, 1)
    cache.evict_entries(1)
    assert [key for key in "abc" if cache.read_samples(key, 1, 1)] == ["a"]
