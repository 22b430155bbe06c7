import numpy as np
import pytest

from training.augmentation.label_maps import OBJECT_BIT, truncate_instance


@pytest.mark.parametrize("seed", range(5))
def test_truncate_instance_removes_minority_of_object(seed):
    label_map = np.pad(np.full((40, 60), OBJECT_BIT, np.uint8), 5)
    truncated = truncate_instance(label_map, np.random.default_rng(seed))
    assert (truncated <= label_map).all()
    assert 0.6 <= truncated.sum() / label_map.sum() <= 0.91
