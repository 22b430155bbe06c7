import resource
from dataclasses import dataclass

import numpy as np
import pytest

from training.core.feature_cache import FeatureCache

PIXELS = np.zeros((64, 64, 3), np.uint8)


@dataclass
class Sample:
    pixels: np.ndarray
    index: int


def test_add_replaces_oldest_sample_at_capacity(tmp_path):
    cache = FeatureCache(Sample, tmp_path, None, 2)
    for index in range(3):
        cache.add(Sample(PIXELS, index))
    assert [cache[index].sample.index for index in range(len(cache))] == [2, 1]


def test_add_names_file_and_keeps_old_sample_when_write_fails(tmp_path):
    cache = FeatureCache(Sample, tmp_path, None, 1)
    cache.add(Sample(PIXELS, 1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            cache.add(Sample(PIXELS, 2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [str(path) for path in tmp_path.iterdir()] == [caught.value.filename]
    assert cache[0].sample.index == 1
