"""Conversion of a dataset's images to Label Studio tasks."""

from collections import Counter
from typing import Any

from fourclick.label_studio.attribute_controls import AttributeSerializer
from fourclick.label_studio.result_items import box_to_result_item, parse_single_image_tag, shape_to_result_items
from ml_backend.label_studio.converters.regions import Provenance, make_region_id
from ml_backend.label_studio.schemas import ResultItem
from ml_backend.structures.predictions import PolygonPrediction
from training.datasets.structures import BoxInstance, ImageRecord, Instance
from training.datasets.writers.common import count_ignore_masks, instance_to_shape

MODEL_VERSION = "imported"
_MIN_POLYGON_IOU = 0.995  # an exact trace of a mask has too many vertices to edit


class TaskBuilder:
    def __init__(self, labeling_config: str, as_predictions: bool, notes: Counter[str]) -> None:
        self._image_tag = parse_single_image_tag(labeling_config)
        self._attribute_serializer = AttributeSerializer(labeling_config, notes)
        self._as_predictions = as_predictions
        self._notes = notes

    def build_task(self, image: ImageRecord, import_id: str, image_url: str) -> dict[str, Any]:
        """Return a task for the import route. An unlabeled image gets no annotation, and a background an empty one."""
        data: dict[str, Any] = {"import_id": import_id, "file_name": image.file_name}
        data |= {key: value for key, value in (("split", image.split), ("group", image.group)) if value}
        data[self._image_tag.source.removeprefix("$")] = image_url
        result = self._attribute_serializer.to_result_items(image.attributes, None)
        for index, instance in enumerate(image.all_instances):
            region_id = make_region_id(f"{import_id} {index}")
            region_items = self._serialize_instance(region_id, instance, (image.width, image.height))
            result += region_items + self._attribute_serializer.to_result_items(instance.attributes, region_items[0])
        self._notes["ignore masks not imported"] += count_ignore_masks(image)
        if self._as_predictions and result:
            return {"data": data, "predictions": [{"result": result, "model_version": MODEL_VERSION}]}
        if self._as_predictions or not (result or image.exhaustive):
            return {"data": data}
        # An imported annotation defaults to ground truth, which would outrank every later annotation.
        annotation = {"result": result, "ground_truth": False}
        return {"data": data | ({} if image.exhaustive else {"exhaustive": False}), "annotations": [annotation]}

    def _serialize_instance(
        self, region_id: str, instance: Instance | BoxInstance, size: tuple[int, int]
    ) -> list[ResultItem]:
        image_tag = self._image_tag
        if isinstance(instance, BoxInstance):
            return [box_to_result_item(region_id, image_tag, instance.label, instance.box.to_polygon(), size)]
        shape = instance_to_shape(instance, 1 if image_tag.outputs_brush_masks else _MIN_POLYGON_IOU)
        prediction = PolygonPrediction(shape, 1 if instance.score is None else instance.score)
        provenance = None
        if instance.model_labelled:
            provenance = Provenance(model=MODEL_VERSION, clicks=0, corrections=int(not instance.accepted))
        return shape_to_result_items(region_id, image_tag, instance.label, prediction, size, provenance)
