"""Dataset loading."""

import logging
from pathlib import Path

from ml_backend.errors import InputError
from training.datasets.files import extract_archive
from training.datasets.layouts import read_directory, read_file
from training.datasets.structures import Dataset

log = logging.getLogger(__name__)


def read_dataset(path: Path, image_directory: Path | None = None, require_masks: bool = True) -> Dataset:
    """Read a dataset in any supported format, and log what was skipped or changed.

    Args:
        path: An annotation file, a directory or a zip archive.
        image_directory: The location of the images, if they are not next to the annotations.
        require_masks: Whether to reject a dataset without any polygon or mask.

    Raises:
        InputError: The dataset is missing, is malformed or has no valid instance.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if image_directory and not image_directory.is_dir():
        raise InputError(f"The image directory {image_directory} does not exist.")
    source = extract_archive(path) if path.suffix.lower() == ".zip" and path.is_file() else path
    try:
        dataset = read_directory(source, image_directory) if source.is_dir() else read_file(source, image_directory)
    except InputError as error:
        if source == path:
            raise
        raise InputError(str(error).replace(str(source), str(path))) from error  # name the archive, not the cache
    box_count = sum(len(image.box_instances) for image in dataset.images)
    notes = [f"{count} {note}" for note, count in dataset.notes.items()]
    if not any(image.instances or not require_masks for image in dataset.images):
        details = f": {'; '.join(notes)}" if notes else ""
        if box_count:
            raise InputError(
                f"{path} has only boxes ({box_count}), and polygons or masks are needed{details}. "
                "`fourclick convert --boxes-to-polygons` outlines them."
            )
        hint = " Specify the image directory with --images." if any("not found" in note for note in notes) else ""
        raise InputError(f"{path} has no usable object{details}.{hint}")
    for note in notes:
        log.warning("%s", note)
    if box_count and require_masks:
        log.warning("%d objects have only a box: only the detector uses them", box_count)
    return dataset
