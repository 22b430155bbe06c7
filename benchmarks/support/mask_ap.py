"""Mask AP50, computed with pycocotools."""

import io
from contextlib import redirect_stdout
from typing import Any

from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ml_backend.polygons.rasterize import Rle, shape_to_rle
from ml_backend.preannotation.instances import InstancePrediction
from training.datasets.structures import ImageRecord

ScoredMasks = list[tuple[str, float, Rle]]
"""The class, score and mask of each prediction in one image."""


def to_scored_masks(predictions: list[InstancePrediction], image_record: ImageRecord) -> ScoredMasks:
    size = (image_record.width, image_record.height)
    return [(item.label, item.score, shape_to_rle(item.polygon.shape, *size)) for item in predictions]


def compute_mask_ap50(
    image_records: list[ImageRecord], predictions: list[ScoredMasks], classes: list[str]
) -> dict[str, float]:
    """Return AP50 by class, over objects of every size. An image's `ignore` mask is a crowd region of each class."""

    def build_coco_index(rows: list[list[tuple[str, float, Rle, bool]]]) -> Any:
        annotations = [
            {"image_id": image_id, "category_id": classes.index(label), "segmentation": rle}
            | {"score": score, "iscrowd": int(crowd), "area": int(coco_mask.area(rle))}
            for image_id, row in enumerate(rows)
            for label, score, rle, crowd in row
            if label in classes
        ]
        coco = COCO()
        coco.dataset = {
            "images": [
                {"id": image_id, "width": record.width, "height": record.height}
                for image_id, record in enumerate(image_records)
            ],
            "categories": [{"id": index} for index in range(len(classes))],
            "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco

    ground_truth = [
        [(instance.label, 1.0, instance.rle, False) for instance in record.instances]
        + [(class_name, 1.0, record.ignore, True) for class_name in classes if record.ignore]
        for record in image_records
    ]
    with redirect_stdout(io.StringIO()):
        evaluator = COCOeval(
            build_coco_index(ground_truth),
            build_coco_index([[(*scored_mask, False) for scored_mask in row] for row in predictions]),
            "segm",
        )
        evaluator.params.iouThrs, evaluator.params.maxDets, evaluator.params.areaRng = [0.5], [1000], [[0, 1e10]]
        evaluator.evaluate()
        evaluator.accumulate()
    return {name: float(evaluator.eval["precision"][0, :, index].mean()) for index, name in enumerate(classes)}
