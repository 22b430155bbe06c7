"""A teacher that averages three predictions on a crop around each instance.

The members are the default model at both input sizes, and SAM 2.1 tiny's original decoder at the large size. Their
mean is more accurate than any one of them, and its boundary is finer than that of a mask of the whole image.
"""

import tempfile
from pathlib import Path

import cv2
import numpy as np

from ml_backend.engines.base import Engine
from ml_backend.formats.images import read_image
from ml_backend.inference.compiled_model import CompiledModel
from ml_backend.inference.embedding_cache import EmbeddingCache
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_checkpoint, save_checkpoint
from ml_backend.modeling.pretrained import SAM_TINY
from ml_backend.modeling.sam.network import SegmenterNetwork
from ml_backend.polygons.rasterize import encode_rle
from ml_backend.structures.constants import IMAGE_SIZE, LARGE_IMAGE_SIZE
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from training.core.state import to_numpy_state_dict
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.mask_metrics import compute_distance_transform, compute_iou
from training.pseudo_labels.masks import MIN_AGREEMENT_IOU, ignore_boundary_band, remove_small_regions
from training.simulation.annotator import SimulatedAnnotator

_MIN_INSTANCE_AREA = 5000  # Training downscales large instances, whose masks are more accurate.
_MAX_MEMBER_LOGIT = 8
_MIN_IGNORED_AREA_RATIO = 0.01
_CACHE_BYTES = 64 << 20


class CropEnsembleTeacher:
    def __init__(self, engine: Engine) -> None:
        checkpoint = load_checkpoint(DEFAULT_MODEL_DIRECTORY)
        with tempfile.TemporaryDirectory() as directory:
            save_checkpoint(Path(directory), to_numpy_state_dict(SegmenterNetwork.from_sam(SAM_TINY.load_sam())), {})
            self._sam_model = CompiledModel(load_checkpoint(Path(directory)), engine, LARGE_IMAGE_SIZE)
        sizes = (IMAGE_SIZE, LARGE_IMAGE_SIZE)
        self._models = [CompiledModel(checkpoint, engine, size) for size in sizes]
        self._embedding_caches = {size: EmbeddingCache(engine, _CACHE_BYTES, size) for size in sizes}

    def predict_instances(self, record: ImageRecord, instances: list[Instance]) -> list[Instance]:
        """Return a replacement for each of `instances`, which belong to `record`."""
        image = InputImage(record.path, read_image(record.path))
        return [
            self._refine_instance(image, instance)
            if instance.area >= _MIN_INSTANCE_AREA
            else ignore_boundary_band(instance)
            for instance in instances
        ]

    def _refine_instance(self, image: InputImage, instance: Instance) -> Instance:
        crop, mask = CropRegion.from_box_snapped(instance.box, *image.size), instance.decode_mask()
        annotator = SimulatedAnnotator(mask, mask, np.random.default_rng(0))
        members = [(model, annotator.sample_extreme_clicks()) for model in self._models]
        member_logits = []
        for model, prompts in (*members, (self._sam_model, annotator.sample_box())):
            embedding = self._embedding_caches[model.image_size].get_embedding(image, crop)
            logits = model.predict_mask(embedding, crop, prompts, None).logits
            logits = logits.clip(-_MAX_MEMBER_LOGIT, _MAX_MEMBER_LOGIT)
            member_logits.append(cv2.resize(logits, (crop.width, crop.height)))
        return merge_with_annotation(instance, crop, np.stack(member_logits))


def merge_with_annotation(instance: Instance, crop: CropRegion, member_logits: np.ndarray) -> Instance:
    """Combine the ensemble's boundary and gaps with the annotated extent.

    Args:
        instance: The coarse annotation. If the ensemble disagrees with it, it is returned without its boundary band.
        crop: The image region that `member_logits` cover.
        member_logits: float32 (members, crop.height, crop.width).
    """
    full_mask = instance.decode_mask()
    annotated_mask = np.ascontiguousarray(full_mask[crop.slices])
    mask = remove_small_regions(member_logits.mean(0) > 0)
    if compute_iou(mask, annotated_mask) < MIN_AGREEMENT_IOU:
        return ignore_boundary_band(instance)

    band_width = 2 + instance.area**0.5 / 40
    is_inside, is_outside = (
        compute_distance_transform(region) > band_width for region in (annotated_mask, ~annotated_mask)
    )
    # A prediction far outside the annotation is of a neighbor. Only the boundary with that neighbor is unknown.
    is_neighbor = mask & is_outside
    mask &= ~is_neighbor
    is_near_neighbor = compute_distance_transform(~is_neighbor) < 2 * band_width if is_neighbor.any() else False
    # The annotation fills gaps, and the ensemble omits parts. Unless all members see a gap, either may be the case.
    is_disputed = is_inside & ~mask & (member_logits.max(0) > 0)
    ignore_mask = is_disputed | (mask & ~is_inside & is_near_neighbor)

    full_masks = np.zeros((2, *full_mask.shape), bool)
    full_masks[:, *crop.slices] = mask, ignore_mask
    ignore = encode_rle(full_masks[1]) if ignore_mask.sum() > _MIN_IGNORED_AREA_RATIO * instance.area else None
    return Instance(instance.label, encode_rle(full_masks[0]), ignore, model_labelled=True)
