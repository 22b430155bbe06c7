from pathlib import Path

import numpy as np
import pytest

from training.datasets.structures import ImageRecord
from training.retraining.significance import run_paired_t_test


def pair_with_images(differences):
    return [(ImageRecord(Path(f"{index}.png"), 9, 9), difference) for index, difference in enumerate(differences)]


def test_run_paired_t_test_has_false_positive_rate_of_5_percent():
    samples = np.random.default_rng(0).normal(size=(2000, 5))
    results = [run_paired_t_test(pair_with_images(differences)) for differences in samples]
    assert np.mean([result.is_significant for result in results]) == pytest.approx(0.05, abs=0.015)


def test_run_paired_t_test_margin_matches_t_table():
    # The standard error is 1, and the one-sided 95% critical value for 3 degrees of freedom is 2.3534.
    assert run_paired_t_test(pair_with_images([0, 0, 0, 4])).margin == pytest.approx(2.3534, abs=1e-4)


@pytest.mark.parametrize(
    ("differences", "expected_significant"), [([], False), ([1] * 3, False), ([1] * 4, True), ([0] * 4, False)]
)
def test_run_paired_t_test_handles_few_or_constant_differences(differences, expected_significant):
    assert run_paired_t_test(pair_with_images(differences)).is_significant == expected_significant
