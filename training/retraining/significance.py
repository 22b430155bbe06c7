"""The segmenter gate's significance test. A group of correlated images is one observation, whatever its size."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import stats

from training.datasets.structures import ImageRecord

MIN_GROUPS = 4
MAX_HOLDOUT_IMAGES = 100
CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class TTestResult:
    mean: float
    margin: float
    """The distance from `mean` to its one-sided 95% lower confidence bound."""

    @property
    def is_significant(self) -> bool:
        return self.mean > self.margin


def get_group_key(image_record: ImageRecord) -> str:
    return image_record.group or str(image_record.path)


def count_groups(image_records: list[ImageRecord]) -> int:
    return len(set(map(get_group_key, image_records)))


def select_holdout_images(image_records: list[ImageRecord]) -> list[ImageRecord]:
    """Deterministically select up to MAX_HOLDOUT_IMAGES images, round-robin over the groups."""
    group_sizes: Counter[str] = Counter()
    ranked_records = []
    for record in sorted(image_records, key=lambda record: record.filename_hash):
        group_sizes[get_group_key(record)] += 1
        ranked_records.append((group_sizes[get_group_key(record)], record))
    return [record for _, record in sorted(ranked_records, key=lambda pair: pair[0])[:MAX_HOLDOUT_IMAGES]]


def run_paired_t_test(differences: list[tuple[ImageRecord, float]]) -> TTestResult:
    """Test whether the mean of the per-group mean differences is positive. Needs MIN_GROUPS groups to succeed."""
    differences_by_group = defaultdict(list)
    for record, difference in differences:
        differences_by_group[get_group_key(record)].append(difference)
    group_means = np.array([np.mean(values) for values in differences_by_group.values()])
    if len(group_means) < MIN_GROUPS:
        return TTestResult(float(group_means.mean()) if len(group_means) else 0, np.inf)
    critical_value = stats.t.ppf(CONFIDENCE_LEVEL, df=len(group_means) - 1)
    standard_error = group_means.std(ddof=1) / len(group_means) ** 0.5
    return TTestResult(float(group_means.mean()), float(critical_value * standard_error))
