"""Background pre-annotation of requested tasks, new tasks, outdated tasks, and the tasks that are served next."""

import logging
from collections.abc import Callable, Iterator

from ml_backend.label_studio.batch_preannotation import BatchPreannotator, BatchStats, OutputOptions
from ml_backend.label_studio.client.tasks import OPEN_FILTERS, UNFINISHED_FILTER
from ml_backend.label_studio.converters.predictions import list_fourclick_predictions
from ml_backend.label_studio.schemas import ProjectInfo, Task
from ml_backend.label_studio.task_queue import uses_task_queue
from ml_backend.modeling.checkpoint import ModelBundle
from ml_backend.preannotation.detector_router import DetectorRouter
from ml_backend.preannotation.executor import WorkerConfig, open_thread_executor
from ml_backend.projects.job_queue import JobQueue, JobRequest
from ml_backend.projects.schemas import ProjectOptions
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import Settings
from ml_backend.utils.progress import ProgressCallback

log = logging.getLogger(__name__)
MAX_LOOKAHEAD_TASKS = 10
MIN_LOOKAHEAD_TASKS = 3
"""This many tasks are pre-annotated even if another detector update is waiting. The first is usually already open."""


def uses_lookahead(options: ProjectOptions, project_info: ProjectInfo) -> bool:
    """Whether the next tasks are known, so that a detector update refreshes only those."""
    is_sequential = project_info.sampling in (None, "Sequential sampling")
    return uses_task_queue(options, project_info) or (options.learns_continuously and is_sequential)


def preannotate_next_tasks(
    settings: Settings,
    project: ProjectStore,
    router: DetectorRouter,
    should_stop: Callable[[], bool],
    report_progress: ProgressCallback,
    next_tasks: list[Task] | None = None,
) -> BatchStats:
    """Pre-annotate `next_tasks`, by default those of sequential sampling, and upload each result when it is ready."""
    model = router.pipeline.model
    preannotator = BatchPreannotator(settings, project.id, model)
    if next_tasks is None:
        query = preannotator.task_query
        next_tasks = query.fetch_first_tasks(MAX_LOOKAHEAD_TASKS, "id", *OPEN_FILTERS, all_fields=True)
    tasks = (task for index, task in enumerate(next_tasks) if index < MIN_LOOKAHEAD_TASKS or not should_stop())
    worker_config = WorkerConfig.from_settings(settings, model, project.read_record().options.threshold)
    with open_thread_executor(worker_config, router) as executor:
        executor.max_in_flight = 2  # A longer queue would delay the reaction to `should_stop`.
        options = OutputOptions(overwrite=True, upload_batch_size=1)
        return preannotator.run(tasks, len(next_tasks), executor, options, report_progress)


def run_preannotation_job(
    settings: Settings,
    project: ProjectStore,
    model: ModelBundle,
    request: JobRequest,
    report_progress: ProgressCallback,
) -> BatchStats:
    """Failed tasks are counted, not raised. The caller retries the job if `transient_failure_count` is nonzero.

    If the active version changes, the remaining tasks are queued for another job, which uses the new version.
    """
    record = project.read_record()
    preannotator = BatchPreannotator(settings, project.id, model)
    # With continuous learning, every class starts without a detector, and gets one from its first example.
    if not record.options.learns_continuously and (warning := preannotator.class_assignment.format_warning()):
        log.warning("%s", warning)
    if not preannotator.output_image_tags:
        log.warning(
            "The labeling config has no PolygonLabels or BrushLabels. `fourclick connect --project ID` adds them."
        )
        return BatchStats()

    refresh_task_ids = (
        _select_refresh_tasks(preannotator, settings.fourclick_refresh_tasks, request.after_task_id)
        if request.refresh
        else []
    )
    task_ids = list(dict.fromkeys(request.task_ids + refresh_task_ids))

    def iter_tasks_until_version_changes() -> Iterator[Task]:
        for task in preannotator.task_query.iter_tasks_by_id(task_ids):
            if project.read_record().active_version != record.active_version:
                remaining_task_ids = task_ids[task_ids.index(task.id or 0) :]
                JobQueue(project, "preannotate").enqueue(JobRequest(task_ids=remaining_task_ids))
                return
            yield task

    with open_thread_executor(WorkerConfig.from_settings(settings, model, record.options.threshold)) as executor:
        tasks = iter_tasks_until_version_changes()
        return preannotator.run(tasks, len(task_ids), executor, OutputOptions(overwrite=True), report_progress)


def _select_refresh_tasks(preannotator: BatchPreannotator, target_count: int, after_task_id: int) -> list[int]:
    """Select the unfinished tasks to pre-annotate, among those with an id above `after_task_id`.

    Returns:
        Enough tasks with an outdated prediction that `target_count` tasks will be up to date, by ascending id, followed
        by all tasks without a fourclick prediction.
    """
    new_task_ids, outdated_task_ids = [], []
    up_to_date_count = 0
    unfinished_tasks = preannotator.task_query.iter_tasks(UNFINISHED_FILTER, after_task_id=after_task_id)
    for task in filter(preannotator.can_preannotate, unfinished_tasks):
        if preannotator.get_current_prediction(task):
            up_to_date_count += 1
        elif list_fourclick_predictions(task):
            outdated_task_ids.append(task.id or 0)
        else:
            new_task_ids.append(task.id or 0)
    return outdated_task_ids[: max(0, target_count - up_to_date_count)] + new_task_ids
