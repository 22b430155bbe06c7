"""The function of each background job type. They run in the subprocess that `fourclick.job` sets up.

A function imports its dependencies when it runs, so that no job loads another type's libraries.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fourclick.import_guard import check_training_package
from ml_backend.errors import FourclickError, InputError
from ml_backend.projects.job_history import JobOutcome, JobResult
from ml_backend.projects.job_queue import JobQueue, JobRequest, JobType
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import Settings, read_settings
from ml_backend.utils.allocator import retain_freed_memory
from ml_backend.utils.progress import ProgressCallback

if TYPE_CHECKING:
    from ml_backend.preannotation.detector_router import DetectorRouter

_FEATURE_CACHE_GB = 3
_PROGRESS_INTERVAL_SECONDS = 2


@dataclass(frozen=True)
class JobContext:
    settings: Settings
    project: ProjectStore
    base_model_directory: Path
    request: JobRequest
    report_progress: ProgressCallback


def train_project(job: JobContext) -> JobResult:
    check_training_package()
    from training.core.config import TrainingConfig
    from training.retraining.pipeline import retrain_segmenter

    # Without pre-annotation, submits do not update the detector, so each training run requests an update.
    JobQueue(job.project, "detector").enqueue(JobRequest())
    settings = job.settings
    config = TrainingConfig(
        job.base_model_directory, settings.fourclick_train_minutes, cache_gb=_FEATURE_CACHE_GB, device=settings.device
    )
    retain_freed_memory()
    run = retrain_segmenter(settings, job.project, config, job.report_progress)
    if run is None:
        return JobResult(
            outcome="skipped", message="The labels and the active segmenter are unchanged since the last run."
        )
    if run.was_promoted:
        message = f"{run.version} was promoted."
    else:
        message = "No new version was promoted. See the gate results."
    return JobResult(task_counts={"exported": run.task_count}, message=message)


def update_project_detector(job: JobContext) -> JobResult:
    check_training_package()
    from training.continuous.update import update_detector

    queue = JobQueue(job.project, "detector")
    served_requests = queue.list_requests()
    update = update_detector(job.settings, job.project, job.base_model_directory, job.report_progress)
    sync_result = update.sync_result
    if sync_result.remaining_count:
        queue.enqueue(JobRequest())
    task_counts = {
        "learned": sync_result.learned_count,
        "failed": sync_result.failed_count,
        "left for the next update": sync_result.remaining_count,
    }
    task_counts |= _refresh_next_tasks(job, update.router, lambda: queue.list_requests() != served_requests)
    outcome: JobOutcome = "succeeded" if update.version or task_counts.get("queued") else "skipped"
    message = update.message
    if sync_result.failed_count:
        outcome = "retrying" if sync_result.has_transient_failure else "partly_failed"
        message += " The notices name the failed tasks."
    return JobResult(outcome=outcome, task_counts=_omit_zero_counts(task_counts), message=message)


def _refresh_next_tasks(
    job: JobContext, router: "DetectorRouter | None", should_stop: Callable[[], bool]
) -> dict[str, int]:
    """Order and pre-annotate the next tasks, or queue a full refresh. `router` is None if the version is unchanged."""
    from ml_backend.inference.pipeline import load_pipeline
    from ml_backend.label_studio.client.session import LabelStudioClient
    from ml_backend.label_studio.client.tasks import fetch_project
    from ml_backend.label_studio.preannotation_job import preannotate_next_tasks, uses_lookahead
    from ml_backend.label_studio.task_queue import uses_task_queue
    from ml_backend.preannotation.detector_router import DetectorRouter
    from ml_backend.projects.model_registry import load_active_model
    from training.continuous.ordering import TaskOrderer

    settings, project = job.settings, job.project
    options, project_info = project.read_record().options, fetch_project(LabelStudioClient(settings), project.id)
    if uses_task_queue(options, project_info):
        if router is None:
            router = DetectorRouter(
                load_pipeline(settings, load_active_model(project, job.base_model_directory).directory)
            )
        return TaskOrderer(settings, project, router, should_stop, job.report_progress).update_order()
    if router and uses_lookahead(options, project_info):
        stats = preannotate_next_tasks(settings, project, router, should_stop, job.report_progress)
        return {"pre-annotated": stats.written_count}
    if router and options.learns_continuously:
        JobQueue(project, "preannotate").enqueue(JobRequest(refresh=True))
    return {}


def preannotate_tasks(job: JobContext) -> JobResult:
    from ml_backend.label_studio.preannotation_job import run_preannotation_job
    from ml_backend.projects.model_registry import load_active_model

    model = load_active_model(job.project, job.base_model_directory)
    stats = run_preannotation_job(job.settings, job.project, model, job.request, job.report_progress)
    outcome: JobOutcome
    if stats.transient_failure_count:
        outcome, message = "retrying", "An image host is unavailable. See the notices."
    elif stats.incomplete_count:
        outcome, message = "retrying", "Some classes are missing, since a detector is unavailable. See the notices."
    elif stats.failed_count:
        outcome, message = "partly_failed" if stats.written_count else "failed", "The notices name the failed tasks."
    elif stats.written_count:
        outcome, message = "succeeded", f"Version {model.version}."
    else:
        outcome, message = "skipped", "No prediction was written."
    task_counts = {
        "requested": len(job.request.task_ids),
        "pre-annotated": stats.written_count,
        "already up to date": stats.skipped_count,
        "failed": stats.failed_count,
    }
    return JobResult(outcome=outcome, task_counts=_omit_zero_counts(task_counts), message=message)


def _omit_zero_counts(task_counts: dict[str, int]) -> dict[str, int]:
    return {name: count for name, count in task_counts.items() if count}


JOB_FUNCTIONS: dict[JobType, Callable[[JobContext], JobResult]] = {
    "train": train_project,
    "detector": update_project_detector,
    "preannotate": preannotate_tasks,
}


def run_job(job_type: JobType, project_id: int, base_model_directory: Path, request_json: str) -> JobResult:
    """Run one job. An InputError fails it permanently, and another FourclickError or an OSError causes a retry."""
    try:
        settings = read_settings()
        project = ProjectStore(settings.store_directory, project_id)
        report_progress = _create_progress_writer(JobQueue(project, job_type))
        report_progress("Starting", 0)
        request = JobRequest.model_validate_json(request_json)
        return JOB_FUNCTIONS[job_type](JobContext(settings, project, base_model_directory, request, report_progress))
    except (FourclickError, OSError) as error:
        return JobResult(outcome="failed" if isinstance(error, InputError) else "retrying", message=str(error))


def _create_progress_writer(queue: JobQueue) -> ProgressCallback:
    """Return a callback that writes the progress file at each new stage, and otherwise at a limited rate."""
    last_stage, last_write_time = "", 0.0

    def report_progress(stage: str, fraction: float) -> None:
        nonlocal last_stage, last_write_time
        if stage != last_stage or time.monotonic() > last_write_time + _PROGRESS_INTERVAL_SECONDS:
            last_stage, last_write_time = stage, time.monotonic()
            queue.write_progress(stage, fraction)

    return report_progress
