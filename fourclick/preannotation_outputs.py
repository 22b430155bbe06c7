"""`fourclick preannotate DIRECTORY` with `--format` or `--overlay`. Call `check_training_package` first."""

import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from fourclick.dataset_conversion import stage_dataset
from ml_backend.errors import InputError
from ml_backend.formats.images import read_image
from ml_backend.formats.visualization import draw_overlay
from ml_backend.settings import Settings
from ml_backend.utils.progress import ProgressCallback
from training.datasets import read_dataset
from training.datasets.files import ImagePathResolver
from training.datasets.writers import get_format
from training.datasets.writers.output_directory import open_output_directory


def write_preannotation_outputs(
    settings: Settings,
    preannotate: Callable[[Path], str],
    image_directory: Path,
    output_path: Path,
    format_name: str | None,
    overlay_directory: Path | None,
    report_progress: ProgressCallback,
) -> str:
    """Lock the output directories, run `preannotate`, and derive them from its COCO file. Return a summary.

    Args:
        preannotate: Writes the COCO file for `image_directory` to the given path, and returns a summary.
        output_path: The COCO file, or with `format_name` the dataset directory.
    """
    for flag, directory in (("--out", output_path if format_name else None), ("--overlay", overlay_directory)):
        if directory and directory.resolve().is_relative_to(image_directory.resolve()):
            raise InputError(f"{flag} must be outside the image directory {image_directory}, got {directory}.")
    with ExitStack() as stack:
        dataset_output = stack.enter_context(open_output_directory(output_path)) if format_name else None
        overlay_output = stack.enter_context(open_output_directory(overlay_directory)) if overlay_directory else None
        coco_path = dataset_output.state_directory / "preannotations.json" if dataset_output else output_path
        summary = preannotate(coco_path).replace(str(coco_path), str(output_path), 1)
        if overlay_output:
            _write_overlays(settings, coco_path, image_directory, overlay_output.staging_directory, report_progress)
        if dataset_output and format_name:
            dataset = read_dataset(coco_path, image_directory, require_masks=False)
            stage_dataset(settings, dataset, dataset_output, get_format(format_name), report_progress)
    return summary


def _write_overlays(
    settings: Settings, coco_path: Path, image_directory: Path, directory: Path, report_progress: ProgressCallback
) -> None:
    document, resolver = json.loads(coco_path.read_bytes()), ImagePathResolver(image_directory)
    polygons_by_image: dict[int, list[shapely.Polygon]] = defaultdict(list)
    for annotation in document["annotations"]:
        rings = (np.reshape(coordinates, (-1, 2)) for coordinates in annotation["segmentation"])
        polygons_by_image[annotation["image_id"]] += map(shapely.Polygon, rings)
    for index, image in enumerate(document["images"]):
        report_progress("Drawing overlays", index / len(document["images"]))
        if image_path := resolver.resolve_path(image["file_name"]):
            pixels = read_image(image_path, settings.fourclick_max_pixels)
            overlay = draw_overlay(pixels, shapely.MultiPolygon(polygons_by_image[image["id"]]), ())
            # The original extension stays in the name, so that a.png and a.jpg get separate overlays.
            path = directory / f"{image['file_name']}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(overlay).save(path, quality=90)
