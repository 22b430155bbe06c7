"""The engine interface, which compiles a torch module into a function of NumPy arrays, and inference cancellation."""

import os
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import nn

Arrays = tuple[np.ndarray, ...]
DeviceArrays = tuple[Any, ...]
"""Arrays that may be in GPU memory. They support `nbytes`, `shape`, indexing, `copy` and `np.asarray`, and every
function of the same engine accepts them."""
InferenceFunction = Callable[..., Arrays]
ModuleFactory = Callable[[], "nn.Module"]

should_cancel: ContextVar[Callable[[], bool] | None] = ContextVar("should_cancel", default=None)
"""Set in threads that run speculative inference. If it returns True, an engine may raise InferenceCancelledError."""

_ISAS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


def is_cpu_bf16_allowed() -> bool:
    """Check ONEDNN_MAX_CPU_ISA. Both engines respect this limit, but still report the CPU's full capabilities."""
    return os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() not in _ISAS_WITHOUT_BF16


class InferenceCancelledError(Exception):
    """Inference was aborted because `should_cancel` returned True."""


class Engine(Protocol):
    name: str
    batch_size: int
    """The most efficient number of crops per encoder call."""
    is_gpu: bool
    use_int8: bool
    """Whether the image encoder is faster when quantized."""
    use_int8_convolution: bool
    """Whether a quantized linear layer is faster as a 1x1 convolution."""

    def compile(
        self,
        cache_key: str,
        build_module: ModuleFactory,
        example_inputs: Sequence[np.ndarray],
        device_outputs: Collection[int] = (),
    ) -> InferenceFunction:
        """Return a thread-safe function with float32 outputs, for inputs shaped like `example_inputs`.

        Args:
            cache_key: Identifies the module and its weights. On a cache hit, `build_module` is not called.
            build_module: A function or class that creates the module. Its source file is part of the cache key.
            example_inputs: One array per argument of the module's `forward`.
            device_outputs: The indices of the outputs that stay on the device, as described for `DeviceArrays`.
        """
        ...
