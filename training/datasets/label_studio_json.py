"""Reader for Label Studio's JSON export."""

import hashlib
import io
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from ml_backend.errors import FourclickError, InputError
from ml_backend.formats.images import IMAGE_EXTENSIONS, read_image
from ml_backend.label_studio.client.image_loader import ImageLoader, get_file_name
from ml_backend.label_studio.converters.regions import (
    has_leftover_clicks,
    list_item_labels,
)
from ml_backend.label_studio.schemas import Task
from ml_backend.settings import read_settings
from ml_backend.utils.files import get_cache_directory, write_atomic
from training.datasets.class_conflicts import ClassResolver, log_class_conflicts
from training.datasets.files import ImagePathResolver
from training.datasets.label_studio import (
    apply_task_data,
    describe_incomplete_task,
    get_imported_group,
    get_original_name,
    read_annotated_image,
    remove_upload_prefix,
    select_image_items,
)
from training.datasets.label_studio_items import is_classification
from training.datasets.structures import Dataset

_METADATA_FIELDS = ("split", "group")
_SHAPE_LABEL_TYPES = ("polygonlabels", "brushlabels", "ellipselabels", "rectanglelabels")


def read_export(document: list[dict[str, Any]], resolver: ImagePathResolver) -> Dataset:
    # A JSON export has no labeling config, so the classes are those that its shapes have.
    tasks = [Task.model_validate(task) for task in document]
    class_names = {
        label
        for task in tasks
        for annotation in task.completed_annotations
        for label in list_item_labels(annotation.result, *_SHAPE_LABEL_TYPES)
    }
    reader = _JsonExportReader(resolver, ClassResolver(class_names))
    for task in tasks:
        reader.read_task(task)
    log_class_conflicts(reader.dataset.class_conflicts)
    return reader.dataset


class _JsonExportReader:
    def __init__(self, path_resolver: ImagePathResolver, class_resolver: ClassResolver) -> None:
        self.dataset = Dataset()
        self._path_resolver = path_resolver
        self._class_resolver = class_resolver

    @cached_property
    def _image_loader(self) -> ImageLoader:
        return ImageLoader(read_settings(), batch_mode=True)

    def read_task(self, task: Task) -> None:
        if not task.completed_annotations:
            self.dataset.notes[describe_incomplete_task(task)] += 1
            return
        annotation = task.completed_annotations[0]
        shape_items = [item for item in annotation.result if "to_name" in item and not is_classification(item)]
        image_keys = dict.fromkeys((item["to_name"], item.get("item_index") or 0) for item in shape_items)
        if not image_keys:  # submitted without any region: the image is background
            image_keys = {
                (next((item["to_name"] for item in annotation.result if "to_name" in item), "image"), 0): None
            }
        for tag_name, item_index in image_keys:
            try:
                image_url = _find_image_url(task, tag_name, item_index)
            except InputError:
                if shape_items:
                    raise
                self.dataset.notes["tasks skipped: no region, and no single image URL"] += 1
                return
            path = self._find_local_image(image_url) or self._download_image(image_url, task)
            items = select_image_items(annotation, tag_name, item_index)
            if image := read_annotated_image(self.dataset, path, items, task.id, self._class_resolver):
                apply_task_data(self.dataset, image, task)
                image.original_name = get_original_name(task, image_url)
                group = get_imported_group(task)
                image.group = None if group in (None, "") else str(group)
                if has_leftover_clicks(items, image_tags={}):
                    image.mark_partially_read()

    def _find_local_image(self, image_url: str) -> Path | None:
        file_name = get_file_name(image_url)
        original_file_name = remove_upload_prefix(file_name)
        return self._path_resolver.resolve_path(file_name) or self._path_resolver.resolve_path(original_file_name)

    def _download_image(self, image_url: str, task: Task) -> Path | None:
        """Download the image into the cache, unless it is already there. Return None, with a note, on failure."""
        # The key changes with the annotation, since the file at the URL may have been replaced before that edit.
        cache_key = f"{read_settings().label_studio_url} {task.id} {image_url} {task.completed_annotations[0].result}"
        cache_path = get_cache_directory("images") / hashlib.sha256(cache_key.encode()).hexdigest()
        try:
            if not cache_path.exists():
                content = self._image_loader.download_image(image_url, task.id)
                read_image(io.BytesIO(content))  # raises on a login page or a truncated file, which must not be cached
                write_atomic(cache_path, content)
        except FourclickError as error:
            # Without the URL, failures with the same cause are counted under one note.
            self.dataset.notes[f"downloads failed: {error}".replace(image_url.partition("?")[0], "...")] += 1
            return None
        return cache_path


def _find_image_url(task: Task, tag_name: str, item_index: int) -> str:
    """Find the image URL in the task's data, by field name or file extension. A JSON export has no labeling config."""
    values = {
        key: value[item_index] if isinstance(value, list) and len(value) > item_index else value
        for key, value in task.data.items()
    }
    strings = {key: value for key, value in values.items() if isinstance(value, str) and key not in _METADATA_FIELDS}
    if tag_name in strings or len(strings) == 1:
        return strings.get(tag_name) or next(iter(strings.values()))
    image_urls = {
        value for value in strings.values() if PurePosixPath(get_file_name(value)).suffix.lower() in IMAGE_EXTENSIONS
    }
    if len(image_urls) > 1:
        image_urls.discard(strings.get("file_name", ""))
    if len(image_urls) != 1:
        raise InputError(
            f"Task {task.id} must have a data field named {tag_name!r} or exactly one image URL, "
            f"found {len(image_urls)} image URLs."
        )
    return image_urls.pop()
