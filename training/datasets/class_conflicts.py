"""Resolution and reporting of Label Studio regions that have more than one class.

The stock editor adds the selection of a Labels tag to a region as another result item. If that item disagrees with the
region's own class, either can be the intended one: the annotator may have pressed a class key, which changes only the
Labels item, or relabeled the region with the PolygonLabels tag, which leaves the Labels item unchanged.
"""

import logging
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from ml_backend.label_studio.converters.regions import list_item_labels, list_region_classes, resolve_region_class
from ml_backend.label_studio.labeling_config import STROKE_CLICK_TYPES, ControlTag, ImageTag
from ml_backend.label_studio.schemas import Region
from training.datasets.structures import ClassConflict

log = logging.getLogger(__name__)
MAX_DETAILED_TASKS = 20
_SHAPE_LABEL_TYPES = ("polygonlabels", "brushlabels")


def list_candidate_classes(region: Region, image_tag: ImageTag | None) -> list[str]:
    """List the distinct classes of a polygon or brush region, starting with `region.value.label`.

    Names that differ only in case are one class. `image_tag`, if the labeling config is known, also identifies aliases
    and Labels tags that contain attributes rather than classes.
    """
    classes_by_key: dict[str, str] = {}
    for item in sorted(region.result_items, key=lambda item: item.get("type") != region.type):
        item_type = item.get("type")
        if item_type not in (*_SHAPE_LABEL_TYPES, "labels"):
            continue
        control = image_tag.get_control(str(item.get("from_name"))) if image_tag else None
        if image_tag and control and is_attribute_control(control, image_tag):
            continue
        for label in list_item_labels([item], item_type):
            key = (control.get_display_value(label) if control else label).casefold()
            # The editor also adds the selected label of the prompt brush to an accepted polygon.
            is_prompt_label = region.tool == "polygon" and item_type == "brushlabels" and key in STROKE_CLICK_TYPES
            if not is_prompt_label:
                classes_by_key.setdefault(key, label)
    return list(classes_by_key.values())


def is_attribute_control(control: ControlTag, image_tag: ImageTag) -> bool:
    return control.type == "labels" and control not in (image_tag.class_selector, *image_tag.class_controls)


@dataclass(frozen=True)
class ClassResolver:
    """Resolves a conflict if the region's metadata shows which class was chosen last.

    Attributes:
        class_names: The classes that a region may have. A conflict is never resolved to another label.
        image_tag: The region's Image tag, or None if the labeling config is unknown.
    """

    class_names: Container[str]
    image_tag: ImageTag | None = None

    def resolve_region(self, region: Region) -> Region:
        """Return a copy of `region` with only its intended class, or `region` itself if that class is unknown."""
        classes = list_candidate_classes(region, self.image_tag)
        # The metadata cannot order several labels in one item, or the items of two PolygonLabels tags.
        if len(classes) < 2 or list_region_classes(region, classes) != classes:
            return region
        label = resolve_region_class(region, classes)
        if label is None or label not in self.class_names:
            return region
        label_key = region.type if region.type in _SHAPE_LABEL_TYPES else "labels"
        value = region.value.model_copy(update={label_key: [label]})
        return region.model_copy(update={"value": value, "result_items": []})

    def find_conflicts(self, regions: list[Region], task_id: int | None) -> list[ClassConflict]:
        return [
            ClassConflict(task_id, region.id, classes)
            for region in regions
            if len(classes := list_candidate_classes(region, self.image_tag)) > 1
        ]


def log_class_conflicts(conflicts: list[ClassConflict]) -> None:
    """Log one warning for each task. After MAX_DETAILED_TASKS tasks, one warning lists the remaining task ids."""
    descriptions_by_task = defaultdict(list)
    for conflict in conflicts:
        descriptions_by_task[conflict.task_id].append(
            f"region {conflict.region_id!r} has the classes {', '.join(map(repr, conflict.classes))} "
            f"and is labeled {conflict.classes[0]!r}"
        )
    task_ids = list(descriptions_by_task)
    for task_id in task_ids[:MAX_DETAILED_TASKS]:
        description = "; ".join(descriptions_by_task[task_id])
        log.warning("Task %s: %s. Keep only the intended class in Label Studio.", task_id, description)
    if remaining_task_ids := task_ids[MAX_DETAILED_TASKS:]:
        log.warning("Other tasks with several classes on one region: %s.", ", ".join(map(str, remaining_task_ids)))
