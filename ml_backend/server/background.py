"""Daemon threads that preload models, poll Label Studio and run jobs."""

import logging
import threading
import time
from collections.abc import Callable

from ml_backend.projects.error_log import ErrorLog
from ml_backend.projects.job_queue import JOB_NAMES
from ml_backend.projects.job_runner import JobRunner
from ml_backend.server.context import AppContext
from ml_backend.server.scheduler import JobScheduler

log = logging.getLogger(__name__)
_ERROR_DELAY_SECONDS = 10


def start_background_threads(context: AppContext, scheduler: JobScheduler) -> None:
    error_log = context.error_log
    _start_periodic_thread(context.model_registry.preload_models, error_log, interval_seconds=2)
    if context.settings.label_studio_url:
        _start_periodic_thread(scheduler.poll_projects, error_log, interval_seconds=0.25)
        base_model_directory = context.model_registry.base_pipeline.model.directory
        for job_type in JOB_NAMES:
            runner = JobRunner(context.settings, job_type, base_model_directory, error_log)
            _start_periodic_thread(runner.run_next_job, error_log, interval_seconds=1)


def _start_periodic_thread(function: Callable[[], None], error_log: ErrorLog, interval_seconds: float) -> None:
    def run_forever() -> None:
        while True:
            time.sleep(interval_seconds)
            try:
                function()
            except Exception as error:
                log.debug("%s failed.", function.__qualname__, exc_info=error)
                error_log.record_error(None, f"Background thread {function.__name__} failed: {error}")
                time.sleep(_ERROR_DELAY_SECONDS)

    threading.Thread(target=run_forever, name=function.__qualname__, daemon=True).start()
