"""Resolves a project's active version to a loaded model.

`project.json` is read on every lookup, so all replicas that share MODEL_DIR serve the same version.
"""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from cachetools import LRUCache

from ml_backend.errors import WeightsError
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, ModelBundle, load_model
from ml_backend.projects.error_log import ErrorLog
from ml_backend.projects.schemas import BASE_VERSION
from ml_backend.projects.store import ProjectStore
from ml_backend.utils.cache import SizeBoundedCache

log = logging.getLogger(__name__)
MAX_LOADED_PIPELINES = 8
MAX_LOADED_MODELS = 32
LOAD_TIMEOUT_SECONDS = 2
"""How long a request waits for a new version to compile before the previous version serves it."""
LOAD_RETRY_SECONDS = 60


def load_latest_valid(
    project: ProjectStore, load_version: Callable[[str], ModelBundle], report_error: Callable[[str], None]
) -> ModelBundle | None:
    """Load the active version or, if it is corrupt, its newest valid predecessor. None selects the base model."""
    try:
        history = project.read_record().history
    except WeightsError as error:
        report_error(str(error))
        return None
    for version in reversed(history):
        if version == BASE_VERSION:
            break
        try:
            return load_version(version)
        except WeightsError as error:
            report_error(f"Version {version} cannot be loaded, so the previous version is served. {error}")
    return None


def load_active_model(project: ProjectStore, base_model_directory: Path | None) -> ModelBundle:
    """Load the project's active version. `base_model_directory=None` selects the default model as the base model."""
    model = load_latest_valid(project, project.load_version, log.warning)
    return model or load_model(base_model_directory or DEFAULT_MODEL_DIRECTORY)


class ModelRegistry:
    """Caches the models and compiled pipelines of all projects. `project_id=None` selects the base model."""

    def __init__(self, store_directory: Path, base_pipeline: SegmentationPipeline, error_log: ErrorLog) -> None:
        self.store_directory = store_directory
        self.base_pipeline = base_pipeline
        self._error_log = error_log
        self._models = SizeBoundedCache[ModelBundle](MAX_LOADED_MODELS, lambda _: 1)
        self._pipelines_by_version: LRUCache[str, Future[SegmentationPipeline]] = LRUCache(MAX_LOADED_PIPELINES)
        self._last_pipeline_by_project: LRUCache[int, SegmentationPipeline] = LRUCache(MAX_LOADED_PIPELINES)
        self._executor = ThreadPoolExecutor(1, "model-loader")
        self._next_retry_time = 0.0
        self._lock = threading.Lock()

    def get_model(self, project_id: int | None) -> ModelBundle:
        """Return the weights of the active version, without compiling them."""
        if project_id is None:
            return self.base_pipeline.model
        project = ProjectStore(self.store_directory, project_id)

        def load_version(version: str) -> ModelBundle:
            cache_key = _compute_directory_signature(project.get_version_directory(version))
            return self._models.get_or_compute(cache_key, lambda: project.load_version(version))

        model = load_latest_valid(project, load_version, partial(self._error_log.record_error, project_id))
        return model or self.base_pipeline.model

    def get_pipeline(self, project_id: int | None) -> SegmentationPipeline:
        """Return the active version's pipeline, or the project's previous pipeline if that is not ready in time."""
        if project_id is None:
            return self.base_pipeline
        model = self.get_model(project_id)
        with self._lock:
            pipeline = self._last_pipeline_by_project.get(project_id)
        try:
            pipeline = self._get_pipeline_future(model).result(LOAD_TIMEOUT_SECONDS if pipeline else None)
        except TimeoutError:
            pass
        except Exception as error:  # For example, the disk that holds the engine's cache is full.
            self._error_log.record_error(project_id, f"Version {model.version} failed to compile: {error}")
        with self._lock:
            self._last_pipeline_by_project[project_id] = pipeline = pipeline or self.base_pipeline
        return pipeline

    def preload_models(self) -> None:
        """Start compiling the active versions of recently used projects, and retry failed compilations."""
        with self._lock:
            project_ids = list(self._last_pipeline_by_project)
        for project_id in project_ids:
            model = self.get_model(project_id)
            future = self._get_pipeline_future(model)
            if future.done() and future.exception() and time.monotonic() > self._next_retry_time:
                self._next_retry_time = time.monotonic() + LOAD_RETRY_SECONDS
                with self._lock:
                    self._pipelines_by_version.pop(model.version, None)

    def _get_pipeline_future(self, model: ModelBundle) -> Future[SegmentationPipeline]:
        with self._lock:
            if model.version not in self._pipelines_by_version:
                if model is self.base_pipeline.model:
                    future = Future[SegmentationPipeline]()
                    future.set_result(self.base_pipeline)
                else:
                    future = self._executor.submit(self._compile_pipeline, model)
                self._pipelines_by_version[model.version] = future
            return self._pipelines_by_version[model.version]

    def _compile_pipeline(self, model: ModelBundle) -> SegmentationPipeline:
        with self._lock:
            loaded_pipelines = [self.base_pipeline, *self._last_pipeline_by_project.values()]
        for pipeline in loaded_pipelines:  # A detector update keeps the segmenter, so it needs no compilation.
            if pipeline.model.segmenter.metadata.sha256 == model.segmenter.metadata.sha256:
                return pipeline.with_model(model)
        pipeline = self.base_pipeline.with_model(model)
        pipeline.warm_up()
        return pipeline


def _compute_directory_signature(directory: Path) -> Hashable:
    """Return a cache key that changes whenever a file in `directory` changes."""
    try:
        stat_results = {path.name: path.stat() for path in sorted(directory.iterdir())}
    except OSError:
        return (directory,)
    return directory, *((name, result.st_ctime_ns, result.st_size) for name, result in stat_results.items())
