"""The Flask application, with the authentication, limits, error responses and metrics that all routes share."""

import gc
import hmac
import logging
import threading
import time
from pathlib import Path

import prometheus_client
from flask import Flask, Response, g, jsonify, request
from werkzeug.exceptions import Forbidden, HTTPException, RequestEntityTooLarge, Unauthorized

from ml_backend.errors import BusyError, FourclickError
from ml_backend.inference.pipeline import SegmentationPipeline, load_pipeline
from ml_backend.server.background import start_background_threads
from ml_backend.server.context import AppContext
from ml_backend.server.routes.cvat import CvatRoutes
from ml_backend.server.routes.label_studio import LabelStudioRoutes, is_training_request
from ml_backend.server.routes.status import StatusRoutes
from ml_backend.settings import MEGABYTE, Settings
from ml_backend.utils.allocator import use_single_arena

log = logging.getLogger(__name__)
_GC_ALLOCATION_THRESHOLD = 50_000
MAX_CONCURRENT_REQUESTS = 24
"""Limit on expensive requests that are running or waiting. The server has more threads, so /health always responds."""


def create_app(settings: Settings, pipeline: SegmentationPipeline, background: bool = False) -> Flask:
    """Create the application around the base model's `pipeline`. Unless `background`, jobs are queued but not run."""
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = int(settings.fourclick_max_body_mb * MEGABYTE)
    context = AppContext.create(settings, pipeline)
    _register_metrics(app)
    _register_authentication(app, settings)
    _register_concurrency_limit(app)
    _register_error_handler(app, context)
    label_studio_routes = LabelStudioRoutes(context)
    for routes in (label_studio_routes, CvatRoutes(context), StatusRoutes(context)):
        app.register_blueprint(routes.blueprint)
    if background:
        start_background_threads(context, label_studio_routes.scheduler)

    @app.get("/health", endpoint="health")
    def get_health() -> dict[str, str]:
        return {"status": "UP", "model_class": "fourclick"}

    return app


def start_app(settings: Settings, model_directory: Path | None) -> Flask:
    """Load the model and start the background threads. Call it in the serving process: threads do not survive fork."""
    use_single_arena()
    pipeline = load_pipeline(settings, model_directory or settings.base_model_directory)
    pipeline.warm_up()
    gc.freeze()  # A full collection of the imported modules' objects would pause a click.
    # Parsing a large draft allocates many small objects. At the default threshold, GC takes longer than inference.
    gc.collect()
    gc.freeze()
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    log.info(
        "%s is ready on %s. Project versions are stored in %s.",
        pipeline.model.version,
        pipeline.engine.name,
        settings.store_directory,
    )
    return create_app(settings, pipeline, background=True)


def _register_authentication(app: Flask, settings: Settings) -> None:
    @app.before_request
    def authenticate_request() -> None:
        # Only browsers send Origin. Without this check, any web page could call a backend on loopback.
        if "Origin" in request.headers:
            raise Forbidden("Requests with an Origin header are rejected: call the backend from a server.")
        # Label Studio sends credentials to /webhook only with Start Training, not with events.
        is_event = request.path == "/webhook" and request.method == "POST" and not is_training_request()
        g.is_authenticated = settings.credentials is None or _has_credentials(*settings.credentials)
        if not (g.is_authenticated or is_event or request.path == "/health"):
            raise Unauthorized("The credentials are missing or do not match BASIC_AUTH_USER and BASIC_AUTH_PASS.")


def _has_credentials(user: str, password: str) -> bool:
    authorization = request.authorization
    if authorization is None or authorization.type != "basic":
        return False
    received = f"{authorization.username}:{authorization.password}"
    return hmac.compare_digest(received.encode(), f"{user}:{password}".encode())


def _register_concurrency_limit(app: Flask) -> None:
    request_slots = threading.BoundedSemaphore(MAX_CONCURRENT_REQUESTS)

    @app.before_request
    def acquire_request_slot() -> None:
        if request.path == "/predict" or request.blueprint in ("cvat", "status"):
            g.has_request_slot = request_slots.acquire(blocking=False)
            if not g.has_request_slot:
                raise BusyError(f"The backend is busy with {MAX_CONCURRENT_REQUESTS} requests. Retry shortly.")

    @app.teardown_request
    def release_request_slot(_: BaseException | None) -> None:
        if g.pop("has_request_slot", False):
            request_slots.release()


def _register_error_handler(app: Flask, context: AppContext) -> None:
    @app.errorhandler(Exception)
    def handle_error(error: Exception) -> Response:
        status_code, message = _describe_error(error, context.settings)
        if g.get("is_authenticated") and request.url_rule:
            # Routes set g.project_id and g.task_id as soon as they are known.
            source = f"Task {g.task_id}" if g.get("task_id") else request.url_rule
            context.error_log.record_error(g.get("project_id"), f"{source}: {message}")
        response = jsonify(error=message)
        response.status_code = status_code
        if status_code == 401:
            response.headers["WWW-Authenticate"] = 'Basic realm="fourclick"'
        return response


def _describe_error(error: Exception, settings: Settings) -> tuple[int, str]:
    """Return the HTTP status code and the client-facing message. Unexpected errors are logged."""
    if isinstance(error, FourclickError):
        return error.status_code, str(error)
    if isinstance(error, RequestEntityTooLarge):
        return 413, f"The request body exceeds {settings.fourclick_max_body_mb:g} MB (FOURCLICK_MAX_BODY_MB)."
    if isinstance(error, HTTPException):
        return error.code or 400, str(error.description)
    if isinstance(error, OSError) and error.strerror:
        return 503, f"A file operation failed in the backend: {error.strerror}."
    log.error("Unhandled error in %s.", request.endpoint, exc_info=error)
    return 500, "Internal error. See the backend's log."


def _register_metrics(app: Flask) -> None:
    registry = prometheus_client.CollectorRegistry()
    prometheus_client.ProcessCollector(registry=registry)
    request_seconds = prometheus_client.Histogram(
        "fourclick_request_seconds", "Request latency.", ["route", "status"], registry=registry
    )
    requests_running = prometheus_client.Gauge(
        "fourclick_requests_running", "Requests that are running or waiting.", registry=registry
    )

    @app.before_request
    def start_timer() -> None:
        g.start_time = time.perf_counter()
        requests_running.inc()

    @app.after_request
    def record_latency(response: Response) -> Response:
        requests_running.dec()
        elapsed_seconds = time.perf_counter() - g.start_time
        request_seconds.labels(request.url_rule or "other", response.status_code).observe(elapsed_seconds)
        return response

    @app.get("/metrics", endpoint="metrics")
    def get_metrics() -> Response:
        return Response(prometheus_client.generate_latest(registry), content_type=prometheus_client.CONTENT_TYPE_LATEST)
