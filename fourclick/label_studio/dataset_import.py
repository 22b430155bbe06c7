"""Implementation of `fourclick import`. Call `check_training_package` before importing this module.

Label Studio creates a task and its annotation in one transaction, and each task's data has an `import_id`. The project
itself therefore records what was imported, and an interrupted import resumes from any machine.
"""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import PureWindowsPath
from urllib.parse import quote
from xml.etree.ElementTree import SubElement, indent, tostring

from fourclick.label_studio.attribute_controls import add_attribute_controls
from fourclick.label_studio.config_builder import build_labeling_config
from fourclick.label_studio.result_items import (
    find_box_label,
    parse_single_image_tag,
)
from fourclick.label_studio.task_builder import TaskBuilder
from ml_backend.errors import InputError
from ml_backend.label_studio.client.session import HttpStatusError, LabelStudioClient
from ml_backend.label_studio.client.tasks import TaskQuery, fetch_project
from ml_backend.label_studio.labeling_config import ImageTag, parse_xml
from ml_backend.settings import MEGABYTE, Settings
from ml_backend.utils.files import get_cache_directory
from ml_backend.utils.locks import acquire_lock
from ml_backend.utils.progress import ProgressCallback
from training.datasets.structures import Dataset, ImageRecord
from training.datasets.writers.common import read_image_file

log = logging.getLogger(__name__)
_PROJECT_DESCRIPTION = "Created by fourclick import."
_UPLOAD_EXTENSIONS = (".jpg", ".png", ".webp", ".bmp", ".gif")
_MAX_BATCH_IMAGES = 50  # Label Studio accepts 100 files and 250 MB per request
_MAX_BATCH_BYTES = 32 * MEGABYTE
_MAX_UPLOAD_STEM_LENGTH = 60
_TIMEOUT_SECONDS = 300


@dataclass
class ImportSummary:
    task_count: int = 0
    instance_count: int = 0
    existing_task_count: int = 0
    notes: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Upload:
    image: ImageRecord
    import_id: str
    file_name: str
    content: bytes


class DatasetImporter:
    def __init__(self, settings: Settings, dataset: Dataset, as_predictions: bool) -> None:
        self._client = LabelStudioClient(settings, _TIMEOUT_SECONDS)
        self._max_pixels = settings.fourclick_max_pixels
        self._dataset = dataset
        self._as_predictions = as_predictions
        self._summary = ImportSummary()

    def get_or_create_project(self, title: str) -> int:
        """Create a project with the dataset's classes, unless an earlier import created one with this title."""
        title = title.strip()
        response = self._client.request_json("GET", "api/projects/", params={"title": title, "page_size": 100})
        projects = [project for project in response["results"] if project["title"] == title]
        if len(projects) == 1 and projects[0]["description"] == _PROJECT_DESCRIPTION:
            return int(projects[0]["id"])
        if projects:
            raise InputError(
                f"Project {projects[0]['id']} already has the title {title!r}. "
                f"Pass --project {projects[0]['id']} to import into it, or another --title."
            )
        body = {"title": title, "description": _PROJECT_DESCRIPTION, "label_config": self._build_labeling_config()}
        try:
            return int(self._client.request_json("POST", "api/projects/", json=body)["id"])
        except HttpStatusError as error:
            if error.response.status_code == HTTPStatus.BAD_REQUEST and "title" in error.response.text:
                raise InputError(f"Label Studio needs a --title of 3 to 50 characters, got {len(title)}.") from None
            raise

    def import_tasks(self, project_id: int, report_progress: ProgressCallback) -> ImportSummary:
        """Create a task for each image that the project lacks. The labeling config is validated first."""
        labeling_config = fetch_project(self._client, project_id).label_config
        self._validate_labeling_config(parse_single_image_tag(labeling_config), project_id)
        task_builder = TaskBuilder(labeling_config, self._as_predictions, self._summary.notes)
        lock_name = hashlib.sha256(f"{self._client.base_url} {project_id}".encode()).hexdigest()
        with acquire_lock(
            get_cache_directory("imports") / lock_name, f"Another import into project {project_id} is running."
        ):
            tasks = TaskQuery(self._client, project_id).iter_tasks()
            existing_ids = Counter(str(task.data.get("import_id")) for task in tasks)
            for batch in self._iter_batches(existing_ids, report_progress):
                self._import_batch(project_id, task_builder, batch)
        for note, count in (+self._summary.notes).items():
            log.warning("%d %s", count, note)
        return self._summary

    def _build_labeling_config(self) -> str:
        root = parse_xml(build_labeling_config(self._dataset.class_names, strokes=False))
        if any(image.box_instances for image in self._dataset.images):
            labels = root.findall(".//PolygonLabels/Label")
            SubElement(root, "RectangleLabels", name="box", toName="image", smart="false").extend(labels)
        instances = [instance for image in self._dataset.images for instance in image.all_instances]
        add_attribute_controls(root, "image", (instance.attributes for instance in instances), per_region=True)
        add_attribute_controls(root, "image", (image.attributes for image in self._dataset.images), per_region=False)
        indent(root)
        return tostring(root, "unicode")

    def _validate_labeling_config(self, image_tag: ImageTag, project_id: int) -> None:
        if not re.fullmatch(r"\$\w+", image_tag.source):
            raise InputError(f"The Image tag's `value` must be a field, such as $image, got {image_tag.source!r}.")
        images = self._dataset.images
        shape_classes = {instance.label for image in images for instance in image.instances}
        if shape_classes and not image_tag.has_output:
            raise InputError(
                f"Project {project_id} has no polygon tool. `fourclick connect --project {project_id}` adds one."
            )
        if shape_classes and not image_tag.class_controls:
            raise InputError(f"Project {project_id} has no classes for its polygons. Add a PolygonLabels tag.")
        box_classes = {box.label for image in images for box in image.box_instances}
        for shape_name, class_names, resolve_class in (
            ("polygon", shape_classes, partial(image_tag.resolve_class, None)),
            ("RectangleLabels", box_classes, partial(find_box_label, image_tag)),
        ):
            if missing_names := [name for name in sorted(class_names) if not _is_resolvable(name, resolve_class)]:
                raise InputError(
                    f"Project {project_id} lacks the {shape_name} classes {', '.join(map(repr, missing_names))}. "
                    "Add them to its labeling config, or create a project with --title."
                )

    def _iter_batches(self, existing_ids: Counter[str], report_progress: ProgressCallback) -> Iterator[list[_Upload]]:
        """`existing_ids` counts tasks, because a dataset may contain the same file under one name in two splits."""
        images = self._dataset.images
        batch: list[_Upload] = []
        for index, image in enumerate(images):
            report_progress("Importing", index / len(images))
            source_name = PureWindowsPath(image.file_name)
            import_id = _compute_import_id(image)
            if existing_ids[import_id]:
                existing_ids[import_id] -= 1
                self._summary.existing_task_count += 1
            elif image_file := read_image_file(image, _UPLOAD_EXTENSIONS, self._max_pixels, self._summary.notes):
                content, extension = image_file
                stem = re.sub(r"[^A-Za-z0-9_-]", "_", source_name.stem)[-_MAX_UPLOAD_STEM_LENGTH:] or "image"
                batch.append(_Upload(image, import_id, stem + extension, content))
            if len(batch) == _MAX_BATCH_IMAGES or sum(len(upload.content) for upload in batch) >= _MAX_BATCH_BYTES:
                yield batch
                batch = []
        if batch:
            yield batch

    def _import_batch(self, project_id: int, task_builder: TaskBuilder, batch: list[_Upload]) -> None:
        route = f"api/projects/{project_id}"
        files = {str(index): (upload.file_name, upload.content) for index, upload in enumerate(batch)}
        response = self._client.request_json(
            "POST", f"{route}/import", params={"commit_to_project": "false"}, files=files
        )
        upload_ids = response["file_upload_ids"]
        stored_files = self._client.request_json("GET", f"{route}/file-uploads", params={"ids": json.dumps(upload_ids)})
        stored_paths = {file["id"]: file["file"] for file in stored_files}
        tasks = []
        for upload, upload_id in zip(batch, upload_ids, strict=True):
            image_url = quote(f"{self._client.base_url.path}data/{stored_paths[upload_id]}")
            tasks.append(
                task_builder.build_task(upload.image, upload.import_id, image_url) | {"file_upload_id": upload_id}
            )
        self._client.request_json("POST", f"{route}/import", json=tasks)
        self._summary.task_count += len(batch)
        self._summary.instance_count += sum(len(upload.image.all_instances) for upload in batch)


def _compute_import_id(image: ImageRecord) -> str:
    """Hash the file's stem and content, which are the same in every format of a dataset."""
    stem = PureWindowsPath(image.file_name).stem
    return hashlib.sha256(ascii(stem).encode() + image.path.read_bytes()).hexdigest()[:20]


def _is_resolvable(class_name: str, resolve_class: Callable[[str], object]) -> bool:
    try:
        resolve_class(class_name)
    except InputError:
        return False
    return True
