"""The search for objects that resemble examples in the same image: its caches, scheduling and final polygons."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import shapely
from shapely import Geometry

from ml_backend.engines.base import InferenceCancelledError
from ml_backend.inference.idle_executor import IdleTask
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.polygons.geometry import make_valid
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.detector_router import DetectorRouter, get_default_classes
from ml_backend.preannotation.few_shot.proposals import Proposals
from ml_backend.preannotation.few_shot.storage import is_few_shot
from ml_backend.preannotation.few_shot.tiles import list_tiles
from ml_backend.preannotation.similar.detections import DetectorEvidence
from ml_backend.preannotation.similar.proposal_search import ProposalSearch, encode_tile
from ml_backend.preannotation.similar.query import MAX_EXAMPLE_COUNT, SimilarQuery
from ml_backend.preannotation.similar.ranking import DUPLICATE_IOU, MAX_OCCUPIED_FRACTION, Ranking, rank_candidates
from ml_backend.preannotation.similar.tiles import list_base_tiles
from ml_backend.structures.boxes import Box
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import Detection, PolygonPrediction
from ml_backend.utils.cache import SizeBoundedCache
from ml_backend.utils.progress import ProgressCallback, ignore_progress

DEFAULT_THRESHOLD = 0.5
MIN_SCORE = 0.2
"""The lowest score that an editor offers."""
MAX_WEAK_RESULT_COUNT = 40
"""Results below `DEFAULT_THRESHOLD` are limited to this number, or to the number of the others if that is higher."""

_PROPOSAL_CACHE_BYTES = 96 << 20  # about 1,600 prompts
_CACHED_POLYGON_COUNT, _CACHED_DETECTION_COUNT, _CACHED_ROUTER_COUNT = 2000, 4000, 2
_MAX_DETECTOR_TILE_COUNT = 16
_PROPOSAL_TIME_FRACTION = 0.7
_NO_BOXES = np.zeros((0, 4), np.float32)
_ResultT = TypeVar("_ResultT")


class SimilarObjectFinder:
    """Thread-safe. One instance serves all models that share an encoder. Construction loads nothing."""

    def __init__(self) -> None:
        self.proposal_cache = SizeBoundedCache[Proposals](
            _PROPOSAL_CACHE_BYTES, lambda proposals: 1000 + proposals.masks.nbytes + proposals.descriptors.nbytes
        )
        self._polygon_cache = SizeBoundedCache[PolygonPrediction](_CACHED_POLYGON_COUNT, lambda _: 1)
        self._detection_cache = SizeBoundedCache[list[Detection]](_CACHED_DETECTION_COUNT, lambda items: 1 + len(items))
        self._routers = SizeBoundedCache[DetectorRouter](_CACHED_ROUTER_COUNT, lambda _: 1)
        # All searches together use one inference slot, which leaves the others to clicks.
        self._step_lock = threading.Lock()

    def prefetch(self, pipeline: SegmentationPipeline, image: InputImage, examples: Sequence[Geometry] = ()) -> None:
        """Schedule the work that `find` needs, without blocking. It runs only while no click is being served.

        Without `examples`, the base tiles are encoded. With them, the zoom tiles and proposals are computed too.
        """

        def generate_steps() -> Iterator[object]:
            if examples:
                query = SimilarQuery(examples).clip_to_image(image.size)
                yield from ProposalSearch(pipeline, self.proposal_cache, image, query, _NO_BOXES).run_steps()
            else:
                yield from (encode_tile(pipeline, image, crop) for crop in list_base_tiles(image.size, _NO_BOXES))
            yield from _encode_detector_tiles(pipeline, image)

        def run_step(steps: Iterator[object]) -> Sequence[IdleTask]:
            try:
                with self._step_lock, pipeline.acquire_inference_slot():
                    next(steps)
            except StopIteration:
                return ()
            except InferenceCancelledError:  # It ended the generator. A new one finds the earlier steps cached.
                steps = generate_steps()
            return [partial(run_step, steps)]

        task = partial(run_step, generate_steps())
        pipeline.idle_executor.schedule(("similar", image.cache_key), task, is_low_priority=True)

    def find(
        self,
        pipeline: SegmentationPipeline,
        image: InputImage,
        query: SimilarQuery,
        options: PolygonOptions,
        min_score: float = DEFAULT_THRESHOLD,
        report_progress: ProgressCallback = ignore_progress,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> list[PolygonPrediction]:
        """Return the similar objects with a score of at least `min_score`, by descending score.

        Args:
            pipeline: Its model draws the polygons, and its detector, if it has one, proposes further objects.
            should_stop: Called between network calls, outside any lock, so it may block to pause the search.

        Raises:
            InputError: No example has an area inside the image, or all are too small.
            WeightsError: DINOv2 is neither cached nor downloadable.
            InferenceCancelledError: `should_stop` returned True.
        """

        def run_steps(steps: Generator[float, None, _ResultT], start: float, end: float) -> _ResultT:
            while not should_stop():
                try:
                    with self._step_lock, pipeline.acquire_inference_slot():
                        fraction = next(steps)
                except StopIteration as stop:
                    return stop.value
                report_progress("Finding similar objects", start + fraction * (end - start))
            raise InferenceCancelledError

        query = query.clip_to_image(image.size)
        with pipeline.idle_executor.preempt(("similar", image.cache_key)):
            pass  # This discards the image's prefetching, which would otherwise compete with the search.
        detections = []
        if pipeline.model.detector and query.label in (None, *get_default_classes(pipeline.model)):
            run_steps(_encode_detector_tiles(pipeline, image), 0, 0)
            detections = self._detect_objects(pipeline, image)
        evidence = DetectorEvidence.from_detections(detections, query)
        search = ProposalSearch(pipeline, self.proposal_cache, image, query, evidence.boxes)
        search_result = run_steps(search.run_steps(), 0, _PROPOSAL_TIME_FRACTION)
        ranking = rank_candidates(search_result, min(len(query.examples), MAX_EXAMPLE_COUNT), evidence)
        polygons = run_steps(
            self.segment_candidates(pipeline, image, ranking, options, min_score), _PROPOSAL_TIME_FRACTION, 1
        )
        return remove_duplicate_polygons(polygons, query)

    def segment_candidates(
        self,
        pipeline: SegmentationPipeline,
        image: InputImage,
        ranking: Ranking,
        options: PolygonOptions,
        min_score: float,
    ) -> Generator[float, None, list[PolygonPrediction]]:
        """Draw each candidate's polygon with the click model, and yield the completed fraction before each one."""
        strong_count = int((ranking.scores >= DEFAULT_THRESHOLD).sum())
        count = min(int((ranking.scores >= min_score).sum()), strong_count + max(strong_count, MAX_WEAK_RESULT_COUNT))
        crops = ranking.candidates.crops
        polygons: dict[int, PolygonPrediction] = {}
        # The boxes of one tile are consecutive, so that it is encoded at most once even if it was evicted.
        for index in sorted(range(count), key=lambda index: (crops[index].area, crops[index].top, crops[index].left)):
            yield len(polygons) / count
            box = Box(*ranking.candidates.boxes[index].tolist())
            key = (pipeline.model.segmenter.metadata.sha256, image.cache_key, crops[index], box, options)
            predict_polygon = partial(pipeline.predictor.predict_in_shared_crop, image, box, crops[index], options)
            polygons[index] = self._polygon_cache.get_or_compute(key, predict_polygon)
        return [replace(polygons[index], score=float(ranking.scores[index])) for index in range(count)]

    def _detect_objects(self, pipeline: SegmentationPipeline, image: InputImage) -> list[Detection]:
        """Return the detections of all classes of the project's detector, including those below its threshold."""
        classes, version = get_default_classes(pipeline.model), pipeline.model.version

        def run_detector() -> list[Detection]:
            router = self._routers.get_or_compute(version, lambda: DetectorRouter(pipeline))
            with self._step_lock:
                above_threshold, below_threshold = router.detect(image, classes, None)
            return above_threshold + below_threshold

        return self._detection_cache.get_or_compute((version, image.cache_key), run_detector)


def _encode_detector_tiles(pipeline: SegmentationPipeline, image: InputImage) -> Generator[float, None, None]:
    """Encode a few-shot detector's tiles in steps, if the cache can hold them. Its own pass cannot be interrupted."""
    detector = pipeline.model.detector
    if detector and is_few_shot(detector) and (config := detector.metadata.detector_config):
        crops = list_tiles(config.tile_size, image.size)
        for crop in crops if len(crops) <= _MAX_DETECTOR_TILE_COUNT else ():
            yield 0
            encode_tile(pipeline, image, crop)


def remove_duplicate_polygons(polygons: list[PolygonPrediction], query: SimilarQuery) -> list[PolygonPrediction]:
    """Remove each polygon that is empty, lies in annotated objects, or duplicates an earlier one or a query shape."""
    query_shapes = [*query.examples, *query.negative_examples, *query.rejected, *query.existing]
    shapes = np.array([*query_shapes, *(make_valid(polygon.shape) for polygon in polygons)], object)
    tree, occupying_tree = shapely.STRtree(shapes), shapely.STRtree(query.list_occupying_shapes())
    is_kept = np.arange(len(shapes)) < len(query_shapes)
    for index, shape in enumerate(shapes[len(query_shapes) :], len(query_shapes)):
        neighbors = shapes[[other_index for other_index in tree.query(shape) if is_kept[other_index]]]
        intersections = shapely.area(shapely.intersection(neighbors, shape))
        is_duplicate = intersections > DUPLICATE_IOU * (shapely.area(neighbors) + shape.area - intersections)
        occupied_shape = shapely.union_all(occupying_tree.geometries[occupying_tree.query(shape)])
        is_free = shape.intersection(occupied_shape).area < MAX_OCCUPIED_FRACTION * shape.area
        is_kept[index] = is_free and not is_duplicate.any()
    return [polygon for polygon, keep in zip(polygons, is_kept[len(query_shapes) :], strict=True) if keep]
