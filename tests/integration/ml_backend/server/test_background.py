import psutil

from fourclick.processes import find_free_port, start_backend
from ml_backend.projects.job_queue import JobQueue, JobRequest
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from tests.support.waiting import wait_until


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_queued_job_starts_after_restart_and_exits_with_server(mock_label_studio, tmp_path):
    settings = read_settings()
    queue = JobQueue(ProjectStore(settings.store_directory, 1), "train")
    queue.enqueue(JobRequest())
    with (
        queue.project.get_lock("train"),  # The job blocks on this lock.
        start_backend(tmp_path, find_free_port(), settings.to_environment()) as backend,
    ):
        wait_until(queue.read_progress)
        worker_process, job_process = psutil.Process(backend.process.pid).children(recursive=True)
        assert job_process.nice() == 19
        worker_process.kill()
        wait_until(lambda: has_exited(job_process), timeout_seconds=60)
    assert len(queue.list_requests()) == 1
