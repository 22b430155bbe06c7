"""Pre-annotation of a project's tasks through the Label Studio API.

Predictions are never deleted: an editor that has one open could no longer submit its annotation.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from ml_backend.errors import FourclickError, InputError, TransientUpstreamError
from ml_backend.formats.coco import CocoWriter
from ml_backend.label_studio.client.image_loader import ImageLoader, get_file_name
from ml_backend.label_studio.client.predictions import save_prediction
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import TaskQuery, fetch_project
from ml_backend.label_studio.converters.box_source import list_classification_items, merge_with_box_source
from ml_backend.label_studio.converters.predictions import (
    INCOMPLETE_SUFFIX,
    QUEUE_VERSIONS,
    QUEUED_VERSION,
    TaskImage,
    build_image_request,
    compute_prediction_score,
    find_box_source,
    list_fourclick_predictions,
    list_task_images,
    parse_stored_prediction,
    select_reviewed_annotation,
    to_result_items,
)
from ml_backend.label_studio.labeling_config import collect_class_aliases, parse_labeling_config
from ml_backend.label_studio.schemas import ResultItem, ResultSet, Task
from ml_backend.modeling.checkpoint import ModelBundle
from ml_backend.preannotation.detector_router import assign_classes
from ml_backend.preannotation.executor import BatchExecutor, ImageRequest, map_ordered
from ml_backend.preannotation.instances import ImagePrediction
from ml_backend.settings import Settings
from ml_backend.utils.progress import ProgressCallback

log = logging.getLogger(__name__)
UPLOAD_BATCH_SIZE = 16


@dataclass(frozen=True)
class OutputOptions:
    """Outputs in addition to new predictions.

    Attributes:
        coco_writer: Also write each result to this COCO file.
        create_annotations: Also add each result to its task as a new annotation.
        overwrite: Update a prediction of an earlier model version, so that predictions do not accumulate.
        upload_batch_size: The number of tasks that are checked for concurrent changes in one request.
    """

    coco_writer: CocoWriter | None = None
    create_annotations: bool = False
    overwrite: bool = False
    upload_batch_size: int = UPLOAD_BATCH_SIZE


@dataclass
class BatchStats:
    """Task counts of one run.

    Attributes:
        written_count: Tasks that received a prediction.
        annotated_count: Tasks that received an annotation.
        skipped_count: Tasks that already had a prediction of this model version.
        failed_count: Tasks that failed, as with an unreadable image or a rejected prediction.
        transient_failure_count: The failed tasks for which a retry may succeed.
        incomplete_count: Tasks whose prediction lacks classes because a detector's download failed.
    """

    written_count: int = 0
    annotated_count: int = 0
    skipped_count: int = 0
    failed_count: int = 0
    transient_failure_count: int = 0
    incomplete_count: int = 0

    def add_failure(self, task: Task, error: FourclickError) -> None:
        self.failed_count += 1
        self.transient_failure_count += isinstance(error, TransientUpstreamError)
        log.warning("Skipping task %s: %s", task.id, error)


@dataclass
class _WorkItem:
    """A task, its images (none if the task needs no output), and one prediction for each image."""

    task: Task
    task_images: list[TaskImage] = field(default_factory=list)
    image_predictions: list[ImagePrediction] = field(default_factory=list)

    @property
    def is_incomplete(self) -> bool:
        return any(prediction.skipped_classes for prediction in self.image_predictions)


class BatchPreannotator:
    def __init__(self, settings: Settings, project_id: int, model: ModelBundle) -> None:
        self.client = LabelStudioClient(settings)
        self.project_info = fetch_project(self.client, project_id)
        self.task_query = TaskQuery(self.client, project_id)
        self.image_tags = parse_labeling_config(self.project_info.label_config)
        self.output_image_tags = {name: tag for name, tag in self.image_tags.items() if tag.has_output}
        self.classes = collect_class_aliases(self.image_tags)
        self.class_assignment = assign_classes(model, self.classes)
        self._image_loader = ImageLoader(settings, batch_mode=True)
        self._model_version = model.version
        self._incomplete_version = model.version + INCOMPLETE_SUFFIX
        self._is_detector_missing = False

    def get_current_prediction(self, task: Task) -> ResultSet | None:
        """Return the task's prediction of this model version, if it has one."""
        predictions = list_fourclick_predictions(task)
        return next((prediction for prediction in predictions if prediction.model_version == self._model_version), None)

    def can_preannotate(self, task: Task) -> bool:
        """Boxes are segmented on any task. A detector runs only on tasks without a completed annotation."""
        return find_box_source(task) is not None or (
            bool(self.class_assignment.supported_classes) and not task.completed_annotations
        )

    def run(
        self,
        tasks: Iterable[Task],
        estimated_task_count: int,
        executor: BatchExecutor,
        options: OutputOptions,
        report_progress: ProgressCallback,
    ) -> BatchStats:
        stats = BatchStats()

        def iter_completed_items() -> Iterator[_WorkItem]:
            results = map_ordered(executor, (self._prepare_task(task, options) for task in tasks))
            for done_count, (item, result) in enumerate(results, 1):
                report_progress("Pre-annotating", done_count / max(estimated_task_count, done_count))
                stats.skipped_count += self.get_current_prediction(item.task) is not None
                if isinstance(result, FourclickError):
                    stats.add_failure(item.task, result)
                elif item.task_images:
                    item.image_predictions = item.image_predictions or result
                    self._is_detector_missing |= item.is_incomplete
                    stats.incomplete_count += item.is_incomplete
                    yield item

        completed_items = iter_completed_items()
        while batch := list(islice(completed_items, options.upload_batch_size)):
            self._write_outputs(batch, options, stats)
        if stats.failed_count:
            # Raises if the images failed because Label Studio itself is unavailable.
            fetch_project(self.client, self.project_info.id)
        return stats

    def _prepare_task(
        self, task: Task, options: OutputOptions
    ) -> tuple[_WorkItem, list[ImageRequest] | FourclickError]:
        """Download the task's images, unless it needs no output or its stored prediction is sufficient."""
        item = _WorkItem(task)
        current_prediction = self.get_current_prediction(task)
        has_extra_outputs = options.coco_writer is not None or options.create_annotations
        if not (has_extra_outputs if current_prediction else self.can_preannotate(task)):
            return item, []
        # While the download still fails, inference would only reproduce the incomplete prediction.
        if self._is_detector_missing and not has_extra_outputs and self._incomplete_version in _collect_versions(task):
            return item, []
        try:
            item.task_images = list_task_images(task, self.output_image_tags or self.image_tags)
            if current_prediction:
                stored = [parse_stored_prediction(task_image, current_prediction) for task_image in item.task_images]
                # Only the COCO file needs geometry. An annotation is a copy of the stored result items.
                if all(stored) or options.coco_writer is None:
                    item.image_predictions = list(filter(None, stored))
                    return item, []
            box_source = find_box_source(task)
            return item, [
                build_image_request(task_image, self._image_loader.download_image(task_image.url, task.id), box_source)
                for task_image in item.task_images
            ]
        except FourclickError as error:
            return item, error

    def _write_outputs(self, items: list[_WorkItem], options: OutputOptions, stats: BatchStats) -> None:
        # Annotators or another run may have changed or deleted tasks during inference.
        reloaded_tasks = {task.id: task for task in self.task_query.reload_tasks([item.task for item in items])}
        for item in items:
            task = reloaded_tasks.get(item.task.id)
            if task is None:
                continue
            current_prediction = self.get_current_prediction(task)
            score = current_prediction.score if current_prediction else compute_prediction_score(item.image_predictions)
            if options.coco_writer:
                for task_image, image_prediction in zip(item.task_images, item.image_predictions, strict=True):
                    image_fields = {"file_name": get_file_name(task_image.url), "task": task.id, "score": score}
                    image_prediction.write_coco(options.coco_writer, image_fields)
            if not self.output_image_tags or not self.can_preannotate(task):
                continue
            result = current_prediction.result if current_prediction else self._build_result(item)
            version = self._incomplete_version if item.is_incomplete else self._model_version
            # A version that appeared during inference is from a concurrent detector update, so it is newer.
            is_superseded = options.overwrite and bool(_collect_versions(task) - _collect_versions(item.task))
            if not (current_prediction or is_superseded or version in _collect_versions(task)):
                prediction = {"task": task.id, "result": result, "score": score, "model_version": version}
                outdated = self._find_overwritable_prediction(task) if options.overwrite else None
                try:
                    save_prediction(self.client, prediction, outdated.id if outdated else None)
                except InputError as error:
                    stats.add_failure(task, error)
                    continue
                stats.written_count += 1
            if options.create_annotations and not item.is_incomplete and _should_annotate(task, result):
                self.client.request_json("POST", f"api/tasks/{task.id}/annotations/", json={"result": result})
                stats.annotated_count += 1

    def _find_overwritable_prediction(self, task: Task) -> ResultSet | None:
        """Return the oldest fourclick prediction that is neither displayed nor queued, if `task` has no annotation."""
        if task.annotations:
            return None
        protected_versions = (self.project_info.model_version, QUEUED_VERSION)
        predictions = list_fourclick_predictions(task)
        return next((item for item in predictions if item.model_version not in protected_versions), None)

    def _build_result(self, item: _WorkItem) -> list[ResultItem]:
        """Serialize the predictions. The box source's shapes and attributes are copied, so the result is complete."""
        box_source = find_box_source(item.task)
        source_id = str(box_source and box_source.id)
        result = []
        for task_image, image_prediction in zip(item.task_images, item.image_predictions, strict=True):
            image_items = to_result_items(item.task, task_image, image_prediction, self._model_version, source_id)
            if box_source:
                image_items = merge_with_box_source(task_image, box_source, image_items, image_prediction.size)
            result += image_items
        return result + (list_classification_items(box_source) if box_source else [])


def _collect_versions(task: Task) -> set[str | None]:
    return {prediction.model_version for prediction in list_fourclick_predictions(task)} - QUEUE_VERSIONS


def _should_annotate(task: Task, result: list[ResultItem]) -> bool:
    """Return whether `result` has generated regions, none of which is in an annotation of `task` yet.

    A new annotation becomes the one that is exported, so a person's annotation must be the source of its boxes.
    """
    if select_reviewed_annotation(task) not in (None, find_box_source(task)):
        return False
    annotated_ids = {item.get("id") for annotation in task.completed_annotations for item in annotation.result}
    box_source = find_box_source(task)
    copied_ids = {item.get("id") for item in box_source.result} if box_source else set()
    generated_ids = {item.get("id") for item in result} - copied_ids
    return bool(generated_ids) and generated_ids.isdisjoint(annotated_ids)
