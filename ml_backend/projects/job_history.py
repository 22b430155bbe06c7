"""Stored records of ended jobs: one JSON file per job, in `jobs/JOB_TYPE/` of the project's directory."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ValidationError

from ml_backend.projects.job_queue import JobType
from ml_backend.projects.store import ProjectStore
from ml_backend.utils.files import write_atomic

MAX_STORED_JOBS = 100
"""Per project and job type, so that frequent jobs do not evict the records of rare ones."""
JobOutcome = Literal["succeeded", "skipped", "partly_failed", "retrying", "failed"]


class JobResult(BaseModel):
    """What a job function returns."""

    outcome: JobOutcome = "succeeded"
    """With "retrying", the job's requests stay in the queue."""
    task_counts: dict[str, int] = {}
    """Maps a past participle, such as "exported", to a number of tasks."""
    message: str = ""


class JobRecord(BaseModel):
    """The latest attempt of one job."""

    format: Literal[1] = 1
    job_type: JobType
    start_time: AwareDatetime
    duration_seconds: float
    attempt_count: int = 1
    result: JobResult
    notices: list[str] = []
    """The warnings that the job logged."""


@dataclass(frozen=True)
class JobHistory:
    """Job ids sort chronologically. Only the runner that holds the lock of `job_type` may write."""

    project: ProjectStore
    job_type: JobType

    @property
    def _directory(self) -> Path:
        return self.project.job_history_directory / self.job_type

    def add_attempt(
        self, job_id: str, start_time: datetime, duration_seconds: float, result: JobResult, notices: list[str]
    ) -> None:
        """Store the attempt in place of any earlier attempt of `job_id`, and delete the oldest records."""
        path = self._directory / f"{job_id}.json"
        previous_record = _read_record(path)
        record = JobRecord(
            job_type=self.job_type,
            start_time=start_time,
            duration_seconds=round(duration_seconds, 1),
            attempt_count=previous_record.attempt_count + 1 if previous_record else 1,
            result=result,
            notices=notices,
        )
        self._directory.mkdir(parents=True, exist_ok=True)
        write_atomic(path, record.model_dump_json(indent=1).encode())
        for expired_path in self._list_paths()[MAX_STORED_JOBS:]:
            expired_path.unlink(missing_ok=True)

    def list_records(self, max_count: int = MAX_STORED_JOBS) -> list[JobRecord]:
        """Return the newest records, newest first. Invalid files are skipped."""
        return [record for path in self._list_paths()[:max_count] if (record := _read_record(path))]

    def _list_paths(self) -> list[Path]:
        return sorted(self._directory.glob("*.json"), reverse=True)


def _read_record(path: Path) -> JobRecord | None:
    with suppress(OSError, ValidationError):
        return JobRecord.model_validate_json(path.read_bytes())
    return None
