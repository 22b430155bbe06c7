"""Implementation of `fourclick preannotate`, for a directory of images or a Label Studio project."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from fourclick.model_selection import select_classes
from fourclick.preannotation_cache import CocoEntry, PreannotationCache, open_preannotation_cache
from ml_backend.errors import FourclickError, InputError
from ml_backend.formats.coco import open_coco_writer, validate_output_path
from ml_backend.formats.images import IMAGE_EXTENSIONS
from ml_backend.label_studio.batch_preannotation import BatchPreannotator, BatchStats, OutputOptions
from ml_backend.preannotation.executor import (
    BatchExecutor,
    ImageRequest,
    WorkerConfig,
    map_ordered,
    open_thread_executor,
)
from ml_backend.preannotation.ray_executor import open_ray_executor
from ml_backend.settings import MEGABYTE, Settings
from ml_backend.utils.progress import ProgressCallback

log = logging.getLogger(__name__)
COCO_DESCRIPTION = "Model-labelled pre-annotations"
_ImageItem = tuple[Path, str, CocoEntry | None]
"""An image's path, its cache key and its cached result."""


def _open_executor(worker_config: WorkerConfig, ray_address: str | None) -> AbstractContextManager[BatchExecutor]:
    return open_ray_executor(worker_config, ray_address) if ray_address else open_thread_executor(worker_config)


def preannotate_directory(
    settings: Settings,
    directory: Path,
    output_path: Path,
    worker_config: WorkerConfig,
    class_names: str | None,
    ray_address: str | None,
    report_progress: ProgressCallback,
) -> str:
    """Write a COCO file for the images below `directory`, and return a summary. `class_names` is comma-separated."""
    image_paths = _list_image_files(directory)
    # In a COCO directory, `file_name` is relative to `images/`.
    is_coco_layout = all(path.is_relative_to(directory / "images") for path in image_paths)
    image_root = directory / "images" if is_coco_layout else directory
    classes = select_classes(worker_config.model, class_names)
    max_megabytes = settings.fourclick_max_download_mb
    validate_output_path(output_path)

    def iter_requests(cache: PreannotationCache) -> Iterator[tuple[_ImageItem, list[ImageRequest] | FourclickError]]:
        for path in image_paths:
            try:
                if path.stat().st_size > max_megabytes * MEGABYTE:
                    raise InputError(f"The file is larger than {max_megabytes:g} MB (FOURCLICK_MAX_DOWNLOAD_MB).")
                request = ImageRequest(path.read_bytes(), classes)
            except (InputError, OSError) as error:
                yield (path, "", None), error if isinstance(error, InputError) else InputError(f"{error.strerror}.")
                continue
            cache_key = cache.compute_key(request)
            entry = cache.read_entry(cache_key)
            yield (path, cache_key, entry), [] if entry else [request]

    with (
        open_preannotation_cache(output_path, worker_config) as cache,
        open_coco_writer(output_path, COCO_DESCRIPTION, classes) as writer,
        _open_executor(worker_config, ray_address) as executor,
    ):
        results = map_ordered(executor, iter_requests(cache))
        for done_count, ((path, cache_key, entry), result) in enumerate(results, 1):
            if isinstance(result, FourclickError):
                log.warning("Skipping %s: %s", path, result)
            else:
                if entry is None:
                    entry = result[0].to_coco_entry()
                    if not result[0].skipped_classes:
                        cache.write_entry(cache_key, entry)
                image_fields, annotations = entry
                writer.add_image(image_fields | {"file_name": path.relative_to(image_root).as_posix()}, annotations)
            report_progress("Pre-annotating", done_count / len(image_paths))
        if not writer.images:
            raise InputError(f"No image in {directory} could be read.")
    summary = f"{output_path} has {writer.annotation_count} objects in {len(writer.images)} images."
    if failed_count := len(image_paths) - len(writer.images):
        summary += f" {failed_count} could not be read."
    return summary


def _list_image_files(directory: Path) -> list[Path]:
    """List the image files below `directory` recursively, except hidden ones, in sorted order."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    image_paths = [
        path
        for path in sorted(directory.rglob("*"))
        if path.suffix.lower() in IMAGE_EXTENSIONS
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and not path.is_dir()
    ]
    if not image_paths:
        raise InputError(f"{directory} has no image. Supported file extensions: {' '.join(IMAGE_EXTENSIONS)}")
    return image_paths


def preannotate_project(
    settings: Settings,
    project_id: int,
    output_path: Path | None,
    worker_config: WorkerConfig,
    create_annotations: bool,
    ray_address: str | None,
    report_progress: ProgressCallback,
) -> str:
    """Upload predictions for a project's tasks, optionally also write a COCO file, and return a summary."""
    preannotator = BatchPreannotator(settings, project_id, worker_config.model)
    if output_path:
        validate_output_path(output_path)
    if not preannotator.output_image_tags:
        cause = f"Project {project_id} has no polygon tool. `fourclick connect --project {project_id}` adds one."
        if create_annotations or not output_path:
            raise InputError(f"{cause} To write only a COCO file, pass --out without --as-annotations.")
        log.warning("%s Only the COCO file is written.", cause)
    if warning := preannotator.class_assignment.format_warning():
        log.warning("%s", warning)

    with ExitStack() as stack:
        writer = None
        if output_path:
            writer = stack.enter_context(open_coco_writer(output_path, COCO_DESCRIPTION, preannotator.classes))
        stats = preannotator.run(
            preannotator.task_query.iter_tasks(),
            preannotator.task_query.count_tasks(),
            stack.enter_context(_open_executor(worker_config, ray_address)),
            OutputOptions(writer, create_annotations),
            report_progress,
        )
        processed_any_task = stats != BatchStats() or (writer and writer.images)
        if not processed_any_task and not preannotator.class_assignment.supported_classes:
            raise InputError("No task has boxes to segment, and no detector supports any of the project's classes.")

    version = worker_config.model.version
    summary = f"{stats.written_count} tasks got a prediction of {version}, and {stats.skipped_count} already had one."
    if create_annotations:
        summary += f" {stats.annotated_count} annotations were added."
    if stats.failed_count:
        summary += f" {stats.failed_count} tasks failed."
    if writer:
        summary += f" {output_path} has {writer.annotation_count} objects."
    return summary
