"""Training samples of one labeled image: cells for the probe, and proposals for the classifier.

Samples depend on no trained weights, so they are computed once per image and reused by every later update.
"""

from dataclasses import dataclass, fields, replace

import cv2
import numpy as np

from ml_backend.polygons.rasterize import Rle, decode_rle
from ml_backend.preannotation.few_shot.classifier import MATCH_IOU
from ml_backend.preannotation.few_shot.features import (
    DINOV2_DIM,
    MASK_SIZE,
    FeatureExtractor,
    Tile,
    to_tile_coordinates,
)
from ml_backend.preannotation.few_shot.labels import LabeledImage
from ml_backend.preannotation.few_shot.probe import (
    CELL_CENTERS,
    CELL_COUNT,
    CELL_GRID_SIZE,
    compute_cell_features,
    compute_cell_targets,
)
from ml_backend.preannotation.few_shot.proposals import Proposals, downsample_masks, generate_proposals
from ml_backend.preannotation.few_shot.tiles import sample_augmented_tile, select_training_tiles
from ml_backend.structures.boxes import boxes_to_array, compute_longer_sides, pairwise_iou
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage

AUGMENTATIONS = ((1.0, True), (0.6, False), (0.75, True), (1.5, True))
"""The relative tile size and horizontal flip of views 1 to 4. View 0 consists of the tiles that detection uses."""

_FOREGROUND_CELL_COUNT, _BACKGROUND_CELL_COUNT = 160, 240
_OBJECT_PROMPT_COUNT_RANGE = (16, 48)
_BACKGROUND_PROMPT_COUNT = 12
_MAX_NEGATIVE_COUNT = 16  # per tile
_BOX_JITTER_DEVIATIONS = (0.05, 0.15, 0.3)  # relative to the box's width or height
_MASK_CENTERS = np.arange(MASK_SIZE) + 0.5


@dataclass(frozen=True)
class Samples:
    """Rows are in stratified random order, so that any prefix is a subsample that includes every class."""

    cell_features: np.ndarray
    """float16 of shape (C, CELL_FEATURE_DIM)."""
    cell_targets: np.ndarray
    """float32 of shape (C, CELL_TARGET_DIM)."""
    descriptors: np.ndarray
    """float16 of shape (P, DESCRIPTOR_DIM)."""
    ious: np.ndarray
    """(P,) each proposal's highest IoU with a labeled object."""
    object_indices: np.ndarray
    """(P,) that object's index in `LabeledImage.objects`, or -1 if the proposal matches no object."""
    box_offsets: np.ndarray
    """(P, 4) that object's box minus the proposal's, relative to the proposal's width or height."""

    def select_rows(self, cell_rows: np.ndarray | slice, proposal_rows: np.ndarray | slice) -> "Samples":
        rows = {name: cell_rows if name.startswith("cell_") else proposal_rows for name in vars(self)}
        return Samples(**{name: array[rows[name]] for name, array in vars(self).items()})


@dataclass(frozen=True)
class _TileLabels:
    """The labels that intersect one tile, in tile coordinates."""

    object_indices: np.ndarray
    """(N,) indices into `LabeledImage.objects`."""
    boxes: np.ndarray
    """(N, 4), clipped to the tile."""
    masks: np.ndarray
    """float32 (N, MASK_SIZE, MASK_SIZE). An object without a mask has its box's inscribed ellipse."""
    has_mask: np.ndarray
    is_truncated: np.ndarray
    negative_boxes: np.ndarray
    is_labeled: np.ndarray
    """bool (MASK_SIZE, MASK_SIZE): where a position outside all objects is known to be background."""


def concatenate_samples(parts: list[Samples]) -> Samples:
    return Samples(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Samples)))


def extract_samples(
    extractor: FeatureExtractor,
    image: InputImage,
    labels: LabeledImage,
    tile_size: int,
    view_index: int = 0,
    infer_background: bool = False,
) -> Samples:
    """Encode at most 4 tiles of `image`, and sample cells and proposals in them. The result is deterministic.

    Args:
        view_index: 0, or 1 plus an index into `AUGMENTATIONS` for an image with objects.
        infer_background: Treat the cells that least resemble the objects as background, if the image is not exhaustive.
    """
    rng = np.random.default_rng(view_index)
    if view_index == 0:
        crops, is_flipped = select_training_tiles(labels, tile_size, image.size), False
    else:
        scale, is_flipped = AUGMENTATIONS[view_index - 1]
        crops = [sample_augmented_tile(labels, tile_size, image.size, scale, rng)]
    parts = []
    for crop in crops:
        tile = _encode_flipped_tile(extractor, image, crop) if is_flipped else extractor.encode_tile(image, crop)
        parts.append(_sample_tile(extractor, tile, _crop_labels(labels, crop, is_flipped), infer_background, rng))
    samples = concatenate_samples(parts)
    proposal_strata = np.array([*(labeled.label for labeled in labels.objects), ""])[samples.object_indices]
    cell_rows = _shuffle_stratified(samples.cell_targets[:, 0], rng)
    return samples.select_rows(cell_rows, _shuffle_stratified(proposal_strata, rng))


def _shuffle_stratified(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation that starts with one row of each stratum, and then keeps the strata's proportions."""
    quantiles = np.zeros(len(strata))
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        quantiles[rows] = rng.permutation(len(rows)) / len(rows)
    return np.argsort(quantiles, kind="stable")


def _encode_flipped_tile(extractor: FeatureExtractor, image: InputImage, crop: CropRegion) -> Tile:
    flipped = InputImage.from_pixels(crop.extract_pixels(image.pixels)[:, ::-1])
    mirrored_crop = replace(crop, left=image.size[0] - crop.left - crop.width)
    return replace(extractor.encode_tile(flipped, flipped.full_crop), crop=mirrored_crop, image_size=image.size)


def _crop_labels(labels: LabeledImage, crop: CropRegion, is_flipped: bool) -> _TileLabels:
    def crop_mask(rle: Rle) -> np.ndarray:
        return downsample_masks(decode_rle(rle)[crop.slices][None], MASK_SIZE)[0, :, :: -1 if is_flipped else 1]

    boxes = to_tile_coordinates(boxes_to_array([*(item.box for item in labels.objects), *labels.negatives]), crop)
    if is_flipped:
        boxes[:, [0, 2]] = MASK_SIZE - boxes[:, [2, 0]]
    clipped = boxes.clip(0, MASK_SIZE)
    visible = np.flatnonzero((clipped[:, 2:] > clipped[:, :2]).all(1))
    indices, negative_boxes = visible[visible < len(labels.objects)], clipped[visible[visible >= len(labels.objects)]]
    rles = [labels.objects[index].mask for index in indices]
    masks = [crop_mask(rle) if rle else _draw_ellipse(box) for rle, box in zip(rles, boxes[indices], strict=True)]
    is_labeled = np.full((MASK_SIZE, MASK_SIZE), labels.is_exhaustive)
    for box in negative_boxes:
        is_labeled[_box_to_slices(box)] = True
    if labels.ignore_mask:
        is_labeled &= crop_mask(labels.ignore_mask) < 0.3
    return _TileLabels(
        indices,
        clipped[indices],
        np.array(masks, np.float32).reshape(-1, MASK_SIZE, MASK_SIZE),
        np.array([rle is not None for rle in rles], bool),
        (np.abs(boxes - clipped)[indices] >= 1).any(1),
        negative_boxes,
        is_labeled,
    )


def _draw_ellipse(box: np.ndarray) -> np.ndarray:
    center, radii = (box[:2] + box[2:]) / 2, np.maximum((box[2:] - box[:2]) / 2, 0.75)
    x_terms, y_terms = ((_MASK_CENTERS - center[:, None]) / radii[:, None]) ** 2
    return x_terms + y_terms[:, None] <= 1


def _box_to_slices(box: np.ndarray) -> tuple[slice, slice]:
    return np.s_[int(box[1]) : int(np.ceil(box[3])), int(box[0]) : int(np.ceil(box[2]))]


def _to_cells(masks: np.ndarray) -> np.ndarray:
    """Average-pool (N, MASK_SIZE, MASK_SIZE) to (N, CELL_COUNT)."""
    return downsample_masks(masks, CELL_GRID_SIZE).reshape(-1, CELL_COUNT)


def _sample_tile(
    extractor: FeatureExtractor, tile: Tile, labels: _TileLabels, infer_background: bool, rng: np.random.Generator
) -> Samples:
    # Each object's coverage is scaled to a maximum of 1, so that an object smaller than a cell still gets one.
    coverage = _to_cells(labels.masks)
    cell_objects = np.vstack([np.full(CELL_COUNT, 0.5), coverage / (coverage.max(1)[:, None] + 1e-6)]).argmax(0) - 1
    features, targets = compute_cell_features(tile), compute_cell_targets(cell_objects, labels.boxes)
    is_foreground, centerness = cell_objects >= 0, targets[:, 1]
    object_areas = np.bincount(cell_objects + 1)[cell_objects + 1]
    foreground_weights = is_foreground * object_areas**-0.8 * (centerness + 0.2)
    similarities = _compute_similarities(features[:, :DINOV2_DIM], foreground_weights)

    if infer_background and is_foreground.any():
        is_dissimilar = similarities < np.quantile(similarities, 0.6)
        inferred = cv2.resize(is_dissimilar.reshape(CELL_GRID_SIZE, -1).astype(np.uint8), labels.is_labeled.shape) > 0
        labels = replace(labels, is_labeled=labels.is_labeled | inferred)
    background_mask, negative_mask = labels.is_labeled.copy(), np.zeros_like(labels.is_labeled)
    for box in labels.boxes[~labels.has_mask]:
        background_mask[_box_to_slices(box)] = False
    for box in labels.negative_boxes:
        negative_mask[_box_to_slices(box)] = True
    background_cells, negative_cells = _to_cells(np.stack([background_mask, negative_mask])) > 0.7
    is_background = background_cells & ~is_foreground
    # Background that resembles the objects, or that was predicted and rejected, is sampled more often.
    background_weights = sum(
        fraction * weights / max(weights.sum(), 1e-9)
        for fraction, weights in (
            (0.4, is_background),
            (0.6, is_background * np.exp(5 * similarities)),
            (0.3, is_background & negative_cells),
        )
    )
    cells = np.concatenate(
        [
            _sample_cells(foreground_weights, _FOREGROUND_CELL_COUNT, rng),
            _sample_cells(np.asarray(background_weights), _BACKGROUND_CELL_COUNT, rng),
        ]
    )
    prompts = [
        *_sample_object_prompts(labels, cell_objects, centerness, rng),
        *_sample_background_prompts(labels, np.asarray(background_weights), rng),
    ]
    proposals = generate_proposals(extractor, tile, np.array(prompts or [np.zeros(4)]).clip(0, MASK_SIZE))
    return Samples(features[cells].astype(np.float16), targets[cells], *_match_proposals(proposals, labels))


def _compute_similarities(tokens: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the cosine similarity of each of the centered (N, D) tokens to their mean under the (N,) weights."""
    centered = tokens - tokens.mean(0)
    centered /= np.linalg.norm(centered, axis=1, keepdims=True) + 1e-6
    prototype = weights.astype(np.float32) @ centered
    return centered @ prototype / (np.linalg.norm(prototype) + 1e-6)


def _sample_cells(weights: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample indices without replacement, in proportion to `weights`."""
    count, weights = min(max_count, int(np.count_nonzero(weights))), weights.astype(np.float64)
    return rng.choice(len(weights), count, replace=False, p=weights / weights.sum()) if count else np.zeros(0, int)


def _sample_object_prompts(
    labels: _TileLabels, cell_objects: np.ndarray, centerness: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return points inside the objects and jittered boxes, which yield whole objects as well as parts and groups."""
    has_cells = np.isin(np.arange(len(labels.boxes)), cell_objects)
    objects = rng.permutation(
        np.flatnonzero(has_cells & ~labels.is_truncated & (compute_longer_sides(labels.boxes) >= 2))
    )
    prompts = []
    for prompt_index in range(np.clip(3 * len(objects), *_OBJECT_PROMPT_COUNT_RANGE) if len(objects) else 0):
        repetition, position = divmod(prompt_index, len(objects))
        if (repetition + position) % 2:
            (cell,) = _sample_cells((cell_objects == objects[position]) * (centerness + 0.05), 1, rng)
            prompts.append(np.tile(CELL_CENTERS[cell], 2))
        else:
            box = labels.boxes[objects[position]]
            outward_shifts = rng.normal(0, rng.choice(_BOX_JITTER_DEVIATIONS), 4).clip(-0.45)
            prompts.append(box + outward_shifts * np.r_[box[:2] - box[2:], box[2:] - box[:2]])
    return prompts


def _sample_background_prompts(
    labels: _TileLabels, background_weights: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return each negative's box and center, and points and boxes of the objects' sizes on background cells."""
    negative_boxes = rng.permutation(labels.negative_boxes)[:_MAX_NEGATIVE_COUNT]
    prompts = [*negative_boxes, *np.tile((negative_boxes[:, :2] + negative_boxes[:, 2:]) / 2, 2)]
    sizes = labels.boxes[:, 2:] - labels.boxes[:, :2] if len(labels.boxes) else np.full((1, 2), MASK_SIZE / 10)
    for index, cell in enumerate(_sample_cells(background_weights, _BACKGROUND_PROMPT_COUNT, rng)):
        half_size = index % 2 * rng.choice(sizes) * rng.lognormal(0, 0.3, 2) / 2
        prompts.append(np.r_[CELL_CENTERS[cell] - half_size, CELL_CENTERS[cell] + half_size])
    return prompts


def _match_proposals(proposals: Proposals, labels: _TileLabels) -> tuple[np.ndarray, ...]:
    """Return the last four fields of `Samples`, without the proposals that may be unlabeled objects."""
    masks, object_masks = (
        array.reshape(-1, MASK_SIZE**2).astype(np.float32) for array in (proposals.masks, labels.masks)
    )
    areas, intersections = masks.sum(1), masks @ object_masks.T
    mask_ious = intersections / (areas[:, None] + object_masks.sum(1) - intersections)
    box_ious = pairwise_iou(proposals.boxes, labels.boxes)
    # The click model redraws the mask from the box, so the box's accuracy matters as much as the mask's.
    ious = np.where(labels.has_mask, np.sqrt(mask_ious * box_ious), box_ious)
    ious = np.hstack([ious, np.zeros((len(masks), 1))])  # A last column keeps `argmax` defined without objects.
    best_columns, best_ious = ious.argmax(1), ious.max(1)
    is_matched = best_ious > MATCH_IOU
    labeled_mask = labels.is_labeled.ravel() | (object_masks > 0.5).any(0)
    is_kept = is_matched | (masks @ labeled_mask.astype(np.float32) > 0.5 * areas)
    matched_boxes = np.vstack([labels.boxes, np.zeros(4)])[best_columns]
    box_offsets = (matched_boxes - proposals.boxes) / np.tile(proposals.boxes[:, 2:] - proposals.boxes[:, :2], 2)
    return (
        proposals.descriptors[is_kept].astype(np.float16),
        best_ious[is_kept].astype(np.float32),
        np.where(is_matched, np.r_[labels.object_indices, -1][best_columns], -1)[is_kept],
        (box_offsets * is_matched[:, None])[is_kept].astype(np.float32),
    )
