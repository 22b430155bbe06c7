"""Batch execution on a Ray cluster. Workers receive the model and the image files, and never a token."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ml_backend.errors import FourclickError, InputError, UpstreamError
from ml_backend.preannotation.executor import (
    BatchExecutor,
    BatchResult,
    ImageRequest,
    PreannotationWorker,
    WorkerConfig,
)
from ml_backend.utils.cpu_limit import apply_thread_limit

_MAX_CPUS_PER_WORKER = 2
_MAX_RETRIES = 4


def _process_requests(config_refs: list[Any], requests: list[ImageRequest]) -> BatchResult:
    """The Ray task. Ray reuses its processes, so the worker is cached between calls."""
    return _get_worker(config_refs[0]).process_requests(requests)


@lru_cache(1)
def _get_worker(config_ref: Any) -> PreannotationWorker:
    import ray

    apply_thread_limit(ray.get_runtime_context().get_assigned_resources()["CPU"])
    return PreannotationWorker(ray.get(config_ref))


class _RayExecutor:
    def __init__(self, ray: Any, config: WorkerConfig, thread_pool: ThreadPoolExecutor) -> None:
        self._ray = ray
        self._thread_pool = thread_pool
        self._config_ref = ray.put(config)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpu_count = 0 if config.device == "cpu" else sum(node.get("GPU", 0) for node in nodes)
        cpus_per_worker = min([_MAX_CPUS_PER_WORKER, *(node["CPU"] for node in nodes)])
        worker_count = gpu_count or sum(node["CPU"] for node in nodes) / cpus_per_worker
        self.max_in_flight = int(2 * worker_count) + 2
        # max_calls=0 keeps the process alive between tasks; the default for GPU tasks is a new process for each.
        self._remote_function = ray.remote(
            num_cpus=cpus_per_worker, num_gpus=1 if gpu_count else 0, max_retries=_MAX_RETRIES, max_calls=0
        )(_process_requests)

    def submit(self, requests: list[ImageRequest]) -> Future[BatchResult]:
        # Ray resolves a top-level ObjectRef argument on every call. Inside a list, it stays a reference.
        result_ref = self._remote_function.remote([self._config_ref], requests)
        return self._thread_pool.submit(self._wait_for_result, result_ref)

    def _wait_for_result(self, result_ref: Any) -> BatchResult:
        try:
            return self._ray.get(result_ref)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, FourclickError):
                raise error.cause from None
            raise UpstreamError(
                f"A Ray worker failed with {error.cause!r}. Check that every node has the same version of fourclick."
            ) from error
        except self._ray.exceptions.RayError as error:
            return UpstreamError(f"The Ray task failed with {type(error).__name__}.")


@contextmanager
def open_ray_executor(config: WorkerConfig, address: str) -> Iterator[BatchExecutor]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError("--ray-address requires Ray. Install fourclick with the extra `ray`.") from None
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UpstreamError(f"Cannot connect to a Ray cluster at {address} (--ray-address).") from error
    thread_pool = ThreadPoolExecutor(1, "ray-results")
    try:
        yield _RayExecutor(ray, config, thread_pool)
    finally:
        thread_pool.shutdown(wait=False, cancel_futures=True)
        ray.shutdown()
