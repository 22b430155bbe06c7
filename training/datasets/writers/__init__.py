"""Writing a dataset, with copies of its images, in the layouts that other tools load."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ml_backend.errors import InputError
from ml_backend.utils.progress import ProgressCallback
from training.datasets.splits import TRAIN_SPLIT
from training.datasets.structures import Dataset, ImageRecord
from training.datasets.writers.coco import write_coco
from training.datasets.writers.common import OutputImage, count_ignore_masks, read_image_file
from training.datasets.writers.file_names import FileNameAllocator
from training.datasets.writers.masks import write_masks
from training.datasets.writers.yolo import write_yolo

log = logging.getLogger(__name__)
_LOADABLE_EXTENSIONS = (".jpg", ".png", ".webp", ".bmp", ".tiff")  # by both Pillow and OpenCV


@dataclass(frozen=True)
class DatasetFormat:
    write_labels: Callable[[Path, Iterable[OutputImage], list[str], Counter[str]], None]
    stores_boxes: bool
    stores_metadata: bool
    """Whether the format has attributes, ignore masks and the `exhaustive` flag."""


FORMATS = {
    "coco": DatasetFormat(write_coco, stores_boxes=True, stores_metadata=True),
    "yolo": DatasetFormat(write_yolo, stores_boxes=True, stores_metadata=False),
    "masks": DatasetFormat(write_masks, stores_boxes=False, stores_metadata=False),
}


@dataclass
class WriteSummary:
    image_count: int = 0
    instance_count: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    """Counts of what was skipped or changed while writing, by description."""


def get_format(format_name: str) -> DatasetFormat:
    if not isinstance(format_name, str) or format_name not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}, got {format_name!r}.")
    return FORMATS[format_name]


def write_dataset(
    dataset: Dataset, directory: Path, dataset_format: DatasetFormat, max_pixels: int, report_progress: ProgressCallback
) -> WriteSummary:
    """Write `dataset` to the empty `directory`, and log what was skipped or changed.

    Raises:
        InputError: The format can store no image of the dataset.
    """
    summary = WriteSummary()

    def copy_images() -> Iterator[OutputImage]:
        allocator = FileNameAllocator(summary.notes)
        for index, source_record in enumerate(dataset.images):
            report_progress("Writing", index / len(dataset.images))
            record = _restrict_to_format(source_record, dataset_format, summary.notes)
            if record and (image_file := read_image_file(record, _LOADABLE_EXTENSIONS, max_pixels, summary.notes)):
                content, extension = image_file
                split = record.split or TRAIN_SPLIT
                image = OutputImage(record, split, allocator.allocate_path(split, record.file_name, extension))
                path = directory / "images" / split / image.path
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                summary.image_count += 1
                summary.instance_count += len(record.all_instances)
                yield image

    dataset_format.write_labels(directory, copy_images(), dataset.class_names, summary.notes)
    summary.notes = +summary.notes  # removes zero counts
    notes = [f"{count} {note}" for note, count in summary.notes.items()]
    if not summary.image_count:
        raise InputError(f"The dataset has no image to write{': ' if notes else ''}{'; '.join(notes)}.")
    for note in notes:
        log.warning("%s", note)
    return summary


def _restrict_to_format(image: ImageRecord, dataset_format: DatasetFormat, notes: Counter[str]) -> ImageRecord | None:
    """Return `image` without what the format cannot store, or None if it would be mistaken for background."""
    if image.box_instances and not dataset_format.stores_boxes:
        notes["boxes skipped: `convert --boxes-to-polygons` segments them"] += len(image.box_instances)
        image = replace(image, box_instances=[], exhaustive=False)
    if dataset_format.stores_metadata:
        return image
    if not image.exhaustive and not image.all_instances:
        notes["images skipped: their objects have no shape, so they would be background"] += 1
        return None
    notes["images written without their `exhaustive: false` flag: some objects have no shape"] += not image.exhaustive
    attribute_sets = [image.attributes, *(instance.attributes for instance in image.all_instances)]
    notes["attribute sets dropped: only coco stores them"] += sum(map(bool, attribute_sets))
    notes["ignore masks dropped: the format has none"] += count_ignore_masks(image)
    return image
