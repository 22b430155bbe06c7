"""Combines generated regions with the annotation or prediction whose boxes they were generated from."""

import cv2
import numpy as np

from ml_backend.label_studio.converters.brush_rle import decode_brush_rle
from ml_backend.label_studio.converters.predictions import BOX_ITEM_TYPES, TaskImage, parse_labeled_box
from ml_backend.label_studio.converters.prompts import ImageSize, get_stroke_type
from ml_backend.label_studio.converters.regions import list_item_labels, region_to_shape
from ml_backend.label_studio.schemas import Region, ResultItem, ResultSet, group_by_region, parse_regions
from ml_backend.structures.boxes import Box, boxes_to_array, pairwise_iou

_CLASSIFICATION_TYPES = ("choices", "taxonomy", "textarea", "rating", "number", "datetime")
_BOX_VALUE_KEYS = ("x", "y", "width", "height", "rotation")
_SAME_OBJECT_IOU = 0.5


def list_classification_items(box_source: ResultSet) -> list[ResultItem]:
    """Return the result items that describe the task or an image, as opposed to a region."""
    groups = group_by_region(box_source.result)
    return [
        item for group in groups if all(item.get("type") in _CLASSIFICATION_TYPES for item in group) for item in group
    ]


def merge_with_box_source(
    task_image: TaskImage, box_source: ResultSet, generated_items: list[ResultItem], image_size: ImageSize
) -> list[ResultItem]:
    """Return the polygons or masks of `box_source`, and then the generated regions with their boxes' attributes.

    A generated region is dropped if `box_source` already has a shape for its object.
    """
    image_tag = task_image.image_tag
    output_tool = image_tag.output_control.type.removesuffix("labels")
    existing_regions = task_image.find_regions(box_source, output_tool)
    existing_boxes = boxes_to_array(
        [_compute_box(region, image_size) for region in existing_regions if not get_stroke_type(region, image_tag)]
    )
    rectangles = [
        (region, labeled_box[1])
        for region in task_image.find_regions(box_source, "rectangle")
        if (labeled_box := parse_labeled_box(task_image, region, image_size))
    ]
    rectangle_boxes = boxes_to_array([box for _, box in rectangles])
    # Each existing shape accounts for one rectangle, so that a neighboring object still gets its region.
    existing_ious = pairwise_iou(existing_boxes, rectangle_boxes)
    segmented_indices = {int(row.argmax()) for row in existing_ious if row.max(initial=0) > _SAME_OBJECT_IOU}

    result = [item for region in existing_regions for item in region.result_items]
    dropped_ids = set()
    for region in parse_regions(generated_items, output_tool):
        if region.parent_id or not rectangles:  # A linked part follows its parent.
            result += [] if region.parent_id in dropped_ids else region.result_items
            continue
        index = int(pairwise_iou(boxes_to_array([_compute_box(region, image_size)]), rectangle_boxes).argmax())
        if index in segmented_indices:
            dropped_ids.add(region.id)
        else:
            result += [*region.result_items, *_copy_attributes(task_image, rectangles[index][0], region)]
    return result


def _compute_box(region: Region, image_size: ImageSize) -> Box:
    """Return the bounding box of a polygon or brush region in image pixels. It has no area if the region is empty."""
    if region.value.rle:
        mask = np.ascontiguousarray(decode_brush_rle(region.value.rle, *image_size), np.uint8)
        left, top, width, height = cv2.boundingRect(mask)
        return Box(left, top, left + width, top + height)
    shape = region_to_shape(region, image_size)
    return Box(0, 0, 0, 0) if shape.is_empty else Box(*shape.bounds)


def _copy_attributes(task_image: TaskImage, rectangle: Region, region: Region) -> list[ResultItem]:
    """Return the rectangle's per-region items, other than its shape and its class, as items of `region`."""
    class_names = task_image.image_tag.class_aliases
    used_controls = {item["from_name"] for item in region.result_items}
    return [
        item
        | {"id": region.id, "value": {key: value for key, value in item["value"].items() if key not in _BOX_VALUE_KEYS}}
        for item in rectangle.result_items
        if item.get("type") not in BOX_ITEM_TYPES
        and item.get("from_name") not in used_controls
        and isinstance(item.get("value"), dict)
        and class_names.keys().isdisjoint(list_item_labels([item], "labels"))
    ]
