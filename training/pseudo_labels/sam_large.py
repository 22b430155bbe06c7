"""A teacher that runs SAM 2.1 Large on the whole image. It also adds unannotated objects."""

import cv2
import numpy as np

from ml_backend.engines.base import Engine
from ml_backend.formats.images import read_image
from ml_backend.modeling.pretrained import SAM_LARGE
from ml_backend.polygons.rasterize import encode_rle
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.mask_metrics import compute_iou
from training.pseudo_labels.masks import DISCOVERED_LABEL, MIN_AGREEMENT_IOU, ignore_boundary_band, remove_small_regions
from training.pseudo_labels.sam_predictor import POSITIVE, FullImageSamPredictor, ImageEmbedding, box_to_points

TEACHER_IMAGE_SIZE = 768  # larger than COCO's images, at half the cost of 1024
_PROBE_POINT_COUNT = 8
_MIN_DISCOVERED_AREA = 1000
_MIN_PREDICTED_IOU = 0.85
_MIN_STABILITY_SCORE = 0.92
_MAX_OVERLAP_RATIO = 0.2


class SamLargeTeacher:
    def __init__(self, engine: Engine) -> None:
        self._predictor = FullImageSamPredictor(SAM_LARGE, engine, TEACHER_IMAGE_SIZE)

    def predict_instances(self, record: ImageRecord, instances: list[Instance]) -> list[Instance]:
        """Re-segment `instances`, and prompt at random unannotated points to discover further objects."""
        teacher = self._predictor
        embedding = teacher.embed_image(read_image(record.path))
        instances = [_refine_instance(teacher, embedding, instance) for instance in instances]
        covered_mask = np.zeros((record.height, record.width), bool)
        for instance in record.instances:
            covered_mask |= instance.decode_mask()
        rng = np.random.default_rng(record.filename_hash)
        for x, y in rng.uniform(0.1, 0.9, (_PROBE_POINT_COUNT, 2)) * (record.width, record.height):
            if covered_mask[int(y), int(x)]:
                continue
            if (mask := _discover_object(teacher, embedding, x, y, covered_mask)) is not None:
                instances.append(Instance(DISCOVERED_LABEL, encode_rle(mask), model_labelled=True))
                covered_mask |= mask
        return instances


def _refine_instance(teacher: FullImageSamPredictor, embedding: ImageEmbedding, instance: Instance) -> Instance:
    """Prompt with the instance's box. If no predicted mask agrees with the annotation, keep the annotation."""
    annotated_mask = instance.decode_mask()
    x, y, width, height = cv2.boundingRect(annotated_mask.view(np.uint8))
    box_points = box_to_points((x, y, x + width, y + height))
    for multimask_output in (False, True):
        mask_logits, _ = teacher.predict(embedding, box_points, multimask_output)
        masks = [remove_small_regions(embedding.logits_to_mask(logits)) for logits in mask_logits]
        best_mask = max(masks, key=lambda mask: compute_iou(mask, annotated_mask))
        if compute_iou(best_mask, annotated_mask) >= MIN_AGREEMENT_IOU:
            return Instance(instance.label, encode_rle(best_mask), model_labelled=True)
    return ignore_boundary_band(instance)


def _discover_object(
    teacher: FullImageSamPredictor, embedding: ImageEmbedding, x: float, y: float, covered_mask: np.ndarray
) -> np.ndarray | None:
    """Return the largest confident bool (H, W) mask at pixel (x, y) that is mostly outside `covered_mask`."""
    candidates = []
    mask_logits, iou_predictions = teacher.predict(embedding, [(x, y, POSITIVE)], multimask_output=True)
    for logits, iou_prediction in zip(mask_logits, iou_predictions, strict=True):
        mask = remove_small_regions(embedding.logits_to_mask(logits))
        # A mask that touches several image borders is usually background, such as sky or floor.
        touched_border_count = sum(border.any() for border in (mask[0], mask[-1], mask[:, 0], mask[:, -1]))
        is_stable = (logits > 1).sum() > _MIN_STABILITY_SCORE * (logits > -1).sum()
        if (
            iou_prediction > _MIN_PREDICTED_IOU
            and is_stable
            and touched_border_count <= 1
            and mask.sum() >= _MIN_DISCOVERED_AREA
            and covered_mask[mask].mean() < _MAX_OVERLAP_RATIO
        ):
            candidates.append(mask)
    return max(candidates, key=np.sum, default=None)
