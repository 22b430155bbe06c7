"""Routes of Label Studio's ML backend protocol."""

from typing import Any

from flask import Blueprint, g, request

from ml_backend.errors import FourclickError, InputError
from ml_backend.label_studio.client.image_loader import ImageLoader
from ml_backend.label_studio.converters.predictions import find_box_source, list_fourclick_predictions
from ml_backend.label_studio.interactive.handler import HandlerDependencies, SearchServices, handle_interactive_request
from ml_backend.label_studio.interactive.response_history import ResponseHistory
from ml_backend.label_studio.interactive.schemas import InteractiveContext, PredictRequest
from ml_backend.label_studio.labeling_config import ImageTag, collect_class_aliases, parse_labeling_config
from ml_backend.label_studio.schemas import ProjectRequest, SetupRequest, Task, WebhookRequest, parse_project_options
from ml_backend.preannotation.detector_router import assign_classes
from ml_backend.projects.job_queue import JobQueue, JobRequest
from ml_backend.server.batch_request import parse_oversized_batch_request
from ml_backend.server.context import AppContext
from ml_backend.server.image_prefetch import ImagePrefetcher
from ml_backend.server.request_parsing import parse_request_body
from ml_backend.server.scheduler import JobScheduler

JsonObject = dict[str, Any]


def is_training_request() -> bool:
    """Whether the current /webhook request is Start Training, as opposed to an event."""
    return _get_webhook_body().action == "START_TRAINING"


def _get_webhook_body() -> WebhookRequest:
    """Parse the body once per request. Authentication and the route both need it."""
    if "webhook_body" not in g:
        g.webhook_body = parse_request_body(WebhookRequest)
    return g.webhook_body


class LabelStudioRoutes:
    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._model_registry = context.model_registry
        self._response_history = ResponseHistory()
        self._search_services = SearchServices(context.similar_finder)
        self._image_loader = ImageLoader(context.settings, context.image_cache)
        self._image_prefetcher = ImagePrefetcher(context, self._image_loader)
        self._has_api_access = context.settings.label_studio_url is not None
        self.scheduler = JobScheduler(context, self._image_prefetcher)
        self.blueprint = Blueprint("label_studio", __name__)
        self.blueprint.post("/setup", endpoint="setup")(self.handle_setup)
        self.blueprint.post("/webhook", endpoint="webhook")(self.handle_webhook)
        self.blueprint.post("/train", endpoint="train")(self.handle_train)
        self.blueprint.post("/predict", endpoint="predict")(self.handle_predict)
        self.blueprint.route("/versions", endpoint="versions", methods=["GET", "POST"])(self.handle_versions)

    def handle_setup(self) -> JsonObject:
        body = parse_request_body(SetupRequest)
        g.project_id = body.project
        if body.config:
            parse_labeling_config(body.config)
        if body.project is not None and self._has_api_access:
            self._store_options(body.project, body.extra_params)
        return {"model_version": self._model_registry.get_model(body.project).version}

    def handle_versions(self) -> JsonObject:
        """List active versions first. Label Studio sends no project id, so the default is all projects."""
        if request.get_data():
            project_id = parse_request_body(ProjectRequest).project
        else:
            project_id = request.args.get("project", type=int)
        projects = self._context.list_projects() if project_id is None else [self._context.get_project(project_id)]
        versions = [self._model_registry.get_model(project.id).version for project in projects]
        versions += [path.name for project in projects for path in sorted(project.directory.glob("versions/*/"))]
        versions.append(self._model_registry.base_pipeline.model.version)
        return {"versions": list(dict.fromkeys(versions))}

    def handle_webhook(self) -> JsonObject:
        project_id = _get_webhook_body().project
        if is_training_request():
            return self._enqueue_training(project_id)
        # Events need no credentials, so an unauthenticated one must not register an unknown project.
        if project_id is not None and (g.is_authenticated or self._context.get_project(project_id).exists):
            self.scheduler.notify_event(project_id)
        return {"status": "ok"}

    def handle_train(self) -> JsonObject:
        return self._enqueue_training(parse_request_body(ProjectRequest).project)

    def handle_predict(self) -> JsonObject:
        if batch := parse_oversized_batch_request():
            g.project_id = batch.project_id
            self._enqueue_preannotation(batch.project_id, batch.task_ids)
            return {"results": [[] for _ in batch.task_ids]}
        body = parse_request_body(PredictRequest)
        g.project_id = body.project
        interactive_context = body.params.context if body.params else None
        image_tags = parse_labeling_config(body.label_config or "<View/>")
        if body.project is not None:
            self.scheduler.register_project(body.project)
        if interactive_context is None:
            return {"results": self._schedule_preannotation(body.project, image_tags, body.tasks)}
        if len(body.tasks) != 1:
            raise InputError(f"A request with params.context must have exactly 1 task, got {len(body.tasks)}.")
        (task,) = body.tasks
        g.task_id = task.id
        try:
            return {"results": [self._predict_interactively(body.project, image_tags, task, interactive_context)]}
        except FourclickError as error:
            if interactive_context.fourclick is None:
                raise
            # Label Studio discards the body of an error response, so the editor script gets the message with a 200.
            self._context.error_log.record_error(body.project, f"Task {task.id}: {error}")
            return {"results": [{"result": None, "error": str(error)}]}

    def _enqueue_training(self, project_id: int | None) -> JsonObject:
        g.project_id = project_id
        if project_id is None:
            raise InputError("The request has no valid project id in `project`.")
        if not self._has_api_access:
            raise InputError("Training reads tasks from Label Studio. Set LABEL_STUDIO_URL and LABEL_STUDIO_API_KEY.")
        JobQueue(self._context.get_project(project_id), "train").enqueue(JobRequest())
        self.scheduler.register_project(project_id)
        return {"status": "queued"}

    def _enqueue_preannotation(self, project_id: int | None, task_ids: list[int]) -> None:
        if project_id is not None and task_ids and self._has_api_access:
            JobQueue(self._context.get_project(project_id), "preannotate").enqueue(JobRequest(task_ids=task_ids))
            self.scheduler.register_project(project_id)

    def _store_options(self, project_id: int, extra_params: Any) -> None:
        """Errors are recorded, not raised: a failed /setup disconnects the backend, and prompts need no options."""
        project = self._context.get_project(project_id)
        try:
            options = parse_project_options(extra_params)
            if not project.exists or project.read_record().options != options:
                with project.edit_record() as record:
                    record.options = options
                self.scheduler.notify_event(project_id)
        except (FourclickError, OSError) as error:
            self._context.error_log.record_error(project_id, f"The project options were not stored. {error}")
        self.scheduler.register_project(project_id)

    def _predict_interactively(
        self,
        project_id: int | None,
        image_tags: dict[str, ImageTag],
        task: Task,
        interactive_context: InteractiveContext,
    ) -> JsonObject:
        if project_id is not None and task.id is not None:
            self.scheduler.cancel_preannotation(project_id, task.id)
        pipeline = self._model_registry.get_pipeline(project_id)
        dependencies = HandlerDependencies(
            self._context.settings, pipeline, self._image_loader, self._response_history, self._search_services
        )
        response = handle_interactive_request(dependencies, image_tags, project_id, task, interactive_context)
        prediction = {"result": response.result, "score": response.score, "model_version": pipeline.model.version}
        return prediction | response.search_state

    def _schedule_preannotation(
        self, project_id: int | None, image_tags: dict[str, ImageTag], tasks: list[Task]
    ) -> list[list[JsonObject]]:
        """Schedule a background job for `tasks`, and return one list of predictions per task.

        Label Studio stores nothing for an empty list, and repeats the request when the task is next opened.
        """
        if len(tasks) != 1:
            self._enqueue_preannotation(project_id, [task.id for task in tasks if task.id is not None])
            return [[] for _ in tasks]
        (task,) = tasks
        model = self._model_registry.get_model(project_id)
        self._image_prefetcher.prefetch_images(project_id, image_tags, task)
        if task.completed_annotations:
            return [[]]
        if project_id is not None and task.id is not None and self._has_api_access:
            classes = collect_class_aliases(image_tags)
            if classes and (assign_classes(model, classes).supported_classes or find_box_source(task)):
                self.scheduler.defer_preannotation(project_id, task.id)
        # The label stream shows only the active version's stored prediction or this response. Until the former
        # exists, return the newest prediction of a previous version.
        predictions = list_fourclick_predictions(task)
        if not predictions or any(prediction.model_version == model.version for prediction in predictions):
            return [[]]
        return [[predictions[-1].model_dump(include={"result", "score", "model_version"})]]
