"""Decides when to enqueue background jobs.

Webhook events are unauthenticated and can be lost, so they only trigger a poll. All state is read from the API.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

from ml_backend.errors import FourclickError, InputError
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import FINISHED_FILTER, OPEN_FILTERS, TaskQuery, fetch_project
from ml_backend.label_studio.labeling_config import collect_class_aliases, parse_labeling_config
from ml_backend.label_studio.preannotation_job import uses_lookahead
from ml_backend.label_studio.schemas import ProjectInfo
from ml_backend.label_studio.task_queue import fetch_queued_tasks, uses_task_queue
from ml_backend.preannotation.detector_router import assign_classes
from ml_backend.projects.job_queue import JobQueue, JobRequest
from ml_backend.projects.schemas import RefreshState, split_version
from ml_backend.projects.store import ProjectStore
from ml_backend.server.context import AppContext
from ml_backend.server.image_prefetch import ImagePrefetcher
from ml_backend.utils.rate_limit import INTERACTIVE_RETRY_SECONDS

DEBOUNCE_SECONDS = 2
"""A project is polled this long after the last event of a burst."""
MAX_DEBOUNCE_SECONDS = 15
"""Limit on the time by which a continuous burst of events delays a poll."""
POLL_SECONDS = 60
GRACE_SECONDS = 10
"""Opening a task and retrieving its predictions send the same request. A prompt within this time means the former."""
MAX_PROJECTS = 1000
PREFETCHED_TASK_COUNT = 3


class _PollSchedule(NamedTuple):
    """Times on the `time.monotonic` clock."""

    due_time: float
    deadline: float
    """Further events cannot postpone `due_time` beyond this."""


class JobScheduler:
    def __init__(self, context: AppContext, image_prefetcher: ImagePrefetcher) -> None:
        self._context = context
        self._image_prefetcher = image_prefetcher
        self._schedules = {project.id: _PollSchedule(0, 0) for project in context.list_projects()}
        self._projects_with_events: set[int] = set()
        self._deferred_tasks: dict[tuple[int, int], float] = {}
        """Maps (project id, task id) to the time at which the task is enqueued for pre-annotation."""
        self._label_states: dict[int, Hashable] = {}
        """Identifies each project's annotations when its last detector update was enqueued."""
        self._lock = threading.Lock()

    @cached_property
    def _client(self) -> LabelStudioClient:
        return LabelStudioClient(self._context.settings, retry_seconds=INTERACTIVE_RETRY_SECONDS)

    def register_project(self, project_id: int) -> None:
        """Poll the project every POLL_SECONDS from now on."""
        with self._lock:
            if len(self._schedules) < MAX_PROJECTS:
                due_time = time.monotonic() + DEBOUNCE_SECONDS
                self._schedules.setdefault(project_id, _PollSchedule(due_time, due_time))

    def notify_event(self, project_id: int) -> None:
        """Schedule a debounced poll of the project."""
        self.register_project(project_id)
        with self._lock:
            if schedule := self._schedules.get(project_id):
                now = time.monotonic()
                deadline = min(schedule.deadline, now + MAX_DEBOUNCE_SECONDS)
                self._schedules[project_id] = _PollSchedule(min(now + DEBOUNCE_SECONDS, deadline), deadline)
                self._projects_with_events.add(project_id)

    def defer_preannotation(self, project_id: int, task_id: int) -> None:
        """Enqueue the task after GRACE_SECONDS, unless `cancel_preannotation` is called first."""
        with self._lock:
            self._deferred_tasks[project_id, task_id] = time.monotonic() + GRACE_SECONDS

    def cancel_preannotation(self, project_id: int, task_id: int) -> None:
        with self._lock:
            self._deferred_tasks.pop((project_id, task_id), None)

    def poll_projects(self) -> None:
        """Enqueue the deferred tasks that are due, and poll the projects that are due."""
        now = time.monotonic()
        due_task_ids: dict[int, list[int]] = defaultdict(list)
        with self._lock:
            for project_id, task_id in [key for key, due_time in self._deferred_tasks.items() if due_time <= now]:
                del self._deferred_tasks[project_id, task_id]
                due_task_ids[project_id].append(task_id)
            due_projects = {project_id for project_id, schedule in self._schedules.items() if schedule.due_time <= now}
            self._schedules |= dict.fromkeys(due_projects, _PollSchedule(now + POLL_SECONDS, now + POLL_SECONDS))
            projects_with_events = self._projects_with_events & due_projects
            self._projects_with_events -= due_projects
        for project_id in {*due_task_ids, *due_projects}:
            project = self._context.get_project(project_id)
            try:
                if project_id in due_task_ids:
                    JobQueue(project, "preannotate").enqueue(JobRequest(task_ids=due_task_ids[project_id]))
                if project_id in due_projects:
                    self._poll_project(project, has_events=project_id in projects_with_events)
            except (FourclickError, OSError) as error:
                self._context.error_log.record_error(project_id, f"Polling for new tasks failed. {error}")

    def _poll_project(self, project: ProjectStore, has_events: bool) -> None:
        try:
            project_info = fetch_project(self._client, project.id)
        except InputError:  # The project was deleted.
            with self._lock:
                self._schedules.pop(project.id, None)
            return
        project.update_identity(project_info.title or "", project_info.created_at)
        task_query = TaskQuery(self._client, project.id)
        self._enqueue_detector_update_if_due(project, project_info, task_query)
        self._enqueue_training_if_due(project, task_query)
        self._enqueue_refresh_if_due(project, project_info, task_query)
        # Label Studio does not call /predict when it opens a task with a stored prediction, so prefetch here.
        if has_events and uses_task_queue(project.read_record().options, project_info):
            for task in fetch_queued_tasks(task_query)[:PREFETCHED_TASK_COUNT]:
                image_tags = parse_labeling_config(project_info.label_config)
                self._image_prefetcher.prefetch_images(project.id, image_tags, task)

    def _enqueue_detector_update_if_due(
        self, project: ProjectStore, project_info: ProjectInfo, task_query: TaskQuery
    ) -> None:
        """Enqueue an update if a finished task was added, edited or deleted, and at the first poll of a project.

        The update also maintains active learning's queue, so it then also follows a skip, an import or a promotion.
        """
        record = project.read_record()
        has_task_queue = uses_task_queue(record.options, project_info)
        if not has_task_queue and (record.is_detector_pinned or not record.options.learns_continuously):
            self._label_states.pop(project.id, None)
            return
        newest_revisions = task_query.fetch_first_revisions(1, "-updated_at", FINISHED_FILTER)
        segmenter_hash, _ = split_version(record.active_version)
        label_state = (
            task_query.count_tasks(FINISHED_FILTER),
            tuple((revision.id, revision.updated_at) for revision in newest_revisions),
            hash(project_info.label_config),
            has_task_queue and (task_query.count_tasks(*OPEN_FILTERS), record.is_detector_pinned, segmenter_hash),
        )
        if self._label_states.get(project.id) != label_state:
            JobQueue(project, "detector").enqueue(JobRequest())
            self._label_states[project.id] = label_state

    def _enqueue_training_if_due(self, project: ProjectStore, task_query: TaskQuery) -> None:
        queue = JobQueue(project, "train")
        train_every = project.read_record().options.train_every
        if train_every is None:
            train_every = self._context.settings.fourclick_train_every
        if not train_every or queue.list_requests():
            return
        finished_task_count = task_query.count_tasks(FINISHED_FILTER)
        with project.edit_record() as record:
            # The count decreases when tasks are deleted.
            record.consumed_task_count = min(record.consumed_task_count, finished_task_count)
            if finished_task_count >= record.consumed_task_count + train_every and not queue.list_requests():
                queue.enqueue(JobRequest())
                record.consumed_task_count = finished_task_count

    def _enqueue_refresh_if_due(self, project: ProjectStore, project_info: ProjectInfo, task_query: TaskQuery) -> None:
        queue, options = JobQueue(project, "preannotate"), project.read_record().options
        if not options.learns_continuously:
            return
        # Only a running job blocks a new request. One that is waiting for a retry must not delay new tasks.
        # A running detector update is about to replace the version.
        if any(other.list_requests() and other.read_progress() for other in (queue, JobQueue(project, "detector"))):
            return
        model = self._context.model_registry.get_model(project.id)
        class_aliases = collect_class_aliases(parse_labeling_config(project_info.label_config))
        state = RefreshState(
            version=model.version,
            classes=assign_classes(model, class_aliases).supported_classes,
            newest_task_id=max((task.id or 0 for task in task_query.fetch_first_tasks(1, "-id")), default=0),
            finished_task_count=task_query.count_tasks(FINISHED_FILTER),
            active_learning=options.active_learning,
        )
        with project.edit_record() as record:
            previous_state = record.refresh_state
            has_lookahead = uses_lookahead(options, project_info) and not record.is_detector_pinned
            if previous_state is None or self._needs_full_refresh(previous_state, state, has_lookahead):
                queue.enqueue(JobRequest(refresh=True))
                record.refresh_state = state
            else:
                if state.newest_task_id > previous_state.newest_task_id:
                    queue.enqueue(JobRequest(refresh=True, after_task_id=previous_state.newest_task_id))
                previous_state.newest_task_id = state.newest_task_id

    def _needs_full_refresh(self, previous_state: RefreshState, state: RefreshState, has_lookahead: bool) -> bool:
        """Whether the stored predictions are outdated, or annotators have finished half of the refreshed tasks.

        With `has_lookahead`, each detector update refreshes the next tasks itself. A new detector then outdates the
        other predictions only once the number of finished tasks has doubled.
        """
        newly_finished_count = state.finished_task_count - previous_state.finished_task_count
        is_minor_update = (
            has_lookahead
            and split_version(state.version)[0] == split_version(previous_state.version)[0]
            and newly_finished_count < previous_state.finished_task_count
        )
        return (
            newly_finished_count >= self._context.settings.fourclick_refresh_tasks / 2
            or (state.version != previous_state.version and not is_minor_update)
            or state.classes != previous_state.classes
            or state.active_learning != previous_state.active_learning
        )
