"""The first stage of a search: tiles are encoded, and SAM proposes masks where they resemble the examples."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from ml_backend.errors import InputError
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.preannotation.few_shot.features import (
    MASK_SIZE,
    Tile,
    get_feature_extractor,
    to_image_coordinates,
    to_tile_coordinates,
)
from ml_backend.preannotation.few_shot.proposals import DESCRIPTOR_BLOCKS, Proposals, describe_masks, generate_proposals
from ml_backend.preannotation.few_shot.tiles import compute_containment
from ml_backend.preannotation.similar.appearance import AppearanceModel, MaskFeatures, compute_component_iou
from ml_backend.preannotation.similar.candidates import Candidates
from ml_backend.preannotation.similar.query import MAX_EXAMPLE_COUNT, SimilarQuery
from ml_backend.preannotation.similar.seeds import SEED_BATCH_SIZE, SeedSelector
from ml_backend.preannotation.similar.tiles import (
    compute_zoom_tile_limit,
    list_base_tiles,
    rasterize_in_tile,
    select_reference_tiles,
    select_zoom_tiles,
)
from ml_backend.structures.boxes import compute_longer_sides
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.utils.cache import SizeBoundedCache

_MAX_SEED_COUNT = 4096  # in all tiles together, which bounds the candidates' memory at about 100 MB
_MAX_TILE_SEED_COUNT, _MIN_TILE_SEED_COUNT = 256, 12
_WEAK_SEED_COUNT, _SINGLE_TILE_WEAK_SEED_COUNT = 32, 64
_FINE_BLUR, _COARSE_BLUR = 1.4, 4
_SMALL_MASK_SIDE = 10  # in tile coordinates. A zoom tile resolves a shorter mask better.
_MAX_ZOOM_OBJECT_AREA = 200  # in tile coordinates
_MAX_PROMPTED_EXAMPLE_COUNT, _PROMPTS_PER_EXAMPLE = 4, 2


@dataclass(frozen=True)
class SearchResult:
    candidates: Candidates
    examples: MaskFeatures
    """One row for each tile that contains an example."""
    negatives: MaskFeatures
    """The same for negative examples and rejected shapes."""


def encode_tile(pipeline: SegmentationPipeline, image: InputImage, crop: CropRegion) -> Tile:
    """Encode in the prefetch cache first, so that a click never waits for an encoding that can be cancelled."""
    pipeline.embedding_cache.prefetch_embedding(image, crop)
    return get_feature_extractor(pipeline).encode_tile(image, crop)


class ProposalSearch:
    """One run of the first stage. It holds at most the reference tiles and one other tile in memory."""

    def __init__(
        self,
        pipeline: SegmentationPipeline,
        proposal_cache: SizeBoundedCache[Proposals],
        image: InputImage,
        query: SimilarQuery,
        box_prompts: np.ndarray,
    ) -> None:
        """`query` is clipped to `image`. The (N, 4) XYXY `box_prompts`, in image pixels, are decoded as well."""
        self._pipeline, self._proposal_cache, self._image = pipeline, proposal_cache, image
        self._box_prompts = box_prompts
        self._examples, self._rejected = query.examples[-MAX_EXAMPLE_COUNT:], query.rejected[-MAX_EXAMPLE_COUNT:]
        self._negative_examples = query.negative_examples[-MAX_EXAMPLE_COUNT:]
        self._occupied_shape = shapely.union_all(query.list_occupying_shapes())
        self._candidates: list[Candidates] = []
        self._example_features: list[MaskFeatures] = []
        self._negative_features: list[MaskFeatures] = []
        self._small_masks: list[np.ndarray] = []  # XYXY in image pixels, and a weight

    def run_steps(self) -> Generator[float, None, SearchResult]:
        """Yield the completed fraction before each network call, so that the caller can pause or stop the search.

        Raises:
            InputError: Every example is too small to have features.
        """
        image_size, example_boxes = self._image.size, shapely.bounds(self._examples)
        min_sides = list_base_tiles(image_size, example_boxes)
        base_crops = list(min_sides)
        reference_tiles = []
        for crop in select_reference_tiles(base_crops, example_boxes):
            yield 0
            reference_tiles.append(encode_tile(self._pipeline, self._image, crop))
        self._appearance = AppearanceModel(reference_tiles, self._examples)

        zoom_limit = compute_zoom_tile_limit(base_crops, example_boxes)
        tile_count = len(base_crops) + zoom_limit
        seed_limit = int(np.clip(_MAX_SEED_COUNT // tile_count, _MIN_TILE_SEED_COUNT, _MAX_TILE_SEED_COUNT))
        prompt_tile_indices = compute_containment(base_crops, self._box_prompts).argmax(0)
        for index, crop in enumerate(base_crops):
            box_prompts = to_tile_coordinates(self._box_prompts[prompt_tile_indices == index], crop)
            if min_sides[crop]:  # Finer tiles have found all but the large objects.
                steps = self._search_tile(crop, box_prompts, 0, _MIN_TILE_SEED_COUNT, _COARSE_BLUR)
            else:
                weak_limit = _SINGLE_TILE_WEAK_SEED_COUNT if len(base_crops) == 1 else _WEAK_SEED_COUNT
                steps = self._search_tile(crop, box_prompts, weak_limit, seed_limit, _FINE_BLUR)
            yield from (index / tile_count for _ in steps)

        small_masks = np.reshape(self._small_masks, (-1, 5))
        zoom_crops = select_zoom_tiles(base_crops[0], image_size, small_masks[:, :4], small_masks[:, 4], zoom_limit)
        for index, crop in enumerate(zoom_crops):
            steps = self._search_tile(crop, np.zeros((0, 4)), _WEAK_SEED_COUNT, seed_limit, _FINE_BLUR, is_zoom=True)
            yield from (1 - zoom_limit / tile_count * (1 - index / len(zoom_crops)) for _ in steps)
        examples = MaskFeatures.concatenate(self._example_features)
        if not len(examples):
            area = max(shapely.area(self._examples))
            raise InputError(f"The examples are too small to compare: the largest has an area of {area:.2g} pixels.")
        negatives = MaskFeatures.concatenate(self._negative_features)
        return SearchResult(Candidates.concatenate(self._candidates), examples, negatives)

    def _search_tile(
        self,
        crop: CropRegion,
        box_prompts: np.ndarray,
        weak_limit: int,
        strong_limit: int,
        blur: float,
        is_zoom: bool = False,
    ) -> Iterator[None]:
        """Collect the candidates and the examples' features in one tile. See `SeedSelector` for the parameters."""
        yield
        tile = encode_tile(self._pipeline, self._image, crop)
        example_masks, negative_masks, rejected_masks = (
            masks[masks.any((1, 2))]
            for shapes in (self._examples, self._negative_examples, self._rejected)
            for masks in [rasterize_in_tile(shapes, crop)]
        )
        examples = _describe_coverage(tile, example_masks)
        negatives = _describe_coverage(tile, np.concatenate([negative_masks, rejected_masks]))
        self._example_features.append(self._appearance.compute_mask_features(tile, examples))
        self._negative_features.append(self._appearance.compute_mask_features(tile, negatives))

        parts = [_describe_coverage(tile, example_masks[:0])]
        prompts = [*_select_example_prompts(examples.masks), *box_prompts]
        for start in range(0, len(prompts), SEED_BATCH_SIZE):
            yield
            parts += self._decode_prompts(tile, prompts[start : start + SEED_BATCH_SIZE])
        is_occupied = rasterize_in_tile([self._occupied_shape], crop)[0] > 0.5
        object_area = float(np.median(shapely.area(self._examples))) * MASK_SIZE**2 / crop.area
        object_area = min(object_area, _MAX_ZOOM_OBJECT_AREA) if is_zoom else object_area
        components = self._appearance.label_color_components(tile)
        selector = SeedSelector(
            self._appearance.compute_similarity_map(tile), components, is_occupied, object_area, blur
        )
        while seeds := selector.select_seeds(weak_limit, strong_limit):
            yield
            seed_proposals = self._decode_prompts(tile, [prompt for prompt, _ in seeds])
            parts += seed_proposals
            for proposals, (_, priority) in zip(seed_proposals, seeds, strict=True):
                index = selector.explain_seed(proposals)
                if index is not None and weak_limit and compute_longer_sides(proposals.boxes)[index] < _SMALL_MASK_SIDE:
                    box = to_image_coordinates(proposals.boxes[index], crop)[0]
                    self._small_masks.append(np.r_[box, min(priority, 1) ** 2])
        proposals = Proposals(*(np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])))
        self._candidates.append(
            self._describe_proposals(tile, proposals, example_masks, rejected_masks, is_occupied, components)
        )

    def _decode_prompts(self, tile: Tile, prompts: Sequence[np.ndarray]) -> list[Proposals]:
        """Return the proposals of each prompt, and decode only those that are not cached."""
        keys = [(self._image.cache_key, tile.crop, *prompt.tolist()) for prompt in prompts]
        results = {key: cached for key in keys if (cached := self._proposal_cache.peek(key)) is not None}
        if missing := [index for index, key in enumerate(keys) if key not in results]:
            proposals = generate_proposals(get_feature_extractor(self._pipeline), tile, np.array(prompts)[missing])
            for position, index in enumerate(missing):
                rows = proposals.prompt_indices == position
                results[keys[index]] = Proposals(*(column[rows] for column in vars(proposals).values()))
                self._proposal_cache.put(keys[index], results[keys[index]])
        return [results[key] for key in keys]

    def _describe_proposals(
        self,
        tile: Tile,
        proposals: Proposals,
        example_masks: np.ndarray,
        rejected_masks: np.ndarray,
        is_occupied: np.ndarray,
        components: np.ndarray,
    ) -> Candidates:
        masks = proposals.masks.reshape(-1, MASK_SIZE**2).astype(np.float32)
        areas = masks.sum(1)

        def compute_best_ious(other_masks: np.ndarray) -> np.ndarray:
            others = other_masks.reshape(-1, MASK_SIZE**2)
            intersections = masks @ others.T
            return (intersections / (areas[:, None] + others.sum(1) - intersections)).max(1, initial=0)

        return Candidates(
            crops=np.array([tile.crop] * len(masks), object),
            boxes=to_image_coordinates(proposals.boxes, tile.crop),
            packed_masks=np.packbits(proposals.masks, axis=2),
            cell_counts=areas,
            iou_predictions=proposals.iou_predictions,
            mask_tokens=proposals.descriptors[:, DESCRIPTOR_BLOCKS["mask_token"]].copy(),
            features=self._appearance.compute_mask_features(tile, proposals),
            component_ious=np.array([compute_component_iou(mask, components) for mask in proposals.masks]),
            example_ious=compute_best_ious(example_masks),
            rejected_ious=compute_best_ious(rejected_masks),
            occupied_fractions=masks @ is_occupied.ravel() / areas,
        )


def _describe_coverage(tile: Tile, coverage: np.ndarray) -> Proposals:
    """Describe the soft masks (N, MASK_SIZE, MASK_SIZE) that `tile` contains entirely. Their mask tokens are 0."""
    count = len(coverage)
    return describe_masks(tile, 20 * (coverage - 0.5), np.ones(count), np.zeros((count, 256)), np.arange(count))


def _select_example_prompts(masks: np.ndarray) -> list[np.ndarray]:
    """Return points deep inside the last of the bool `masks`, which show how SAM decodes a whole example."""
    prompts = []
    for mask in masks[-_MAX_PROMPTED_EXAMPLE_COUNT:]:
        remaining = np.pad(mask, 1).astype(np.uint8)
        for _ in range(_PROMPTS_PER_EXAMPLE):
            y, x = divmod(int(cv2.distanceTransform(remaining, cv2.DIST_L2, 3).argmax()), len(remaining))
            prompts.append(np.array([x, y, x, y], np.float32) - 0.5)
            remaining[y, x] = 0
    return prompts
