"""Incremental synchronization of the examples with Label Studio, at a cost independent of the project's size."""

import hashlib
import json
import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

from ml_backend.errors import FourclickError, InputError, TransientUpstreamError, UpstreamError
from ml_backend.formats.images import decode_input_image
from ml_backend.label_studio.client.image_loader import ImageLoader
from ml_backend.label_studio.client.tasks import FINISHED_FILTER, TaskQuery, build_filter
from ml_backend.label_studio.converters.predictions import TaskImage, list_task_images, select_reviewed_annotation
from ml_backend.label_studio.labeling_config import ImageTag, collect_class_aliases
from ml_backend.label_studio.schemas import Task, parse_regions
from ml_backend.preannotation.few_shot.fitting import MAX_TRAINING_IMAGES, subsample_labeled_images
from ml_backend.preannotation.few_shot.labels import LabeledImage
from ml_backend.settings import Settings
from ml_backend.structures.image import InputImage
from training.continuous.annotations import convert_annotation
from training.continuous.examples import ExampleImage, ExampleSet, ExampleTask
from training.datasets.splits import TEST_SPLIT, parse_split_name

log = logging.getLogger(__name__)
MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 32
"""One update fetches as many changed tasks as there are stored images, within these limits."""
MAX_SEARCHED_TASKS = 500
"""Per update, in the search for classes that only older tasks have."""
_SUBMITTED_IN_EDITOR_FILTER = build_filter("avg_lead_time", "greater", 0)


@dataclass
class SyncResult:
    """The changes that one call of `sync_tasks` made.

    Attributes:
        unseen_images: The images that no earlier update has used, oldest first, each with its Image tag.
        learned_count: The tasks whose examples are new or changed.
        remaining_count: The changed or unsearched tasks that are left for the next update.
        failed_count: The tasks with an image that could not be read.
        has_transient_failure: Whether a retry may read such an image.
    """

    unseen_images: list[tuple[LabeledImage, ImageTag]] = field(default_factory=list)
    learned_count: int = 0
    remaining_count: int = 0
    failed_count: int = 0
    has_transient_failure: bool = False


class ExampleSynchronizer:
    """Modifies `examples` in place. Downloaded images are written to `image_directory`, which the caller deletes."""

    def __init__(
        self,
        settings: Settings,
        task_query: TaskQuery,
        image_tags: dict[str, ImageTag],
        examples: ExampleSet,
        image_directory: Path,
    ) -> None:
        self._max_pixels = settings.fourclick_max_pixels
        self._image_loader = ImageLoader(settings, batch_mode=True)
        self._task_query = task_query
        self._image_tags = image_tags
        self._examples = examples
        self._image_directory = image_directory

    def sync_tasks(self) -> SyncResult:
        """Drop the tasks that are no longer finished, and convert one batch of the most recently changed tasks."""
        update_times = self._fetch_update_times()
        stored_tasks = self._examples.tasks
        for task_id in stored_tasks.keys() - update_times.keys():
            del stored_tasks[task_id]
        changed_ids = [
            task_id
            for task_id in sorted(update_times, key=lambda task_id: update_times[task_id] or "", reverse=True)
            if task_id not in stored_tasks or stored_tasks[task_id].updated_at != update_times[task_id]
        ]
        # Failed tasks are retried only when nothing has changed, so that their timeouts never delay a new task.
        pending_ids = changed_ids or [task_id for task_id, task in stored_tasks.items() if task.has_failed]
        known_hashes = {image.sha256 for _, image in self._examples.list_images()}
        batch_size = min(max(len(known_hashes), MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        result = SyncResult(remaining_count=len(changed_ids[batch_size:]))
        for task in self._task_query.iter_tasks_by_id(pending_ids[:batch_size][::-1]):
            try:
                self._sync_task(task, known_hashes, result)
            except FourclickError as error:
                log.warning("Skipping task %s: %s", task.id, error)
                stored_tasks[task.id or 0] = ExampleTask(updated_at=task.updated_at, has_failed=True)
                result.failed_count += 1
                result.has_transient_failure |= isinstance(error, TransientUpstreamError)
        self._examples.backlog_task_ids &= update_times.keys() - stored_tasks.keys()
        self._drop_unselected_images()
        if not result.remaining_count and len(update_times) >= MAX_TRAINING_IMAGES:
            result.remaining_count = self._search_rare_classes()
        return result

    def list_labeled_images(self) -> list[LabeledImage]:
        """Return the stored examples, oldest first."""
        return [self._to_labeled_image(task_id, image) for task_id, image in self._examples.list_images()]

    def _fetch_update_times(self) -> dict[int, str | None]:
        """Return `updated_at` of the most recently updated finished tasks, and of older ones that provide examples."""
        fetch_recent = partial(self._task_query.fetch_first_revisions, MAX_TRAINING_IMAGES, "-updated_at")
        revisions = fetch_recent(FINISHED_FILTER)
        if len(revisions) == MAX_TRAINING_IMAGES:  # Annotations made from predictions can fill the first query.
            revisions += fetch_recent(FINISHED_FILTER, _SUBMITTED_IN_EDITOR_FILTER)
        older_ids = {task_id for task_id, _ in self._examples.list_images()} | self._examples.backlog_task_ids
        older_ids -= {revision.id or 0 for revision in revisions}
        revisions += self._task_query.iter_revisions_by_id(sorted(older_ids), FINISHED_FILTER)
        return {revision.id or 0: revision.updated_at for revision in revisions}

    def _search_rare_classes(self) -> int:
        """Read the next MAX_SEARCHED_TASKS finished tasks, and add those with a rare class to the backlog.

        A class is rare if it has less than its share of the training images. Label Studio's filter on annotation
        results is not used, because its cost is quadratic in the number of tasks on SQLite.

        Returns:
            The number of tasks that are left to convert or to search.
        """
        examples, class_names = self._examples, collect_class_aliases(self._image_tags)
        task_quota = max(MAX_TRAINING_IMAGES // (len(class_names) + 1), 1)
        missing_counts = Counter(dict.fromkeys(class_names, task_quota))
        for _, image in examples.list_images():
            missing_counts -= Counter({labeled.label for labeled in image.objects})
        if not missing_counts:
            return 0
        tasks = self._task_query.iter_tasks(FINISHED_FILTER, after_task_id=examples.searched_task_id)
        for task in islice(tasks, MAX_SEARCHED_TASKS):
            examples.searched_task_id = task_id = task.id or 0
            if task_id not in examples.tasks and (labels := _collect_labels(task)) & missing_counts.keys():
                examples.backlog_task_ids.add(task_id)
                missing_counts -= Counter(labels)
        unsearched_filter = build_filter("id", "greater", examples.searched_task_id)
        return len(examples.backlog_task_ids) + self._task_query.count_tasks(FINISHED_FILTER, unsearched_filter)

    def _sync_task(self, task: Task, known_hashes: set[str], result: SyncResult) -> None:
        task_id, annotation = task.id or 0, select_reviewed_annotation(task)
        if annotation is None or parse_split_name(str(task.data.get("split"))) == TEST_SPLIT:
            self._examples.tasks[task_id] = ExampleTask(updated_at=task.updated_at)
            return
        input_hash = hashlib.sha256(json.dumps([task.data, annotation.result]).encode()).hexdigest()
        stored_task = self._examples.tasks.get(task_id)
        if stored_task and stored_task.input_hash == input_hash:
            stored_task.updated_at = task.updated_at
            return
        task_images = list_task_images(task, self._image_tags)
        images = [
            convert_annotation(task, annotation, task_image, index, self._download_image(task_image, task_id))
            for index, task_image in enumerate(task_images)
        ]
        self._examples.tasks[task_id] = ExampleTask(
            updated_at=task.updated_at, annotated_at=annotation.updated_at or "", input_hash=input_hash, images=images
        )
        result.learned_count += 1
        result.unseen_images += [
            (self._to_labeled_image(task_id, image), task_image.image_tag)
            for image, task_image in zip(images, task_images, strict=True)
            if image.sha256 not in known_hashes
        ]

    def _drop_unselected_images(self) -> None:
        """Keep only the images that a fit uses, which bounds the size of the examples."""
        stored_images = self._examples.list_images()
        labeled_images = self.list_labeled_images()
        selected_ids = {id(image) for image in subsample_labeled_images(labeled_images)}
        for (task_id, image), labeled_image in zip(stored_images, labeled_images, strict=True):
            if id(labeled_image) not in selected_ids:
                self._examples.tasks[task_id].images.remove(image)

    def _to_labeled_image(self, task_id: int, image: ExampleImage) -> LabeledImage:
        return image.to_labeled_image(partial(self._load_image, task_id, image))

    def _load_image(self, task_id: int, image: ExampleImage) -> InputImage:
        """Decode an image, and download it first if an earlier update converted its task.

        Raises:
            InputError: The image is corrupt, or is no longer available with the same content.
        """
        path = self._image_directory / image.sha256
        if not path.exists():
            for task in self._task_query.iter_tasks_by_id([task_id]):
                try:
                    for task_image in list_task_images(task, self._image_tags)[image.index : image.index + 1]:
                        self._download_image(task_image, task_id)
                except TransientUpstreamError:
                    raise
                except UpstreamError as error:
                    raise InputError(f"Task {task_id}: {error}") from error
        if not path.exists():
            raise InputError(f"The image of task {task_id} has changed since it was annotated.")
        return decode_input_image(path.read_bytes(), self._max_pixels)

    def _download_image(self, task_image: TaskImage, task_id: int) -> Path:
        content = self._image_loader.download_image(task_image.url, task_id)
        decode_input_image(content, self._max_pixels)  # Enforces the size limit before any mask is allocated.
        path = self._image_directory / hashlib.sha256(content).hexdigest()
        path.write_bytes(content)
        return path


def _collect_labels(task: Task) -> set[str]:
    """Return the classes in the task's reviewed annotation. A malformed annotation has none."""
    annotation = select_reviewed_annotation(task)
    try:
        regions = parse_regions(annotation.result, "polygon", "brush", "rectangle") if annotation else []
    except InputError:
        return set()
    return {region.value.label for region in regions if region.value.label}
