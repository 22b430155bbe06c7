"""Conversion of Label Studio annotations to instances."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ml_backend.errors import InputError
from ml_backend.label_studio.client.image_loader import get_file_name
from ml_backend.label_studio.converters.brush_rle import decode_brush_rle
from ml_backend.label_studio.converters.prompts import get_stroke_type, parse_box
from ml_backend.label_studio.converters.regions import (
    get_provenance,
    is_first_suggestion,
    is_unedited,
)
from ml_backend.label_studio.labeling_config import ImageTag
from ml_backend.label_studio.schemas import Region, ResultItem, ResultSet, Task, group_by_region, parse_regions
from ml_backend.structures.boxes import Box
from training.datasets.class_conflicts import ClassResolver
from training.datasets.label_studio_items import convert_ellipse_item, is_classification, parse_attributes
from training.datasets.shapes import merge_mask
from training.datasets.splits import SPLIT_NAMES, parse_split_name
from training.datasets.structures import (
    DEFAULT_LABEL,
    ROTATED_BOX_NOTE,
    SIZE_MISMATCH_NOTE,
    UNNAMED_CLASS_NOTE,
    BoxInstance,
    Dataset,
    ImageRecord,
    Instance,
)

CLASS_CONFLICT_NOTE = "regions with several classes: the first is used"
CLASS_RESOLVED_NOTE = "regions with two classes: resolved to the class that was chosen last"
_UNSUPPORTED_TOOLS = {"bitmask", "vector"}
_ASPECT_RATIO_TOLERANCE = 0.01
# Label Studio prefixes the name of an uploaded file with eight random hexadecimal digits.
_UPLOAD_PREFIX_PATTERN = re.compile(r"(upload/\d+/)[0-9a-f]{8}-")


def get_original_name(task: Task, image_url: str) -> str | None:
    """Return the `file_name` data field, or else the name in the URL without Label Studio's upload prefix."""
    if isinstance(file_name := task.data.get("file_name"), str) and file_name.strip():
        return file_name
    return PureWindowsPath(remove_upload_prefix(get_file_name(image_url))).name or None


def remove_upload_prefix(file_name: str) -> str:
    return _UPLOAD_PREFIX_PATTERN.sub(r"\1", file_name)


def get_imported_group(task: Task) -> Any:
    """Return the `group` data field of a task from `fourclick import`. In other tasks it may mean anything."""
    return task.data.get("group") if "file_name" in task.data else None


def apply_task_data(dataset: Dataset, image: ImageRecord, task: Task) -> None:
    """Apply the `split` and `exhaustive` data fields."""
    if split_name := str(task.data.get("split") or "").strip():
        image.split = parse_split_name(split_name)
        if image.split is None:
            dataset.notes[f"`split` data fields ignored: not one of {', '.join(SPLIT_NAMES)}"] += 1
    if task.data.get("exhaustive") is False:
        image.exhaustive = image.is_partially_read = False


def describe_incomplete_task(task: Task) -> str:
    """Return the note for a task without a completed annotation."""
    is_rejected = any(annotation.last_action == "rejected" for annotation in task.annotations or [])
    return f"tasks skipped: {'rejected by a reviewer' if is_rejected else 'no completed annotation'}"


def select_image_items(annotation: ResultSet, tag_name: str, item_index: int | None) -> list[ResultItem]:
    """Return the result items of one image. A classification without `item_index` applies to every item of a list."""
    return [
        item
        for item in annotation.result
        if item.get("to_name") == tag_name
        and (
            (item.get("item_index") or 0) == (item_index or 0)
            or (item.get("item_index") is None and is_classification(item))
        )
    ]


def read_annotated_image(
    dataset: Dataset, path: Path | None, items: list[ResultItem], task_id: int | None, class_resolver: ClassResolver
) -> ImageRecord | None:
    """Add an image with the masks, boxes and attributes in `items`, which are the result items of that image."""
    image_tag = class_resolver.image_tag
    parse_log = Dataset()
    regions = _parse_mask_regions(parse_log, items, image_tag)
    dataset.notes += parse_log.notes
    image = add_annotated_image(dataset, path, regions, task_id, class_resolver)
    if image is None:
        return None
    if any(note.startswith("shapes skipped") for note in parse_log.notes):
        image.mark_partially_read()
    for region_items in group_by_region(items):
        with dataset.skip_malformed_shape(image):
            if all(map(is_classification, region_items)):
                image.attributes |= parse_attributes(region_items, image_tag)
            for region in parse_regions(region_items, "rectangle"):
                _add_rectangle(dataset, image, region, image_tag)
    dataset.merge_redundant_boxes(image)
    if class_resolver.class_names:  # a box without a class is a leftover prompt
        for box_instance in [instance for instance in image.box_instances if instance.label == DEFAULT_LABEL]:
            if DEFAULT_LABEL not in class_resolver.class_names:
                image.box_instances.remove(box_instance)
                dataset.skip_shape(image, "box without a class")
    if keypoint_count := sum(item.get("type") == "keypointlabels" and "is_positive" not in item for item in items):
        dataset.notes["keypoints ignored"] += keypoint_count
        if not image.all_instances:
            image.mark_partially_read()
    return image


def _add_rectangle(dataset: Dataset, image: ImageRecord, region: Region, image_tag: ImageTag | None) -> None:
    if _has_different_aspect_ratio(image, region):
        dataset.skip_shape(image, "annotated at a different size or orientation")
        return
    box = parse_box(region, (image.width, image.height)).prompt
    assert isinstance(box, Box)
    label = region.value.label
    if label and image_tag and image_tag.has_output:
        with suppress(InputError):  # a class that only boxes have keeps its name
            label = image_tag.resolve_class(image_tag.get_control(region.from_name), label)
    if region.value.rotation:
        dataset.notes[ROTATED_BOX_NOTE] += 1
    dataset.add_box(image, BoxInstance(label or DEFAULT_LABEL, box, parse_attributes(region.result_items, image_tag)))


def group_regions_by_image(
    dataset: Dataset, annotation: ResultSet, image_tags: dict[str, ImageTag]
) -> dict[tuple[str, int], list[Region]]:
    """Group the regions that have an area by (Image tag name, item index). Boxes and prompt strokes are excluded."""
    regions_by_image = defaultdict(list)
    for items in group_by_region(annotation.result):
        for region in _parse_mask_regions(dataset, items, image_tags.get(str(items[0].get("to_name")))):
            regions_by_image[region.to_name, region.item_index or 0].append(region)
    return regions_by_image


def _parse_mask_regions(dataset: Dataset, items: list[ResultItem], image_tag: ImageTag | None) -> list[Region]:
    regions = []
    for region_items in group_by_region(items):
        with dataset.skip_malformed_shape(None):
            tools = {str(item.get("type")).removesuffix("labels") for item in region_items}
            if "ellipse" in tools:
                region_items = [convert_ellipse_item(item) for item in region_items]
            parsed = parse_regions(region_items, "polygon", "brush") or parse_regions(region_items, "magicwand")
            regions += [region for region in parsed if not _is_prompt_stroke(region, image_tag)]
            for tool in tools & _UNSUPPORTED_TOOLS:
                dataset.skip_shape(None, f"unsupported type `{tool}`")
    return regions


def _is_prompt_stroke(region: Region, image_tag: ImageTag | None) -> bool:
    """A stroke whose control is no longer in the labeling config is recognized by its label."""
    has_control = image_tag is not None and image_tag.get_control(region.from_name) is not None
    return get_stroke_type(region, image_tag if has_control else None) is not None


def add_annotated_image(
    dataset: Dataset, path: Path | None, regions: list[Region], task_id: int | None, class_resolver: ClassResolver
) -> ImageRecord | None:
    """Add an image with the instances that `regions` describe. Return None, with a note, if the image is skipped.

    A region with several classes that `class_resolver` cannot resolve is added to `dataset.class_conflicts`.
    """
    image = dataset.add_image(path)
    if image is None:
        return None
    if any(_has_different_aspect_ratio(image, region) for region in regions):
        dataset.images.pop()
        dataset.notes[SIZE_MISMATCH_NOTE] += 1
        return None
    items_by_id = {region.id: region.result_items for region in regions}
    resolved_regions = [class_resolver.resolve_region(region) for region in regions]
    dataset.notes.update(
        CLASS_RESOLVED_NOTE
        for region, resolved in zip(regions, resolved_regions, strict=True)
        if resolved is not region
    )
    for parts in _group_linked_regions(resolved_regions):
        with dataset.skip_malformed_shape(image):
            instance = _create_instance(dataset, image, parts)
            if not parts[0].value.label and class_resolver.class_names:
                dataset.notes[UNNAMED_CLASS_NOTE] += 1
            for part in reversed(parts):
                instance.attributes |= parse_attributes(items_by_id.get(part.id, []), class_resolver.image_tag)
            conflicts = class_resolver.find_conflicts(parts, task_id)
            instance.candidate_classes = list(
                dict.fromkeys(name for conflict in conflicts for name in conflict.classes)
            )
            dataset.add_instance(image, instance)
            dataset.class_conflicts += conflicts
            dataset.notes.update([CLASS_CONFLICT_NOTE] * len(conflicts))
    return image


def _has_different_aspect_ratio(image: ImageRecord, region: Region) -> bool:
    """Coordinates are percentages, so they remain valid on a resized copy, but not on a rotated or cropped one."""
    width, height = region.original_width, region.original_height
    return bool(width and height and abs(width * image.height / (height * image.width) - 1) > _ASPECT_RATIO_TOLERANCE)


def _group_linked_regions(regions: list[Region]) -> list[list[Region]]:
    """Group regions into instances. A region whose `parentID` has the same class belongs to its parent's instance."""
    regions_by_id = {region.id: region for region in regions if region.id}
    parts_by_root = defaultdict(list)
    for index, region in enumerate(regions):
        root, visited_ids = region, {region.id}
        while (
            (parent := regions_by_id.get(root.parent_id or ""))
            and parent.id not in visited_ids
            and parent.value.label == root.value.label
        ):
            root = parent
            visited_ids.add(root.id)
        parts_by_root[root.id or index].append(region)
    return list(parts_by_root.values())


def _create_instance(dataset: Dataset, image: ImageRecord, parts: list[Region]) -> Instance:
    pixels_per_percent = np.array([image.width, image.height]) / 100
    polygons = [
        [np.reshape(part.value.points, (-1, 2)) * pixels_per_percent] for part in parts if part.tool == "polygon"
    ]
    instance = dataset.create_polygon_instance(image, parts[0].value.label or DEFAULT_LABEL, polygons)
    for brush_rle in filter(None, (part.value.rle for part in parts)):
        merge_mask(instance, decode_brush_rle(brush_rle, image.width, image.height))
    if any(map(get_provenance, parts)):
        instance.source_vertex_count = None
        instance.model_labelled = all(map(is_unedited, parts))
        instance.accepted = all(map(is_first_suggestion, parts))
    return instance
