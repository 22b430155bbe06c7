"""Conversion from a task to pre-annotation requests, and between image predictions and result items."""

import io
from dataclasses import astuple, dataclass

from ml_backend.formats.images import read_image_size
from ml_backend.label_studio.converters.prompts import parse_box
from ml_backend.label_studio.converters.regions import (
    Provenance,
    create_result_items,
    get_provenance,
    make_region_id,
    region_to_shape,
    serialize_prediction,
)
from ml_backend.label_studio.labeling_config import ImageTag
from ml_backend.label_studio.schemas import Region, ResultItem, ResultSet, Task, parse_regions
from ml_backend.modeling.checkpoint import VERSION_PATTERN
from ml_backend.preannotation.executor import ImageRequest
from ml_backend.preannotation.instances import ImagePrediction, InstancePrediction, compute_task_score
from ml_backend.structures.boxes import Box
from ml_backend.structures.predictions import PolygonPrediction

INCOMPLETE_SUFFIX = "-incomplete"
"""Appended to the `model_version` of a prediction that lacks classes because a detector's download failed."""
QUEUED_VERSION = "fourclick-next"
"""The `model_version` of the prediction that places a task in active learning's queue."""
DEQUEUED_VERSION = "fourclick-dequeued"
QUEUE_VERSIONS = frozenset({QUEUED_VERSION, DEQUEUED_VERSION})
BOX_ITEM_TYPES = ("rectangle", "rectanglelabels")


@dataclass(frozen=True)
class TaskImage:
    """One image of a task. `item_index` is its index in a `valueList`, or None for a single image."""

    image_tag: ImageTag
    item_index: int | None
    url: str

    def find_regions(self, result_set: ResultSet | None, *tools: str) -> list[Region]:
        """Return the regions of `result_set` that were drawn on this image with one of `tools`."""
        regions = parse_regions(result_set.result, *tools) if result_set else []
        return [region for region in regions if region.is_on_image(self.image_tag.name, self.item_index)]


def list_task_images(task: Task, image_tags: dict[str, ImageTag]) -> list[TaskImage]:
    return [
        TaskImage(image_tag, item_index, image_tag.get_image_url(task.data, item_index))
        for image_tag in image_tags.values()
        for item_index in image_tag.list_item_indices(task.data)
    ]


def _is_fourclick_prediction(prediction: ResultSet) -> bool:
    version = (prediction.model_version or "").removesuffix(INCOMPLETE_SUFFIX)
    return version in QUEUE_VERSIONS or VERSION_PATTERN.fullmatch(version) is not None


def list_fourclick_predictions(task: Task) -> list[ResultSet]:
    """List the task's predictions of any fourclick model version, oldest first."""
    predictions = filter(_is_fourclick_prediction, task.predictions or [])
    return sorted(predictions, key=lambda prediction: prediction.updated_at or "")


def select_reviewed_annotation(task: Task) -> ResultSet | None:
    """Return the ground truth, or else the newest annotation that is not an unreviewed copy of a prediction."""
    return next((annotation for annotation in task.completed_annotations if _is_reviewed(annotation)), None)


def _is_reviewed(annotation: ResultSet) -> bool:
    """The editor sends `lead_time` with every submit and update, so an annotation without it came through the API.

    Such an annotation is a user's import, unless it was made from a prediction: by `preannotate --as-annotations`, or
    by Label Studio's Create Annotations From Predictions, which sets `parent_prediction`.
    """
    if annotation.lead_time or annotation.ground_truth:
        return True
    return annotation.parent_prediction is None and not any(map(_is_preannotation_item, annotation.result))


def _is_preannotation_item(item: ResultItem) -> bool:
    match item:
        case {"meta": {"fourclick": {"clicks": 0}}}:
            return True
    return False


def find_box_source(task: Task) -> ResultSet | None:
    """Find the result set whose boxes should be segmented.

    This is the first of `task.completed_annotations` that has boxes. For a task without completed annotations, it is
    the last prediction of another model that has boxes.
    """
    candidates = task.completed_annotations or [
        prediction for prediction in reversed(task.predictions or []) if not _is_fourclick_prediction(prediction)
    ]
    for result_set in candidates:
        if any(item.get("type") in BOX_ITEM_TYPES for item in result_set.result):
            return result_set
    return None


def build_image_request(task_image: TaskImage, content: bytes, box_source: ResultSet | None) -> ImageRequest:
    """Build a request to segment the boxes of `box_source`, or to run detection if it is None."""
    image_tag = task_image.image_tag
    if box_source is None:
        return ImageRequest(content, classes=image_tag.class_aliases)
    image_size = read_image_size(io.BytesIO(content))
    regions = task_image.find_regions(box_source, "rectangle")
    labeled_boxes = (parse_labeled_box(task_image, region, image_size) for region in regions)
    return ImageRequest(content, boxes=list(filter(None, labeled_boxes)))


def parse_labeled_box(task_image: TaskImage, region: Region, image_size: tuple[int, int]) -> tuple[str, Box] | None:
    """Return a rectangle's output class and its box in image pixels, or None if it lies outside the image."""
    box = parse_box(region, image_size).prompt
    if not isinstance(box, Box) or min(box.width, box.height) <= 0:
        return None
    image_tag, label = task_image.image_tag, region.value.label
    if image_tag.has_output:
        label = image_tag.resolve_class(image_tag.get_control(region.from_name), label)
    return label or "object", box


def to_result_items(
    task: Task, task_image: TaskImage, prediction: ImagePrediction, model_version: str, source_id: str
) -> list[ResultItem]:
    """Serialize the instances of one image.

    Region ids depend only on the task, the image, `source_id` (the id of the box source) and the instance index, so a
    later run can recognize an annotation that it has already created.
    """
    image_tag, item_index = task_image.image_tag, task_image.item_index
    result_items = []
    for index, instance in enumerate(prediction.instances):
        region_id = make_region_id(f"{task.id} {image_tag.name} {item_index} {source_id} {index}")
        crop = instance.polygon.crop
        result_items += serialize_prediction(
            create_result_items(region_id, image_tag, instance.label, item_index),
            PolygonPrediction(instance.polygon.shape, instance.score),
            prediction.size,
            Provenance(model=model_version, clicks=0, crop=astuple(crop) if crop else None),
            image_tag.outputs_brush_masks,
            region_id,
        )
    return result_items


def compute_prediction_score(image_predictions: list[ImagePrediction]) -> float:
    """Return the score that Label Studio displays as a task's confidence: the mean score of its instances.

    Without instances, it is the detector's certainty mapped to (0.5, 1].
    """
    scores = [instance.score for prediction in image_predictions for instance in prediction.instances]
    if scores:
        return round(sum(scores) / len(scores), 4)
    uncertainty = sum(prediction.uncertainty for prediction in image_predictions)
    return round((1 + compute_task_score(uncertainty)) / 2, 6)


def parse_stored_prediction(task_image: TaskImage, prediction: ResultSet) -> ImagePrediction | None:
    """Reconstruct an earlier run's output for one image, or return None if the image must be processed again.

    Reconstruction requires at least one polygon, a stored image size, and no multi-part instances.
    """
    regions = [region for region in task_image.find_regions(prediction, "polygon") if get_provenance(region)]
    if not regions or any(
        region.parent_id or not (region.original_width and region.original_height) for region in regions
    ):
        return None
    image_size = (regions[0].original_width or 0, regions[0].original_height or 0)
    instances = []
    for region in regions:
        polygon = PolygonPrediction(region_to_shape(region, image_size), region.result_items[0].get("score") or 0)
        instances.append(InstancePrediction(region.value.label or "object", polygon, polygon.score))
    return ImagePrediction(image_size, instances, uncertainty=0)
