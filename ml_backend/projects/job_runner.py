"""Runs queued jobs as subprocesses, records their results, and retries failed jobs with exponential backoff."""

import json
import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from pydantic import ValidationError

from ml_backend.projects.error_log import MAX_TEXT_LENGTH, ErrorLog
from ml_backend.projects.job_history import JobHistory, JobResult
from ml_backend.projects.job_queue import JOB_NAMES, JobQueue, JobRequest, JobType
from ml_backend.projects.store import list_projects
from ml_backend.settings import Settings

log = logging.getLogger(__name__)
INITIAL_RETRY_SECONDS = 10
MAX_RETRY_SECONDS = 1800
MAX_STORED_NOTICES = 20
"""Per job. All warnings are also logged."""


class _RetryBackoff(NamedTuple):
    delay_seconds: float
    retry_time: float
    """On the `time.monotonic` clock."""


class JobRunner:
    """Runs the jobs of one type. A file lock allows one such job at a time across all replicas."""

    def __init__(self, settings: Settings, job_type: JobType, base_model_directory: Path, error_log: ErrorLog) -> None:
        self._settings = settings
        self._job_type = job_type
        self._base_model_directory = base_model_directory
        self._error_log = error_log
        # Keyed by the newest request of the failed job, so that a new request starts a job without delay.
        self._retry_backoff: dict[Path, _RetryBackoff] = {}

    def run_next_job(self) -> None:
        """Run the due job with the oldest request, if any, and wait for it to end."""
        due_queues: dict[JobQueue, str] = {}
        for project in list_projects(self._settings.store_directory):
            queue = JobQueue(project, self._job_type)
            if (request_paths := queue.list_requests()) and self._is_due(request_paths[-1]):
                due_queues[queue] = request_paths[0].name
        if due_queues:
            lock_path = self._settings.store_directory / f"{self._job_type}.lock"
            with suppress(Timeout), FileLock(lock_path, blocking=False):
                self._run_job(min(due_queues, key=due_queues.__getitem__))

    def _is_due(self, newest_request_path: Path) -> bool:
        backoff = self._retry_backoff.get(newest_request_path)
        return backoff is None or time.monotonic() >= backoff.retry_time

    def _run_job(self, queue: JobQueue) -> None:
        request_paths = queue.list_requests()
        if not request_paths:  # Another replica served them before this one acquired the lock.
            return
        project_id, job_name = queue.project.id, JOB_NAMES[self._job_type]
        log.info("%s started for project %d.", job_name, project_id)
        start_time, start_clock = datetime.now(UTC), time.monotonic()
        result, notices = self._run_subprocess(project_id, merge_requests(request_paths))
        queue.clear_progress()
        if result.outcome in ("retrying", "failed"):
            outcome_text = "failed and will be retried" if result.outcome == "retrying" else "failed"
            self._error_log.record_error(project_id, f"{job_name} {outcome_text}. {result.message}")
        try:
            # The oldest request stays queued across retries, so its name identifies the job.
            history = JobHistory(queue.project, self._job_type)
            history.add_attempt(request_paths[0].stem, start_time, time.monotonic() - start_clock, result, notices)
        except OSError as error:
            self._error_log.record_error(project_id, f"The job history cannot be written: {error.strerror}.")
        previous_backoff = self._retry_backoff.pop(request_paths[-1], None)
        if result.outcome == "retrying":
            delay_seconds = INITIAL_RETRY_SECONDS if previous_backoff is None else 2 * previous_backoff.delay_seconds
            delay_seconds = min(delay_seconds, MAX_RETRY_SECONDS)
            self._retry_backoff[request_paths[-1]] = _RetryBackoff(delay_seconds, time.monotonic() + delay_seconds)
        else:
            for path in request_paths:
                path.unlink(missing_ok=True)

    def _run_subprocess(self, project_id: int, request: JobRequest) -> tuple[JobResult, list[str]]:
        """Run `fourclick.job`, and return its result and its first MAX_STORED_NOTICES warnings."""
        arguments = [self._job_type, str(project_id), str(self._base_model_directory.resolve())]
        command = [sys.executable, "-P", "-m", "fourclick.job", *arguments]
        # By default idle OpenMP threads busy-wait, on the cores that interactive requests need.
        environment = os.environ | self._settings.to_environment() | {"OMP_WAIT_POLICY": "passive"}
        if self._job_type != "train":  # NumPy's BLAS threads busy-wait too, and the detector's matrices are small.
            environment["OPENBLAS_NUM_THREADS"] = "1"
        result: JobResult | None = None
        notices: list[str] = []
        # The job exits when its stdin closes, so it never outlives the server.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(request.model_dump_json().encode() + b"\n")
                process.stdin.flush()
            for line in process.stdout:
                message_type, payload = json.loads(line)
                if message_type == "result":
                    result = JobResult.model_validate(payload)
                else:
                    log.warning("Project %d: %s: %s", project_id, JOB_NAMES[self._job_type], payload)
                    if len(notices) < MAX_STORED_NOTICES:
                        notices.append(payload[:MAX_TEXT_LENGTH])
            exit_code = process.wait()
        return result or JobResult(outcome="retrying", message=_describe_exit_code(exit_code)), notices


def merge_requests(request_paths: list[Path]) -> JobRequest:
    """Return one request that covers all the request files. Invalid files are skipped."""
    requests = []
    for path in request_paths:
        with suppress(ValidationError):
            requests.append(JobRequest.model_validate_json(path.read_bytes()))
    task_ids = sorted({task_id for request in requests for task_id in request.task_ids})
    refresh_offsets = [request.after_task_id for request in requests if request.refresh]
    return JobRequest(task_ids=task_ids, refresh=bool(refresh_offsets), after_task_id=min(refresh_offsets, default=0))


def _describe_exit_code(exit_code: int) -> str:
    if exit_code < 0:
        return f"The process was killed by signal {-exit_code}, possibly because the machine ran out of memory."
    return f"The process exited with code {exit_code}. See the backend's log."
