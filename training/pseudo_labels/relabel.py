"""Pseudo-labels for coarse annotations: a teacher segments each instance again."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from filelock import FileLock

from ml_backend.engines.base import Engine
from ml_backend.utils.files import write_atomic
from ml_backend.utils.progress import ProgressCallback
from training.datasets.structures import ImageRecord, Instance
from training.pseudo_labels.crop_ensemble import CropEnsembleTeacher
from training.pseudo_labels.masks import DISCOVERED_LABEL, ignore_boundary_band
from training.pseudo_labels.sam_large import SamLargeTeacher

TEACHERS: dict[str, type[SamLargeTeacher | CropEnsembleTeacher]] = {
    "large": SamLargeTeacher,
    "crops": CropEnsembleTeacher,
}
_CACHED_FIELDS = ("label", "rle", "ignore", "model_labelled", "accepted")
_MIN_RELABEL_AREA = 600  # the teacher's mask resolution is too low for smaller instances
_MIN_INSTANCE_AREA = 150


def relabel_images(
    image_records: list[ImageRecord],
    engine: Engine,
    cache_directory: Path,
    max_images: int,
    report_progress: ProgressCallback,
    teacher_name: str = "large",
) -> list[ImageRecord]:
    """Return `image_records` with pseudo-labels and sampling weights for the segmenter.

    The teacher runs on the `max_images` images that gain most. In the other images, a band along
    each boundary is ignored. Results are cached per image in `cache_directory`, so an interrupted run resumes.
    """
    report_progress("Selecting images to relabel", 0)
    cache_directory.mkdir(parents=True, exist_ok=True)
    selected_records = _sort_by_priority(image_records, teacher_name)[:max_images]
    prefix = "" if teacher_name == "large" else f"{teacher_name}-"
    cache_paths = {
        record.path: cache_directory / f"{prefix}{_compute_cache_key(record)}.json" for record in selected_records
    }
    with FileLock(cache_directory / "lock"):  # under torchrun, one process relabels and the others wait
        uncached_records = [record for record in selected_records if not cache_paths[record.path].exists()]
        if uncached_records:
            report_progress("Loading the teacher", 0)
            teacher = TEACHERS[teacher_name](engine)
            for index, record in enumerate(uncached_records):
                report_progress("Relabeling", index / len(uncached_records))
                instances = teacher.predict_instances(record, _filter_large_instances(record))
                write_atomic(cache_paths[record.path], json.dumps(serialize_instances(instances)).encode())

    relabeled_records = []
    for index, record in enumerate(image_records):
        report_progress("Computing sampling weights", index / len(image_records))
        instances = [
            instance for instance in record.instances if _MIN_INSTANCE_AREA <= instance.area < _MIN_RELABEL_AREA
        ]
        if record.path in cache_paths:
            instances += deserialize_instances(json.loads(cache_paths[record.path].read_text()))
        else:
            instances += map(ignore_boundary_band, _filter_large_instances(record))
        instances = [replace(instance, sampling_weight=_compute_sampling_weight(instance)) for instance in instances]
        relabeled_records.append(replace(record, instances=instances))
    return relabeled_records


def serialize_instances(instances: list[Instance]) -> list[dict[str, Any]]:
    """Return the masks, labels and provenance of `instances` as JSON values."""
    return [{name: getattr(instance, name) for name in _CACHED_FIELDS} for instance in instances]


def deserialize_instances(entries: list[dict[str, Any]]) -> list[Instance]:
    return [Instance(**{name: entry[name] for name in _CACHED_FIELDS}) for entry in entries]


def _filter_large_instances(record: ImageRecord) -> list[Instance]:
    return [instance for instance in record.instances if instance.area >= _MIN_RELABEL_AREA]


def _sort_by_priority(image_records: list[ImageRecord], teacher_name: str) -> list[ImageRecord]:
    """Sort by the gain per teacher time: Large's time is per image, and the crop ensemble's is per instance."""

    def compute_priority(record: ImageRecord) -> float:
        instances = _filter_large_instances(record)
        if teacher_name == "large":
            return sum(min(instance.area, 20_000) ** 0.5 for instance in instances)
        return sum(map(_compute_shape_weight, instances)) / (len(instances) + 0.5)

    return sorted(image_records, key=compute_priority, reverse=True)


def _compute_cache_key(record: ImageRecord) -> str:
    """Hash the image file and its annotations."""
    annotations = [(instance.label, instance.rle["counts"]) for instance in record.instances]
    return hashlib.sha256(record.path.read_bytes() + repr(annotations).encode()).hexdigest()[:16]


def _compute_sampling_weight(instance: Instance) -> float:
    """Prefer the teacher's masks, especially large ones with complex boundaries."""
    if not instance.model_labelled:
        return 0.4 if instance.ignore else 0.25
    return _compute_shape_weight(instance) / (2 if instance.label == DISCOVERED_LABEL else 1)


def _compute_shape_weight(instance: Instance) -> float:
    contours, _ = cv2.findContours(instance.decode_mask().view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    relative_perimeter = sum(map(len, contours)) / (4 * instance.area**0.5)  # 1 for a square
    return min(instance.area / 3000, 4) ** 0.4 * min(relative_perimeter, 2)
