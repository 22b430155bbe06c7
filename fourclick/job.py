"""Subprocess entry point of a background job: `python -m fourclick.job JOB_TYPE PROJECT_ID BASE_MODEL_DIRECTORY`.

The first line of stdin is the JobRequest. Stdout carries JSON lines: `["notice", text]` for each logged warning, then
`["result", JobResult]`. Project modules are imported only after the process has lowered its priority.
"""

import json
import logging
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, cast

if TYPE_CHECKING:
    from ml_backend.projects.job_queue import JobType


class _PipeLogHandler(logging.Handler):
    def __init__(self, pipe: TextIO) -> None:
        super().__init__(logging.WARNING)
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self.send_message("notice", record.getMessage())

    def send_message(self, message_type: str, payload: object) -> None:
        self._pipe.write(json.dumps([message_type, payload]) + "\n")
        self._pipe.flush()


def _lower_process_priority() -> None:
    """Call it before an import starts threads, which inherit the priority."""
    os.nice(19)
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        with suppress(OSError):  # Make the OOM killer choose this process instead of the server.
            Path("/proc/self/oom_score_adj").write_text("1000")


def _exit_when_stdin_closes() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def main() -> None:
    _lower_process_priority()
    request_json = sys.stdin.readline()
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    pipe_handler = _PipeLogHandler(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # Redirect what libraries print to stderr, so that the pipe carries only JSON lines.
    for package in ("fourclick", "training", "ml_backend"):
        logging.getLogger(package).addHandler(pipe_handler)

    from fourclick.job_functions import run_job

    result = run_job(cast("JobType", sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), request_json)
    pipe_handler.send_message("result", result.model_dump())


if __name__ == "__main__":
    main()
