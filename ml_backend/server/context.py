"""State shared by all routes and background threads of one server."""

from dataclasses import dataclass, field
from typing import Self

from ml_backend.inference.pipeline import SegmentationPipeline, create_image_cache
from ml_backend.preannotation.similar.finder import SimilarObjectFinder
from ml_backend.projects.error_log import ErrorLog
from ml_backend.projects.model_registry import ModelRegistry
from ml_backend.projects.store import ProjectStore, list_projects
from ml_backend.settings import Settings
from ml_backend.structures.image import InputImage
from ml_backend.utils.cache import SizeBoundedCache


@dataclass(frozen=True)
class AppContext:
    settings: Settings
    model_registry: ModelRegistry
    error_log: ErrorLog
    image_cache: SizeBoundedCache[InputImage]
    similar_finder: SimilarObjectFinder = field(default_factory=SimilarObjectFinder)

    @classmethod
    def create(cls, settings: Settings, base_pipeline: SegmentationPipeline) -> Self:
        error_log = ErrorLog()
        model_registry = ModelRegistry(settings.store_directory, base_pipeline, error_log)
        return cls(settings, model_registry, error_log, create_image_cache(settings))

    def get_project(self, project_id: int) -> ProjectStore:
        return ProjectStore(self.model_registry.store_directory, project_id)

    def list_projects(self) -> list[ProjectStore]:
        return list_projects(self.model_registry.store_directory)
