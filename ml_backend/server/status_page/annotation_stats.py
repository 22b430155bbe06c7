"""Annotation effort in a project's most recently updated finished tasks."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from statistics import median

from ml_backend.errors import InputError
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import FINISHED_FILTER, TaskQuery, fetch_project
from ml_backend.label_studio.converters.predictions import list_fourclick_predictions
from ml_backend.label_studio.converters.prompts import get_stroke_type
from ml_backend.label_studio.converters.regions import (
    compute_region_fingerprint,
    get_provenance,
    has_leftover_clicks,
    is_first_suggestion,
    list_region_classes,
)
from ml_backend.label_studio.labeling_config import ImageTag, collect_class_aliases, parse_labeling_config
from ml_backend.label_studio.schemas import Region, ResultSet, Task, parse_regions

RECENT_TASK_COUNT = 100


@dataclass
class ClickStats:
    object_count: int = 0
    click_count: int = 0
    accepted_count: int = 0
    """Objects submitted as first suggested: no correction, no manual edit and, for a pre-annotation, no new class."""


@dataclass
class AnnotationStats:
    project_title: str = ""
    finished_task_count: int = 0
    """In the whole project. The other fields cover only the tasks passed to `add_task`."""
    recent_task_count: int = 0
    by_version: dict[str, ClickStats] = field(default_factory=lambda: defaultdict(ClickStats))
    by_class: dict[str, ClickStats] = field(default_factory=lambda: defaultdict(ClickStats))
    relabeled_count: int = 0
    """Pre-annotations that were submitted with the predicted shape and another class."""
    task_seconds: list[float] = field(default_factory=list)
    """The `lead_time` of each task that has one."""
    object_seconds: list[float] = field(default_factory=list)
    """`lead_time` divided by the object count, for each task that has both."""
    leftover_click_task_ids: list[int] = field(default_factory=list)
    """Tasks that were submitted with prompts whose suggestion was not accepted."""

    # Medians, because `lead_time` keeps counting while an open editor is idle.
    @property
    def median_task_seconds(self) -> float | None:
        return median(self.task_seconds) if self.task_seconds else None

    @property
    def median_object_seconds(self) -> float | None:
        return median(self.object_seconds) if self.object_seconds else None

    def add_task(self, task: Task, image_tags: dict[str, ImageTag]) -> None:
        """Add the annotation that the export uses: the ground truth, or else the newest."""
        annotations = task.completed_annotations
        if not annotations:
            return
        self.recent_task_count += 1
        if any(has_leftover_clicks(annotation.result, image_tags) for annotation in annotations):
            self.leftover_click_task_ids.append(task.id or 0)
        annotation = annotations[0]
        objects = [region for region in _parse_shapes(annotation) if not _is_prompt_stroke(region, image_tags)]
        if annotation.lead_time and annotation.lead_time > 0:
            self.task_seconds.append(annotation.lead_time)
            if objects:
                self.object_seconds.append(annotation.lead_time / len(objects))
        class_names = collect_class_aliases(image_tags)
        predicted_classes = _get_predicted_classes(task, annotation, class_names)
        for region in objects:
            if provenance := get_provenance(region):
                is_accepted = is_first_suggestion(region)
                if is_accepted and provenance.clicks == 0:
                    classes = frozenset(list_region_classes(region, class_names))
                    is_accepted = classes in predicted_classes.get(provenance.shape_fingerprint, {classes})
                    self.relabeled_count += not is_accepted
                # Each submit can create a detector version, so the rows are by segmenter.
                segmenter_version = "-".join(provenance.model.split("-")[:2])
                for row in (self.by_version[segmenter_version], self.by_class[region.value.label or "object"]):
                    row.object_count += 1
                    row.click_count += provenance.clicks
                    row.accepted_count += is_accepted


def compute_annotation_stats(client: LabelStudioClient, project_id: int) -> AnnotationStats:
    project_info, task_query = fetch_project(client, project_id), TaskQuery(client, project_id)
    stats = AnnotationStats(project_info.title or "", task_query.count_tasks(FINISHED_FILTER))
    image_tags = parse_labeling_config(project_info.label_config)
    for task in task_query.fetch_first_tasks(RECENT_TASK_COUNT, "-updated_at", FINISHED_FILTER, all_fields=True):
        stats.add_task(task, image_tags)
    return stats


def _parse_shapes(result_set: ResultSet) -> list[Region]:
    """Return the polygon and brush regions, without the linked parts of another region."""
    try:
        return [region for region in parse_regions(result_set.result, "polygon", "brush") if not region.parent_id]
    except InputError:  # The export reports malformed regions.
        return []


def _is_prompt_stroke(region: Region, image_tags: dict[str, ImageTag]) -> bool:
    return region.to_name in image_tags and get_stroke_type(region, image_tags[region.to_name]) is not None


def _get_predicted_classes(
    task: Task, annotation: ResultSet, class_names: Container[str]
) -> dict[str, set[frozenset[str]]]:
    """Map the fingerprint of each pre-annotated shape to the class sets that it was predicted with.

    Only the annotation's parent prediction is read. If the task has no such prediction, all of fourclick's are.
    """
    predictions = list_fourclick_predictions(task)
    parents = [prediction for prediction in predictions if prediction.id == annotation.parent_prediction]
    predicted_classes = defaultdict(set)
    for prediction in parents or predictions:
        for region in _parse_shapes(prediction):
            predicted_classes[compute_region_fingerprint(region)].add(
                frozenset(list_region_classes(region, class_names))
            )
    return predicted_classes
