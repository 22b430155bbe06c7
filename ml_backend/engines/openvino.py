"""The OpenVINO engine, for CPUs. Converted graphs are cached on disk, so later starts do not import torch."""

import errno
import hashlib
import inspect
import logging
import os
import platform
import sys
import threading
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from filelock import FileLock

from ml_backend.engines.base import (
    Arrays,
    InferenceCancelledError,
    InferenceFunction,
    ModuleFactory,
    is_cpu_bf16_allowed,
    should_cancel,
)
from ml_backend.utils.cpu_limit import get_thread_limit
from ml_backend.utils.files import get_cache_directory


@contextmanager
def _block_import(module_name: str) -> Iterator[None]:
    """Temporarily make importing `module_name` raise ImportError."""
    previous_module = sys.modules.get(module_name)
    sys.modules[module_name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module_name]
        if previous_module:
            sys.modules[module_name] = previous_module


# OpenVINO reports its import and each conversion to Intel. The modules that do so are all loaded by `import openvino`,
# and they bind a no-op stub if the telemetry package cannot be imported at that time.
with _block_import("openvino_telemetry"):
    import openvino
    from openvino.tools.ovc import convert_impl, telemetry_stub, telemetry_utils
    from openvino.tools.ovc import utils as converter_utils

logger = logging.getLogger(__name__)
MAX_CACHED_GRAPHS = 100
PACKAGE_DIRECTORY = Path(__file__).parent.parent
# Files outside `modeling` that affect a converted graph: the conversion, and what the networks import.
_OTHER_GRAPH_SOURCES = (
    "engines/openvino.py",
    "structures/constants.py",
    "transforms/point_sampling.py",
    "transforms/prompt_encoding.py",
)
_GRAPH_LIBRARIES = ("torch", "transformers")
_CANCELLATION_POLL_MS = 1
_conversion_lock = threading.Lock()  # A conversion temporarily changes process-wide state.


class OpenVinoEngine:
    batch_size = 1
    is_gpu = False

    def __init__(self) -> None:
        self.core = openvino.Core()
        if thread_limit := get_thread_limit():
            self.core.set_property("CPU", {"INFERENCE_NUM_THREADS": thread_limit})
        has_bf16 = "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.precision = "bf16" if has_bf16 and is_cpu_bf16_allowed() else "f32"
        self.name = f"openvino cpu {self.precision}"
        self.use_int8 = platform.machine().lower() in ("x86_64", "amd64")
        # On AVX2, OpenVINO's int8 matrix multiplication is no faster than float32, but its int8 convolution is.
        self.use_int8_convolution = self.precision == "f32"

    def compile(
        self,
        cache_key: str,
        build_module: ModuleFactory,
        example_inputs: Sequence[np.ndarray],
        device_outputs: Collection[int] = (),
    ) -> InferenceFunction:
        # With CPU pinning, two busy processes would compete for the same cores.
        options = {"INFERENCE_PRECISION_HINT": self.precision, "ENABLE_CPU_PINNING": False}
        graph = self._load_or_convert_graph(cache_key, build_module, example_inputs)
        request = self.core.compile_model(graph, "CPU", options).create_infer_request()
        request_lock = threading.Lock()

        def run_inference(*arrays: np.ndarray) -> Arrays:
            with request_lock:
                if (is_cancelled := should_cancel.get()) is None:
                    return request.infer(arrays, share_inputs=True).to_tuple()
                request.start_async(arrays, share_inputs=True)
                while not request.wait_for(_CANCELLATION_POLL_MS):
                    if is_cancelled():
                        request.cancel()
                        with suppress(RuntimeError):  # `wait` raises it for a cancelled request.
                            request.wait()
                        raise InferenceCancelledError
                return tuple(tensor.data.copy() for tensor in request.output_tensors)

        return run_inference

    def compute_graph_hash(
        self, cache_key: str, build_module: ModuleFactory, example_inputs: Sequence[np.ndarray]
    ) -> str:
        """Hash everything that a converted graph depends on. Precision is applied later, when the graph is compiled."""
        parameters = [
            cache_key,
            self.use_int8,
            self.use_int8_convolution,
            [(array.shape, array.dtype.str) for array in example_inputs],
            [openvino.__version__, *map(version, _GRAPH_LIBRARIES)],
        ]
        source_paths = [*list_graph_sources(), Path(inspect.getfile(build_module))]
        return _compute_sha256(repr(parameters).encode(), *map(Path.read_bytes, source_paths))

    def _load_or_convert_graph(
        self, cache_key: str, build_module: ModuleFactory, example_inputs: Sequence[np.ndarray]
    ) -> Any:
        base_path = get_cache_directory("openvino") / self.compute_graph_hash(cache_key, build_module, example_inputs)
        graph_path, weights_path, checksum_path = map(base_path.with_suffix, (".xml", ".bin", ".sha256"))

        def compute_checksum() -> str:
            return _compute_sha256(graph_path.read_bytes(), weights_path.read_bytes())

        with FileLock(base_path.with_suffix(".lock")):
            is_cached = all(path.exists() for path in (graph_path, weights_path, checksum_path))
            if not is_cached or checksum_path.read_text() != compute_checksum():
                logger.info("Converting a network to OpenVINO. The result is cached for later starts.")
                graph = _convert_module(build_module, example_inputs)
                try:
                    openvino.save_model(graph, graph_path, compress_to_fp16=False)
                except RuntimeError as error:  # OpenVINO does not report the underlying OS error.
                    message = "Cannot write the converted network. The disk may be full"
                    raise OSError(errno.EIO, message, str(graph_path)) from error
                checksum_path.write_text(compute_checksum())
                _evict_old_graphs(base_path.parent)
            checksum_path.touch()
            return self.core.read_model(graph_path)


def list_graph_sources() -> list[Path]:
    """List the source files whose change invalidates every cached graph."""
    modeling_directory = PACKAGE_DIRECTORY / "modeling"
    modeling_sources = sorted(modeling_directory.rglob("*.py"))
    if not modeling_sources:
        raise FileNotFoundError(errno.ENOENT, "No network sources for the OpenVINO cache key", str(modeling_directory))
    return modeling_sources + [PACKAGE_DIRECTORY / name for name in _OTHER_GRAPH_SOURCES]


def _evict_old_graphs(cache_directory: Path) -> None:
    """Delete the least recently used graphs beyond MAX_CACHED_GRAPHS, since every retraining adds some."""
    with suppress(FileNotFoundError):  # Another process may be evicting concurrently.
        for checksum_path in sorted(cache_directory.glob("*.sha256"), key=os.path.getmtime)[:-MAX_CACHED_GRAPHS]:
            for path in cache_directory.glob(f"{checksum_path.stem}.*"):
                path.unlink()


def _convert_module(build_module: ModuleFactory, example_inputs: Sequence[np.ndarray]) -> Any:
    import torch

    with _conversion_lock, torch.no_grad(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        # If the host program imported OpenVINO first, these modules have bound the real telemetry package.
        for module in (convert_impl, converter_utils, telemetry_utils):
            stack.enter_context(patch.object(module, "tm", telemetry_stub))
        program = torch.export.export(build_module().eval(), tuple(map(torch.tensor, example_inputs)))
        return openvino.convert_model(program, input=[list(array.shape) for array in example_inputs])


def _compute_sha256(*chunks: bytes) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
