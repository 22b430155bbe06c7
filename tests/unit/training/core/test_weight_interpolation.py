from pathlib import Path

import pytest

from training.core.weight_interpolation import compute_interpolation_weight
from training.datasets.structures import ImageRecord, Instance


@pytest.mark.parametrize(("edited_count", "accepted_count", "expected_weight"), [(3, 9, 0.5), (3, 0, 1), (0, 9, 1)])
def test_compute_interpolation_weight_follows_edited_fraction(edited_count, accepted_count, expected_weight):
    instances = [Instance("disc", {})] * edited_count + [Instance("disc", {}, accepted=True)] * accepted_count
    assert compute_interpolation_weight([ImageRecord(Path("a.png"), 9, 9, instances=instances)]) == expected_weight
