"""A project's pending and ended jobs, and the notices that they logged."""

from dataclasses import dataclass, field
from datetime import datetime

from ml_backend.projects.job_history import JobHistory, JobRecord
from ml_backend.projects.job_queue import JOB_NAMES, JobProgress, JobQueue, JobType
from ml_backend.projects.store import ProjectStore


@dataclass
class Notice:
    text: str
    time: datetime
    """Start time of the latest job that logged it."""
    count: int = 0


@dataclass
class JobActivity:
    pending_jobs: dict[JobType, JobProgress | None] = field(default_factory=dict)
    """The progress is None while a job is queued."""
    records: list[JobRecord] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


def read_job_activity(project: ProjectStore, max_job_count: int) -> JobActivity:
    """Read up to `max_job_count` records per job type. Records and notices are sorted newest first."""
    activity = JobActivity()
    for job_type in JOB_NAMES:
        queue = JobQueue(project, job_type)
        if queue.list_requests():
            activity.pending_jobs[job_type] = queue.read_progress()
        activity.records += JobHistory(project, job_type).list_records(max_job_count)
    activity.records.sort(key=lambda record: record.start_time, reverse=True)
    notices_by_text: dict[str, Notice] = {}
    for record in activity.records:
        for text in (f"{JOB_NAMES[record.job_type]}: {notice}" for notice in record.notices):
            notices_by_text.setdefault(text, Notice(text, record.start_time)).count += 1
    activity.notices = list(notices_by_text.values())
    return activity
