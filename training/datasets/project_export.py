"""Incremental export of a project's finished tasks to a COCO directory.

`.fourclick/TASK_ID.json` caches each task's conversion, so a later export converts and downloads only what changed.
"""

import hashlib
import json
import logging
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from ml_backend.errors import FourclickError, InputError, TransientUpstreamError
from ml_backend.formats.coco import (
    CocoFields,
    open_coco_writer,
    polygon_to_coco_fields,
    rle_to_coco_fields,
    validate_output_path,
)
from ml_backend.formats.images import normalize_image_file
from ml_backend.label_studio.client.image_loader import ImageLoader, get_file_name
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import FINISHED_FILTER, TaskQuery
from ml_backend.label_studio.converters.predictions import TaskImage, list_task_images
from ml_backend.label_studio.converters.regions import has_leftover_clicks
from ml_backend.label_studio.labeling_config import collect_class_aliases, parse_labeling_config
from ml_backend.label_studio.schemas import ProjectInfo, Task
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import Settings
from ml_backend.utils.files import write_atomic
from ml_backend.utils.locks import acquire_lock
from ml_backend.utils.progress import ProgressCallback
from ml_backend.utils.serialization import alias_fields
from training.datasets.class_conflicts import ClassResolver, log_class_conflicts
from training.datasets.label_studio import (
    apply_task_data,
    describe_incomplete_task,
    get_imported_group,
    get_original_name,
    read_annotated_image,
    select_image_items,
)
from training.datasets.splits import TEST_SPLIT, TRAIN_SPLIT, is_holdout_group
from training.datasets.structures import BoxInstance, ClassConflict, Dataset, ImageRecord, Instance

log = logging.getLogger(__name__)
RECORD_FORMAT_VERSION = 3
"""A record of another version is converted again, reusing its images."""
_STATE_DIRECTORY_NAME = ".fourclick"
_EXPORTED_IMAGE_PATTERN = re.compile(r"task\d+-[0-9a-f]{8}-.*")
_UPLOAD_URL_PATTERN = re.compile(r"upload/\d+/[0-9a-f]{8}-")
_MAX_FILE_STEM_LENGTH = 60
_CocoImage = tuple[CocoFields, list[tuple[str, CocoFields]]]
"""The fields of an image, and the class name and fields of each of its annotations."""


class _ImageFile(BaseModel):
    name: str
    sha256: str
    """The hash of the downloaded bytes, before EXIF orientation is applied."""


class _TaskRecord(BaseModel):
    """The cached conversion of one task."""

    model_config = alias_fields(input_hash="stamp")

    format: int = RECORD_FORMAT_VERSION
    input_hash: str = ""
    files: dict[str, _ImageFile] = {}
    """Keyed by the hash of the image URL, since a URL may contain secrets."""
    images: list[_CocoImage] = []
    notes: dict[str, int] = {}
    class_conflicts: list[ClassConflict] = []


@dataclass
class ExportSummary:
    task_count: int = 0
    changed_task_count: int = 0
    image_count: int = 0
    instance_count: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    class_conflicts: list[ClassConflict] = field(default_factory=list)


def export_project(
    settings: Settings,
    project_info: ProjectInfo,
    output_directory: Path,
    group_field: str | None,
    report_progress: ProgressCallback,
) -> ExportSummary:
    """Create or update the export of a project in `output_directory`.

    `group_field` names the task data field that identifies correlated images, which are assigned to the same split.
    It defaults to the project's option, and then to FOURCLICK_GROUP_FIELD.
    """
    state_directory = output_directory / _STATE_DIRECTORY_NAME
    output_directory.mkdir(parents=True, exist_ok=True)
    validate_output_path(output_directory / "annotations.json")
    state_directory.mkdir(exist_ok=True)
    with acquire_lock(state_directory / "lock", f"Another export is writing to {output_directory}."):
        owner_path = state_directory / "owner"
        owner = f"project {project_info.id} of {project_info.created_at}".encode()
        if owner_path.exists() and owner_path.read_bytes() != owner:
            raise InputError(f"{output_directory} contains the export of another project. Use another directory.")
        write_atomic(owner_path, owner)
        project_options = ProjectStore(settings.store_directory, project_info.id).read_record().options
        group_field = group_field or project_options.group_field or settings.fourclick_group_field
        return _ProjectExporter(settings, project_info, output_directory, group_field).run(report_progress)


class _ProjectExporter:
    def __init__(
        self, settings: Settings, project_info: ProjectInfo, output_directory: Path, group_field: str | None
    ) -> None:
        self._settings = settings
        self._label_config = project_info.label_config
        self._output_directory = output_directory
        self._image_directory = output_directory / "images"
        self._group_field = group_field
        self._task_query = TaskQuery(LabelStudioClient(settings), project_info.id)
        self._image_loader = ImageLoader(settings, batch_mode=True)
        image_tags = parse_labeling_config(project_info.label_config)
        self._image_tags = {name: tag for name, tag in image_tags.items() if tag.has_output}
        if not self._image_tags:
            raise InputError(f"Project {project_info.id} has no polygons or brush masks in its labeling config.")
        self._summary = ExportSummary()
        self._first_transient_error: TransientUpstreamError | None = None

    def run(self, report_progress: ProgressCallback) -> ExportSummary:
        summary = self._summary
        estimated_task_count = self._task_query.count_tasks(FINISHED_FILTER)
        self._image_directory.mkdir(exist_ok=True)
        referenced_paths: set[Path] = set()
        has_group_values = False
        with open_coco_writer(
            self._output_directory / "annotations.json",
            "Finished tasks from Label Studio",
            collect_class_aliases(self._image_tags),
        ) as writer:
            for task in self._task_query.iter_tasks(FINISHED_FILTER):
                if task.completed_annotations:
                    record = self._load_or_convert_task(task)
                    referenced_paths.add(self._get_record_path(task))
                    referenced_paths.update(self._image_directory / file.name for file in record.files.values())
                    for image_fields, annotations in record.images:
                        writer.add_image(image_fields, annotations)
                    summary.notes.update(record.notes)
                    summary.class_conflicts += record.class_conflicts
                    summary.task_count += 1
                    has_group_values |= self._compute_group_hash(task) is not None
                elif task.annotations:
                    summary.notes[describe_incomplete_task(task)] += 1
                report_progress("Exporting", summary.task_count / max(estimated_task_count, summary.task_count, 1))
            # Raising inside the block keeps the previous annotations.json.
            if self._first_transient_error and not writer.images:
                raise TransientUpstreamError(f"No image could be fetched. {self._first_transient_error}")
            if self._group_field and summary.task_count and not has_group_values:
                raise InputError(f"No finished task has the group field {self._group_field!r} in its data.")
            summary.image_count, summary.instance_count = len(writer.images), writer.annotation_count
        self._remove_stale_files(referenced_paths)
        log_class_conflicts(summary.class_conflicts)
        for note, count in summary.notes.items():
            log.warning("%d %s", count, note)
        return summary

    def _remove_stale_files(self, referenced_paths: set[Path]) -> None:
        """Remove the files of earlier exports that are no longer needed. Files that the user added are kept."""
        generated_paths = {
            *(path for path in self._image_directory.iterdir() if _EXPORTED_IMAGE_PATTERN.fullmatch(path.name)),
            *self._output_directory.glob(f"{_STATE_DIRECTORY_NAME}/*.json*"),
            *self._output_directory.glob("annotations.json.*.partial"),
        }
        for path in generated_paths - referenced_paths:
            path.unlink()

    def _get_record_path(self, task: Task) -> Path:
        return self._output_directory / _STATE_DIRECTORY_NAME / f"{task.id}.json"

    def _read_record(self, task: Task) -> _TaskRecord:
        """Return the task's cached record, or an empty record if it is missing or corrupt."""
        try:
            return _TaskRecord.model_validate_json(self._get_record_path(task).read_bytes())
        except (FileNotFoundError, ValidationError):
            return _TaskRecord()

    def _compute_group_hash(self, task: Task) -> str | None:
        value = task.data.get(self._group_field) if self._group_field else get_imported_group(task)
        return None if value in (None, "") else _compute_sha256(str(value).strip().encode())

    def _load_or_convert_task(self, task: Task) -> _TaskRecord:
        inputs = [task.data, task.completed_annotations[0].result, self._label_config, self._group_field]
        input_hash = _compute_sha256(json.dumps(inputs).encode())
        cached = self._read_record(task)
        cached_files = {key: file for key, file in cached.files.items() if (self._image_directory / file.name).exists()}
        if cached.input_hash != input_hash or cached.files != cached_files:
            self._summary.changed_task_count += 1
        elif cached.format == RECORD_FORMAT_VERSION:
            return cached
        return self._convert_task(task, input_hash, cached_files, is_edited=cached.input_hash != input_hash)

    def _convert_task(
        self, task: Task, input_hash: str, cached_files: dict[str, _ImageFile], is_edited: bool
    ) -> _TaskRecord:
        """Convert a task and cache the result. A failure is not cached, so the next export retries the task.

        If `is_edited`, cached images are downloaded again, since the new labels may describe a file that was replaced
        under the same URL. An upload has a unique URL and cannot be replaced.
        """
        record = _TaskRecord(input_hash=input_hash)
        dataset = Dataset()
        annotation = task.completed_annotations[0]
        try:
            for task_image in list_task_images(task, self._image_tags):
                url_hash = _compute_sha256(task_image.url.encode())
                if url_hash not in record.files:
                    cached_file = cached_files.get(url_hash)
                    if cached_file and (not is_edited or _UPLOAD_URL_PATTERN.search(get_file_name(task_image.url))):
                        record.files[url_hash] = cached_file
                    else:
                        record.files[url_hash] = self._save_image(task, task_image, url_hash, cached_file)
                file = record.files[url_hash]
                items = select_image_items(annotation, task_image.image_tag.name, task_image.item_index)
                image_path = self._image_directory / file.name
                class_resolver = ClassResolver(task_image.image_tag.class_aliases, task_image.image_tag)
                if image := read_annotated_image(dataset, image_path, items, task.id, class_resolver):
                    apply_task_data(dataset, image, task)
                    image.original_name = get_original_name(task, task_image.url)
                    record.images.append(self._to_coco_image(task, image, file))
        except FourclickError as error:
            log.warning("Skipping task %s: %s", task.id, error)
            if isinstance(error, TransientUpstreamError):
                self._first_transient_error = self._first_transient_error or error
            return _TaskRecord(files=cached_files | record.files, notes={"tasks skipped: image not readable": 1})
        record.notes = dataset.notes
        record.class_conflicts = dataset.class_conflicts
        write_atomic(self._get_record_path(task), record.model_dump_json().encode())
        return record

    def _save_image(
        self, task: Task, task_image: TaskImage, url_hash: str, cached_file: _ImageFile | None
    ) -> _ImageFile:
        """Download an image, and store it with its EXIF orientation applied."""
        content = self._image_loader.download_image(task_image.url, task.id)
        if cached_file and cached_file.sha256 == _compute_sha256(content):
            return cached_file
        if cached_file:
            self._summary.notes["images replaced: the file at the URL has changed"] += 1
        normalized_content, extension = normalize_image_file(content, self._settings.fourclick_max_pixels)
        stem = re.sub(r"[^\w.-]", "_", PurePosixPath(get_file_name(task_image.url)).stem)[-_MAX_FILE_STEM_LENGTH:]
        file_name = f"task{task.id}-{url_hash[:8]}-{stem}{extension}"
        write_atomic(self._image_directory / file_name, normalized_content)
        return _ImageFile(name=file_name, sha256=_compute_sha256(content))

    def _to_coco_image(self, task: Task, image: ImageRecord, file: _ImageFile) -> _CocoImage:
        result = task.completed_annotations[0].result
        group_hash = self._compute_group_hash(task) or file.sha256
        # A box or a leftover click indicates an object that has no polygon.
        has_only_boxes = not image.instances and any(str(item.get("type")).startswith("rectangle") for item in result)
        is_exhaustive = image.exhaustive or image.is_partially_read
        image_fields = {
            "file_name": file.name,
            "width": image.width,
            "height": image.height,
            "task": task.id,
            "group": group_hash[:16],
            "split": image.split or (TEST_SPLIT if is_holdout_group(group_hash) else TRAIN_SPLIT),
            "exhaustive": is_exhaustive and not (has_only_boxes or has_leftover_clicks(result, self._image_tags)),
        }
        optional_fields = {
            "original_file_name": image.original_name,
            "attributes": image.attributes,
            "boxes": [_to_box_fields(instance) for instance in image.box_instances],
            "has_skipped_shapes": image.is_partially_read,
        }
        image_fields |= {key: value for key, value in optional_fields.items() if value}
        return image_fields, [(instance.label, _to_coco_fields(instance)) for instance in image.instances]


def _to_coco_fields(instance: Instance) -> CocoFields:
    geometry = rle_to_coco_fields(instance.rle) if instance.shape is None else polygon_to_coco_fields(instance.shape)
    fields = geometry | {"model_labelled": instance.model_labelled, "accepted": instance.accepted}
    if instance.candidate_classes:
        fields["candidate_classes"] = instance.candidate_classes
    if instance.attributes:
        fields["attributes"] = instance.attributes
    return fields


def _to_box_fields(instance: BoxInstance) -> CocoFields:
    box = instance.box
    bbox = [round(value, 2) for value in (box.left, box.top, box.width, box.height)]
    return {"category": instance.label, "bbox": bbox, "attributes": instance.attributes}


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
