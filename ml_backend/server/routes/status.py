"""Route of the status page."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit

from flask import Blueprint, Response, make_response, render_template, request
from werkzeug.exceptions import Forbidden

from ml_backend.errors import FourclickError
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.projects.job_history import MAX_STORED_JOBS
from ml_backend.projects.job_queue import JOB_NAMES
from ml_backend.projects.schemas import ProjectRecord
from ml_backend.projects.store import ProjectStore
from ml_backend.server.context import AppContext
from ml_backend.server.status_page.annotation_stats import AnnotationStats, compute_annotation_stats
from ml_backend.server.status_page.chart import LearningCurve, build_learning_curves
from ml_backend.server.status_page.detector_classes import ClassStatus, list_class_statuses
from ml_backend.server.status_page.formatting import format_count, format_duration, format_task_counts
from ml_backend.server.status_page.job_activity import JobActivity, read_job_activity
from ml_backend.utils.cache import SizeBoundedCache
from ml_backend.utils.rate_limit import INTERACTIVE_RETRY_SECONDS

API_TIMEOUT_SECONDS = 5
"""After this time, the remaining projects are shown without annotation statistics."""
STATS_TTL_SECONDS = 5
OVERVIEW_JOB_COUNT = 5
"""Jobs shown per type without `?project=ID`."""
_MAX_CACHED_PROJECTS = 1000
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


@dataclass
class ProjectStatus:
    id: int
    active_version: str
    job_activity: JobActivity
    record: ProjectRecord = field(default_factory=ProjectRecord)
    curves: list[LearningCurve] = field(default_factory=list)
    detector_classes: list[ClassStatus] = field(default_factory=list)
    stats: AnnotationStats | None = None
    error_message: str = ""


class StatusRoutes:
    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._stats_cache = SizeBoundedCache[AnnotationStats](_MAX_CACHED_PROJECTS, lambda _: 1, STATS_TTL_SECONDS)
        self.blueprint = Blueprint("status", __name__, template_folder="../status_page")
        for template_filter in (format_count, format_duration, format_task_counts):
            self.blueprint.add_app_template_filter(template_filter)
        self.blueprint.get("/", endpoint="index")(self.render_page)
        self.blueprint.get("/status", endpoint="page")(self.render_page)

    @cached_property
    def _client(self) -> LabelStudioClient:
        return LabelStudioClient(self._context.settings, API_TIMEOUT_SECONDS, INTERACTIVE_RETRY_SECONDS)

    def render_page(self) -> Response:
        settings = self._context.settings
        # Prevents DNS rebinding, where a web page resolves its own host name to 127.0.0.1 to read this page.
        if not settings.credentials and urlsplit(request.host_url).hostname not in _LOOPBACK_HOSTS:
            raise Forbidden("Without BASIC_AUTH_USER and BASIC_AUTH_PASS, the status page is served at localhost only.")
        deadline = time.monotonic() + API_TIMEOUT_SECONDS
        requested_id = request.args.get("project", type=int)
        projects = [project for project in self._context.list_projects() if requested_id in (None, project.id)]
        max_job_count = OVERVIEW_JOB_COUNT if requested_id is None else MAX_STORED_JOBS
        page = render_template(
            "page.html",
            projects=[self._get_project_status(project, max_job_count, deadline) for project in reversed(projects)],
            requested_id=requested_id,
            errors=self._context.error_log.list_recent(),
            base_pipeline=self._context.model_registry.base_pipeline,
            label_studio_url=settings.label_studio_url,
            default_train_every=settings.fourclick_train_every,
            max_job_count=max_job_count,
            job_names=JOB_NAMES,
        )
        return make_response(page, _RESPONSE_HEADERS)

    def _get_project_status(self, project: ProjectStore, max_job_count: int, deadline: float) -> ProjectStatus:
        model = self._context.model_registry.get_model(project.id)
        status = ProjectStatus(project.id, model.version, read_job_activity(project, max_job_count))
        try:
            status.record = project.read_record()
            status.curves = build_learning_curves(status.record.runs)
            status.detector_classes = list_class_statuses(project, model, status.record.options.threshold)
            if time.monotonic() < deadline:
                status.stats = self._stats_cache.get_or_compute(
                    project.id, lambda: compute_annotation_stats(self._client, project.id)
                )
        except FourclickError as error:
            status.error_message = str(error)
        return status
