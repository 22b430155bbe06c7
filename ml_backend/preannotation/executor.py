"""Batch execution: serializable image requests, the worker that processes them, and a local thread executor."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, TypeVar

from ml_backend.engines import create_engine
from ml_backend.errors import FourclickError, InputError
from ml_backend.formats.images import decode_input_image
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import ModelBundle
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.detector_router import ClassAliases, DetectorRouter
from ml_backend.preannotation.instances import ImagePrediction, predict_instances, segment_boxes
from ml_backend.settings import Quality, Settings
from ml_backend.structures.boxes import Box

KeyT = TypeVar("KeyT")
BatchResult = list[ImagePrediction] | FourclickError
_THREAD_COUNT = 2  # one thread post-processes polygons while the other runs inference


@dataclass(frozen=True)
class ImageRequest:
    """One image to pre-annotate.

    Attributes:
        content: The encoded image file.
        classes: The classes to detect.
        boxes: (label, box in image pixels) pairs to segment. If not None, no detector runs.
    """

    content: bytes
    classes: ClassAliases = field(default_factory=dict)
    boxes: list[tuple[str, Box]] | None = None


@dataclass(frozen=True)
class WorkerConfig:
    """A worker's configuration. It is sent to remote workers, so it must contain no secrets and need no shared disk."""

    model: ModelBundle
    threshold: float | None
    polygon_options: PolygonOptions
    max_pixels: int
    device: str
    quality: Quality

    @classmethod
    def from_settings(cls, settings: Settings, model: ModelBundle, threshold: float | None) -> "WorkerConfig":
        return cls(
            model,
            threshold,
            settings.polygon_options,
            settings.fourclick_max_pixels,
            settings.device,
            settings.fourclick_quality,
        )


class PreannotationWorker:
    def __init__(self, config: WorkerConfig, router: DetectorRouter | None = None) -> None:
        self._config = config
        self._router = router or DetectorRouter(
            SegmentationPipeline(create_engine(config.device), config.model, quality=config.quality)
        )

    def process_requests(self, requests: list[ImageRequest]) -> BatchResult:
        """Process the images of one task. An InputError is returned rather than raised, so the batch continues."""
        try:
            return [self._process_request(request) for request in requests]
        except InputError as error:
            return error

    def _process_request(self, request: ImageRequest) -> ImagePrediction:
        config = self._config
        image = decode_input_image(request.content, config.max_pixels)
        if request.boxes is not None:
            return segment_boxes(self._router, image, request.boxes, config.polygon_options)
        return predict_instances(self._router, image, request.classes, config.threshold, config.polygon_options)


class BatchExecutor(Protocol):
    max_in_flight: int
    """The number of pending submissions that keeps all workers busy."""

    def submit(self, requests: list[ImageRequest]) -> Future[BatchResult]: ...


class _ThreadExecutor:
    max_in_flight = 2 * _THREAD_COUNT

    def __init__(self, config: WorkerConfig, router: DetectorRouter | None, thread_pool: ThreadPoolExecutor) -> None:
        self._config = config
        self._router = router
        self._thread_pool = thread_pool

    @cached_property
    def _worker(self) -> PreannotationWorker:
        """Created on the first submission, so an empty batch does not load the model."""
        return PreannotationWorker(self._config, self._router)

    def submit(self, requests: list[ImageRequest]) -> Future[BatchResult]:
        return self._thread_pool.submit(self._worker.process_requests, requests)


@contextmanager
def open_thread_executor(config: WorkerConfig, router: DetectorRouter | None = None) -> Iterator[BatchExecutor]:
    """`router` must serve `config.model`. Pass it to reuse networks that are already loaded."""
    thread_pool = ThreadPoolExecutor(_THREAD_COUNT, "preannotation")
    try:
        yield _ThreadExecutor(config, router, thread_pool)
    finally:
        thread_pool.shutdown(cancel_futures=True)


def map_ordered(
    executor: BatchExecutor, items: Iterable[tuple[KeyT, list[ImageRequest] | FourclickError]]
) -> Iterator[tuple[KeyT, BatchResult]]:
    """Yield (key, result) for each (key, requests) in `items`, in input order.

    At most `executor.max_in_flight` items are pending, which bounds memory use. An error in place of the requests is
    passed through as the result.
    """
    pending: deque[tuple[KeyT, Future[BatchResult] | BatchResult]] = deque()

    def pop_result() -> tuple[KeyT, BatchResult]:
        key, result = pending.popleft()
        return key, result.result() if isinstance(result, Future) else result

    for key, requests in items:
        if isinstance(requests, FourclickError):
            pending.append((key, requests))
        else:
            pending.append((key, executor.submit(requests) if requests else []))
        if len(pending) >= executor.max_in_flight:
            yield pop_result()
    while pending:
        yield pop_result()
