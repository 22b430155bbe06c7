"""Implementation of `fourclick convert` and `fourclick export --format`. Call `check_training_package` first."""

import logging
from dataclasses import replace
from pathlib import Path

from fourclick.model_selection import select_model
from ml_backend.errors import InputError
from ml_backend.formats.images import read_image
from ml_backend.inference.pipeline import SegmentationPipeline, load_pipeline
from ml_backend.label_studio.schemas import ProjectInfo
from ml_backend.polygons.rasterize import shape_to_rle
from ml_backend.settings import Settings
from ml_backend.structures.image import InputImage
from ml_backend.utils.progress import ProgressCallback
from training.datasets import read_dataset
from training.datasets.project_export import export_project
from training.datasets.structures import Dataset, ImageRecord, Instance
from training.datasets.writers import DatasetFormat, WriteSummary, write_dataset
from training.datasets.writers.output_directory import OutputDirectory, open_output_directory

log = logging.getLogger(__name__)


def export_project_as(
    settings: Settings,
    project_info: ProjectInfo,
    output_directory: Path,
    dataset_format: DatasetFormat,
    group_field: str | None,
    report_progress: ProgressCallback,
) -> WriteSummary:
    """Update the default export, which is kept in the output's state directory as a cache, and convert it."""
    with open_output_directory(output_directory) as output:
        cache_directory = output.state_directory / "export"
        if not export_project(settings, project_info, cache_directory, group_field, report_progress).image_count:
            raise InputError(f"Project {project_info.id} has no finished task with a readable image.")
        dataset = read_dataset(cache_directory / "annotations.json", require_masks=False)
        return stage_dataset(settings, dataset, output, dataset_format, report_progress)


def convert_dataset(
    settings: Settings,
    dataset: Dataset,
    output_directory: Path,
    dataset_format: DatasetFormat,
    report_progress: ProgressCallback,
    *,
    boxes_to_polygons: bool = False,
    model_directory: Path | None = None,
) -> WriteSummary:
    """Write `dataset` to `output_directory`. With `boxes_to_polygons`, the model first segments each box."""
    resolved_directory = output_directory.resolve()
    if any(image.path.resolve().is_relative_to(resolved_directory) for image in dataset.images):
        raise InputError(f"{output_directory} contains the dataset's images. Choose another output directory.")
    with open_output_directory(output_directory) as output:
        if boxes_to_polygons:
            dataset = _segment_dataset_boxes(settings, dataset, model_directory, report_progress)
        return stage_dataset(settings, dataset, output, dataset_format, report_progress)


def stage_dataset(
    settings: Settings,
    dataset: Dataset,
    output: OutputDirectory,
    dataset_format: DatasetFormat,
    report_progress: ProgressCallback,
) -> WriteSummary:
    for cache_path in output.path.glob("labels/**/*.cache"):
        log.warning("Delete %s: Ultralytics compares only file sizes, and may reuse the old labels in it.", cache_path)
    max_pixels = settings.fourclick_max_pixels
    return write_dataset(dataset, output.staging_directory, dataset_format, max_pixels, report_progress)


def _segment_dataset_boxes(
    settings: Settings, dataset: Dataset, model_directory: Path | None, report_progress: ProgressCallback
) -> Dataset:
    report_progress("Loading the model", 0)
    pipeline = load_pipeline(settings, select_model(settings, model_directory, None).directory)
    images = []
    for index, image in enumerate(dataset.images):
        report_progress("Segmenting boxes", index / len(dataset.images))
        try:
            images.append(_segment_image_boxes(settings, pipeline, image) if image.box_instances else image)
        except InputError as error:
            log.warning("The boxes of %s are not segmented: %s", image.path, error)
            images.append(image)
    if remaining_count := sum(len(image.box_instances) for image in images):
        log.warning("%d boxes remain boxes: the model produced no polygon", remaining_count)
    return replace(dataset, images=images, declared_classes=dataset.class_names)


def _segment_image_boxes(settings: Settings, pipeline: SegmentationPipeline, image: ImageRecord) -> ImageRecord:
    """Return a copy of `image` in which each box is a model-labelled polygon, unless that polygon is empty."""
    input_image = InputImage(image.path, read_image(image.path, settings.fourclick_max_pixels))
    result = replace(image, instances=list(image.instances), box_instances=[])
    for box in image.box_instances:
        shape = pipeline.batch_pipeline.segment(input_image, (box.box,), settings.polygon_options).shape
        rle = shape_to_rle(shape, image.width, image.height)
        instance = Instance(
            box.label, rle, shape=shape, attributes=box.attributes, score=box.score, model_labelled=True, accepted=True
        )
        if instance.area:
            result.instances.append(instance)
        else:
            result.box_instances.append(box)
    return result
