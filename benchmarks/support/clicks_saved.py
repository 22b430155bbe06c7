"""The clicks that pre-annotations save a simulated annotator, compared with four extreme clicks on every object."""

import numpy as np
from pycocotools import mask as coco_mask

from benchmarks.support.mask_ap import to_scored_masks
from ml_backend.formats.images import load_input_image
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.preannotation.instances import InstancePrediction
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import ExistingPolygon
from ml_backend.structures.prompts import PromptSequence
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.box_metrics import MANUAL_CLICK_COUNT, match_greedily
from training.evaluation.evaluator import EvaluationSample, create_predict_fn
from training.evaluation.mask_metrics import compute_iou

TARGET_IOU = 0.85


def compute_clicks_saved(
    pipeline: SegmentationPipeline, image_record: ImageRecord, predictions: list[InstancePrediction]
) -> list[tuple[float, int]]:
    """Return the score and the clicks saved of each prediction, best first. A false positive costs one click."""
    image = load_input_image(image_record.path)
    pred_rles = [rle for *_, rle in to_scored_masks(predictions, image_record)]
    gt_rles = [instance.rle for instance in image_record.instances]
    ious = np.reshape(coco_mask.iou(pred_rles, gt_rles, [0] * len(gt_rles)), (len(pred_rles), len(gt_rles)))
    savings = []
    for prediction, gt_index in zip(predictions, match_greedily(ious), strict=True):
        clicks_saved = -1
        if gt_index >= 0:
            instance = image_record.instances[gt_index]
            click_count = count_correction_clicks(pipeline, image, image_record, instance, prediction)
            clicks_saved = MANUAL_CLICK_COUNT - click_count
        savings.append((prediction.score, clicks_saved))
    return savings


def count_correction_clicks(
    pipeline: SegmentationPipeline,
    image: InputImage,
    image_record: ImageRecord,
    instance: Instance,
    prediction: InstancePrediction,
) -> int:
    """Count the clicks that reach TARGET_IOU or the four-click IoU, at most those of deleting and redrawing."""
    annotator = EvaluationSample(image_record, instance, 0).create_annotator()

    def score_mask(mask: np.ndarray) -> float:
        return compute_iou(mask, annotator.gt_mask, annotator.valid_mask)

    pred_mask, prompts = rasterize_shape(prediction.polygon.shape, *image.size), PromptSequence()
    target_iou = TARGET_IOU
    if score_mask(pred_mask) < target_iou:
        four_click_mask = create_predict_fn(pipeline, image, PolygonOptions())(annotator.sample_extreme_clicks())
        target_iou = min(target_iou, score_mask(four_click_mask))
    while score_mask(pred_mask) < target_iou:
        if len(prompts) == MANUAL_CLICK_COUNT or (prompt := annotator.sample_deepest_click(pred_mask, prompts)) is None:
            return 1 + MANUAL_CLICK_COUNT
        prompts += (prompt,)
        existing_polygon = ExistingPolygon(prediction.polygon.shape, prediction.polygon.crop)
        corrected = pipeline.segment(image, prompts, PolygonOptions(), existing_polygon)
        pred_mask = rasterize_shape(corrected.shape, *image.size)
    return len(prompts) + (prediction.label != instance.label)
