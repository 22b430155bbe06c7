"""Conversion of a finished task's annotation to detector examples."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ml_backend.errors import InputError
from ml_backend.label_studio.converters.predictions import TaskImage, list_fourclick_predictions, parse_labeled_box
from ml_backend.label_studio.converters.regions import (
    has_leftover_clicks,
    region_to_shape,
)
from ml_backend.label_studio.schemas import ResultSet, Task
from ml_backend.preannotation.few_shot.labels import LabeledObject
from ml_backend.structures.boxes import Box, boxes_to_array, pairwise_iou
from training.continuous.examples import ExampleImage
from training.datasets.class_conflicts import ClassResolver
from training.datasets.label_studio import add_annotated_image, group_regions_by_image
from training.datasets.structures import Dataset, ImageRecord

_SAME_OBJECT_IOU = 0.5


def convert_annotation(
    task: Task, annotation: ResultSet, task_image: TaskImage, index: int, image_path: Path
) -> ExampleImage:
    """Convert the part of `annotation` that is on `task_image`.

    Args:
        task: Provides the prediction that the annotation started from.
        annotation: A reviewed annotation of `task`.
        task_image: One image of `task`.
        index: The index of `task_image` in the result of `list_task_images`.
        image_path: The downloaded image, with its SHA-256 as the file name.

    Raises:
        InputError: The image is unreadable, or the annotation is for another size or orientation.
    """
    image_tag = task_image.image_tag
    dataset = Dataset()
    regions_by_image = group_regions_by_image(dataset, annotation, {image_tag.name: image_tag})
    regions = regions_by_image[image_tag.name, task_image.item_index or 0]
    class_resolver = ClassResolver(image_tag.class_aliases, image_tag)
    image_record = add_annotated_image(dataset, image_path, regions, task.id, class_resolver)
    if image_record is None:
        raise InputError(f"{next(reversed(dataset.notes)).removeprefix('images skipped: ').capitalize()}.")
    objects = [LabeledObject(instance.label, instance.box, instance.rle) for instance in image_record.instances]
    boxes, has_unknown_box = _parse_boxes(annotation, task_image, image_record)
    objects += [labeled for labeled in boxes if not _overlaps_object(labeled.box, objects)]

    has_skipped_shape = any(note.startswith("shapes skipped") for note in dataset.notes)
    # Leftover clicks mark an object without a shape, possibly one whose prediction was deleted in order to redraw it.
    is_exhaustive = not (
        has_unknown_box or has_skipped_shape or has_leftover_clicks(annotation.result, {image_tag.name: image_tag})
    )
    is_exhaustive &= task.data.get("exhaustive") is not False
    predicted_boxes = _list_predicted_boxes(task, annotation, task_image, image_record) if is_exhaustive else []
    return ExampleImage(
        sha256=image_path.name,
        index=index,
        objects=objects,
        negatives=[box for box in predicted_boxes if not _overlaps_object(box, objects)],
        is_exhaustive=is_exhaustive,
    )


def _parse_boxes(
    annotation: ResultSet, task_image: TaskImage, image_record: ImageRecord
) -> tuple[list[LabeledObject], bool]:
    """Return the rectangles as objects, and whether any was skipped because it is malformed or has no known class."""
    regions = task_image.find_regions(annotation, "rectangle")
    objects = []
    for region in regions:
        with suppress(InputError):
            if labeled_box := parse_labeled_box(task_image, region, (image_record.width, image_record.height)):
                objects.append(LabeledObject(*labeled_box))
    return objects, len(objects) < len(regions)


def _list_predicted_boxes(
    task: Task, annotation: ResultSet, task_image: TaskImage, image_record: ImageRecord
) -> list[Box]:
    """Return the boxes of the polygons that `annotation` started from, or else of fourclick's newest prediction."""
    predictions = list_fourclick_predictions(task)
    parents = [prediction for prediction in predictions if prediction.id == annotation.parent_prediction]
    regions = task_image.find_regions(next(reversed(parents or predictions), None), "polygon")
    shapes = [region_to_shape(region, (image_record.width, image_record.height)) for region in regions]
    return [Box(*shape.bounds) for shape in shapes if not shape.is_empty]


def _overlaps_object(box: Box, objects: Sequence[LabeledObject]) -> bool:
    ious = pairwise_iou(boxes_to_array([box]), boxes_to_array([labeled.box for labeled in objects]))
    return bool((ious > _SAME_OBJECT_IOU).any())
