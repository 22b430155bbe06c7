"""Active learning for a project: selects the next tasks, pre-annotates them, and queues them in Label Studio."""

from collections.abc import Callable

from ml_backend.errors import InputError
from ml_backend.formats.images import decode_input_image
from ml_backend.label_studio.client.image_loader import ImageLoader
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import TaskQuery, count_members, fetch_project
from ml_backend.label_studio.converters.predictions import QUEUED_VERSION, list_task_images
from ml_backend.label_studio.labeling_config import parse_labeling_config
from ml_backend.label_studio.preannotation_job import MAX_LOOKAHEAD_TASKS, MIN_LOOKAHEAD_TASKS, preannotate_next_tasks
from ml_backend.label_studio.schemas import Task
from ml_backend.label_studio.task_queue import MAX_QUEUE_LENGTH, fetch_queued_tasks, uses_task_queue, write_task_queue
from ml_backend.preannotation.coverage.regions import ImageRegions, extract_regions
from ml_backend.preannotation.coverage.selection import LabeledRegions, select_images
from ml_backend.preannotation.detector_router import DetectorRouter
from ml_backend.preannotation.few_shot.features import get_feature_extractor
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import Settings
from ml_backend.utils.progress import ProgressCallback
from training.continuous.candidates import MAX_CANDIDATES, CandidatePool
from training.continuous.examples import read_examples

SELECTED_TASK_COUNT = 4
"""Each update selects this many tasks, after those that annotators may have open."""
RESERVE_TASK_COUNT = 16
"""These follow, for annotators who are faster than the updates. If others have locked every queued task, Label Studio
reports that no task is left."""


class TaskOrderer:
    """`router` serves the active version. Once `should_stop` returns True, only the queue's first tasks are updated."""

    def __init__(
        self,
        settings: Settings,
        project: ProjectStore,
        router: DetectorRouter,
        should_stop: Callable[[], bool],
        report_progress: ProgressCallback,
    ) -> None:
        self._settings = settings
        self._project = project
        self._router = router
        self._should_stop = should_stop
        self._report_progress = report_progress
        self._client = LabelStudioClient(settings)
        self._task_query = TaskQuery(self._client, project.id)
        self._image_loader = ImageLoader(settings, batch_mode=True)
        project_info = fetch_project(self._client, project.id)
        self._image_tags = parse_labeling_config(project_info.label_config)
        # Each member may have one task open, and one more may be opened during the update.
        ordered_count = count_members(self._client, project_info) + 1 + SELECTED_TASK_COUNT
        self._ordered_count = min(ordered_count, MAX_QUEUE_LENGTH - RESERVE_TASK_COUNT)
        self._objects = {
            task_id: image.objects for task_id, image in read_examples(project).list_images() if image.index == 0
        }
        regions_directory = project.detector_directory / "regions"
        self._pool = CandidatePool(regions_directory, self._task_query, list(self._objects), self._encode_task)

    def update_order(self) -> dict[str, int]:
        """Update the queue from the cached candidates, then encode more of them. Return task counts for the job."""
        pool = self._pool
        pool.add_examples()
        while len(pool.candidate_ids) < self._ordered_count + RESERVE_TASK_COUNT and pool.add_candidates():
            self._report_encoding_progress()
        queued_ids, written_count = self._update_queue()
        initial_count = len(pool.candidate_ids)
        pool.evict_oldest_candidates(queued_ids)
        while not self._should_stop() and pool.add_examples() | pool.add_candidates():
            self._report_encoding_progress()
        if len(pool.candidate_ids) > 2 * initial_count:
            queued_ids, further_count = self._update_queue()
            written_count += further_count
        return {"queued": len(queued_ids), "pre-annotated": written_count}

    def _report_encoding_progress(self) -> None:
        self._report_progress("Encoding candidates for the task order", len(self._pool.candidate_ids) / MAX_CANDIDATES)

    def _update_queue(self) -> tuple[list[int], int]:
        """Return the ids of the new queue, and the number of tasks that were pre-annotated."""
        self._report_progress("Ordering tasks", 0)
        ordered_ids, reserve_ids = self._select_tasks()
        written_count = self._preannotate_tasks(ordered_ids[:MIN_LOOKAHEAD_TASKS])
        write_task_queue(self._task_query, ordered_ids, reserve_ids)
        if ordered_ids:
            self._activate_queue()
        later_ids = [] if self._should_stop() else ordered_ids[MIN_LOOKAHEAD_TASKS:MAX_LOOKAHEAD_TASKS]
        if later_count := self._preannotate_tasks(later_ids):
            write_task_queue(self._task_query, ordered_ids, reserve_ids)
        return ordered_ids + reserve_ids, written_count + later_count

    def _preannotate_tasks(self, task_ids: list[int]) -> int:
        tasks = list(self._task_query.iter_tasks_by_id(task_ids))
        return preannotate_next_tasks(
            self._settings, self._project, self._router, self._should_stop, self._report_progress, tasks
        ).written_count

    def _activate_queue(self) -> None:
        # The options are read again, since they may have changed during the run.
        project_info = fetch_project(self._client, self._project.id)
        is_enabled = uses_task_queue(self._project.read_record().options, project_info)
        if is_enabled and project_info.model_version != QUEUED_VERSION:
            body = {"model_version": QUEUED_VERSION}
            self._client.request_json("PATCH", f"api/projects/{self._project.id}/", json=body)

    def _select_tasks(self) -> tuple[list[int], list[int]]:
        """Return the ordered tasks and the reserve. The queue's first tasks may be open, so they are kept."""
        regions, candidate_ids = self._pool.regions, self._pool.candidate_ids
        queued_ids = [task.id or 0 for task in fetch_queued_tasks(self._task_query) if task.id in candidate_ids]
        # Tasks that were selected with few labels can be worse than random ones, so few are kept at first.
        kept_ids = queued_ids[: min(self._ordered_count - SELECTED_TASK_COUNT, max(len(self._objects), 1))]
        free_ids = [task_id for task_id in candidate_ids if task_id not in kept_ids]
        indices = select_images(
            [regions[task_id] for task_id in free_ids],
            [LabeledRegions(regions[task_id], self._objects[task_id]) for task_id in regions.keys() & self._objects],
            [regions[task_id] for task_id in regions.keys() - self._objects.keys() - set(free_ids)],
            self._ordered_count + RESERVE_TASK_COUNT - len(kept_ids),
        )
        task_ids = kept_ids + [free_ids[index] for index in indices]
        ordered_ids = task_ids[: self._ordered_count]
        reserve_ids = [task_id for task_id in dict.fromkeys(queued_ids + task_ids) if task_id not in ordered_ids]
        return ordered_ids, reserve_ids[:RESERVE_TASK_COUNT]

    def _encode_task(self, task: Task) -> ImageRegions:
        """Describe a task by its first image."""
        output_tags = {name: tag for name, tag in self._image_tags.items() if tag.has_output}
        task_images = list_task_images(task, output_tags or self._image_tags)
        if not task_images:
            raise InputError("The task has no image.")
        content = self._image_loader.download_image(task_images[0].url, task.id)
        image = decode_input_image(content, self._settings.fourclick_max_pixels)
        return extract_regions(get_feature_extractor(self._router.pipeline), image)
