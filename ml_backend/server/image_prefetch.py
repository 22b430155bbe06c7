"""Downloads and encodes a task's images before the first click."""

import threading
from concurrent.futures import ThreadPoolExecutor

from ml_backend.errors import FourclickError
from ml_backend.label_studio.client.image_loader import ImageLoader
from ml_backend.label_studio.labeling_config import ImageTag
from ml_backend.label_studio.schemas import Task
from ml_backend.server.context import AppContext

MAX_PENDING_IMAGES = 8


class ImagePrefetcher:
    def __init__(self, context: AppContext, image_loader: ImageLoader) -> None:
        self._context = context
        self._image_loader = image_loader
        self._executor = ThreadPoolExecutor(2, "image-prefetch")
        self._pending_slots = threading.BoundedSemaphore(MAX_PENDING_IMAGES)

    def prefetch_images(self, project_id: int | None, image_tags: dict[str, ImageTag], task: Task) -> None:
        """Start prefetching without blocking. Images beyond MAX_PENDING_IMAGES are loaded by their first click."""
        for image_tag in image_tags.values():
            if self._pending_slots.acquire(blocking=False):
                self._executor.submit(self._prefetch_image, project_id, image_tag, task)

    def _prefetch_image(self, project_id: int | None, image_tag: ImageTag, task: Task) -> None:
        try:
            pipeline = self._context.model_registry.get_pipeline(project_id)
            pipeline.prefetch_image(self._image_loader.load_image(image_tag.get_image_url(task.data, None), task.id))
        except FourclickError as error:
            self._context.error_log.record_error(project_id, f"Task {task.id}: {error}")
        finally:
            self._pending_slots.release()
