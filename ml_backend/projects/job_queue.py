"""On-disk queue of background job requests, one directory per project and job type.

Each request is a JSON file that is deleted only after its job ends. One job serves all pending requests of a queue.
"""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ml_backend.projects.store import ProjectStore
from ml_backend.utils.files import write_atomic
from ml_backend.utils.serialization import alias_fields

JobType = Literal["train", "detector", "preannotate"]
JOB_NAMES: dict[JobType, str] = {"train": "Training", "detector": "Detector update", "preannotate": "Pre-annotation"}
"""Each type gets a queue, a runner thread and a history. Its function is in `fourclick.job_functions.JOB_FUNCTIONS`."""


class JobRequest(BaseModel):
    model_config = alias_fields(task_ids="tasks", after_task_id="after")

    format: Literal[1] = 1
    task_ids: list[int] = []
    """Tasks to pre-annotate."""
    refresh: bool = False
    """Whether to update the predictions of the project's unfinished tasks to the active version."""
    after_task_id: int = 0
    """Restricts the refresh to tasks with a greater id."""


class JobProgress(BaseModel):
    model_config = alias_fields(fraction="share")

    stage: str
    fraction: float


@dataclass(frozen=True)
class JobQueue:
    project: ProjectStore
    job_type: JobType

    @property
    def directory(self) -> Path:
        return self.project.directory / "queue" / self.job_type

    @property
    def _progress_path(self) -> Path:
        return self.directory / "progress"

    def enqueue(self, request: JobRequest) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        file_name = f"{time.time_ns()}-{secrets.token_hex(4)}.json"
        write_atomic(self.directory / file_name, request.model_dump_json().encode())

    def list_requests(self) -> list[Path]:
        """Return the request files, oldest first, including those of the running job."""
        return sorted(self.directory.glob("*.json"))

    def read_progress(self) -> JobProgress | None:
        """Return the progress of the running job, or None if no job is running."""
        try:
            return JobProgress.model_validate_json(self._progress_path.read_bytes())
        except (OSError, ValidationError):
            return None

    def write_progress(self, stage: str, fraction: float) -> None:
        write_atomic(self._progress_path, JobProgress(stage=stage, fraction=fraction).model_dump_json().encode())

    def clear_progress(self) -> None:
        self._progress_path.unlink(missing_ok=True)
