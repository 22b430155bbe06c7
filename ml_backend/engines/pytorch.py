"""The PyTorch engine, for GPUs and for dynamic input shapes. In float32 it is the reference for tests."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ml_backend.engines.base import DeviceArrays, Engine, InferenceFunction, ModuleFactory, is_cpu_bf16_allowed
from ml_backend.errors import BusyError

_GPU_BATCH_SIZE = 16
# A CUDA graph has static buffers, and no other kernel may run while one is captured.
_gpu_lock = threading.RLock()

_TensorFunction = Callable[..., list[Tensor]]


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported()) and is_cpu_bf16_allowed()


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Convert a GPU out-of-memory error to BusyError."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        if "out of memory" not in str(error):
            raise
        raise BusyError(
            "The GPU is out of memory. Stop other programs that use it, or set DEVICE to another GPU or to cpu."
        ) from None


class TorchEngine:
    use_int8 = False
    use_int8_convolution = False

    def __init__(self, device: str, bf16: bool = True) -> None:
        """`bf16` has no effect on a device without native support for it."""
        self.device = torch.device(device)
        self.use_bf16 = bf16 and has_bf16(self.device)
        self.name = f"torch {device} {'bf16' if self.use_bf16 else 'f32'}"
        self.is_gpu = self.device.type == "cuda"
        self.batch_size = _GPU_BATCH_SIZE if self.is_gpu else 1

    @classmethod
    def from_engine(cls, engine: Engine) -> "TorchEngine":
        """Return a PyTorch engine on the device of `engine`, for networks that have no static graph."""
        return engine if isinstance(engine, cls) else cls("cpu")

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        """Enable inference mode and autocast. On a GPU, also select the device and serialize access to it."""
        autocast = torch.autocast(self.device.type, torch.bfloat16, self.use_bf16, cache_enabled=False)
        with translate_out_of_memory(), torch.inference_mode(), autocast:
            if not self.is_gpu:
                yield
                return
            with _gpu_lock, torch.cuda.device(self.device):
                yield

    def compile(
        self,
        cache_key: str,
        build_module: ModuleFactory,
        example_inputs: Sequence[np.ndarray],
        device_outputs: Collection[int] = (),
    ) -> InferenceFunction:
        """The function also accepts shapes other than those of `example_inputs`, and runs them without a CUDA graph."""
        module = build_module().eval()
        example_shapes = [array.shape for array in example_inputs]

        def run_eager(*tensors: Tensor) -> list[Tensor]:
            return [output.float() for output in module(*(tensor.to(self.device) for tensor in tensors))]

        run_static: _TensorFunction = run_eager
        with self.inference_context():
            module.to(self.device)
            if example_inputs and self.is_gpu:
                static_inputs = [torch.tensor(array, device=self.device) for array in example_inputs]
                run_static = _capture_cuda_graph(run_eager, static_inputs)

        def run_inference(*arrays: np.ndarray | DeviceArray) -> DeviceArrays:
            function = run_static if [array.shape for array in arrays] == example_shapes else run_eager
            with self.inference_context():
                # The next replay of a CUDA graph overwrites its outputs, so those that stay on the device are cloned.
                return tuple(
                    DeviceArray(output.clone(), self) if index in device_outputs else output.cpu().numpy()
                    for index, output in enumerate(function(*map(_to_tensor, arrays)))
                )

        return run_inference


class DeviceArray:
    """A network's output that is copied to the host only if NumPy reads it."""

    def __init__(self, tensor: Tensor, engine: TorchEngine) -> None:
        self.tensor, self._engine = tensor, engine
        self.shape, self.nbytes = tuple(tensor.shape), tensor.nbytes

    def __getitem__(self, index: Any) -> "DeviceArray":
        return DeviceArray(self.tensor[index], self._engine)

    def copy(self) -> "DeviceArray":
        with self._engine.inference_context():
            return DeviceArray(self.tensor.clone(), self._engine)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with self._engine.inference_context():
            return np.asarray(self.tensor.cpu().numpy(), dtype, copy=copy or None)


def _to_tensor(array: np.ndarray | DeviceArray) -> Tensor:
    if isinstance(array, DeviceArray):
        return array.tensor
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _capture_cuda_graph(function: _TensorFunction, static_inputs: list[Tensor]) -> _TensorFunction:
    """Capture `function` as a CUDA graph. At batch size 1, launching the kernels takes longer than running them."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function(*static_inputs)  # The lazy initialization of CUDA libraries cannot be captured.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        static_outputs = function(*static_inputs)

    def replay_graph(*tensors: Tensor) -> list[Tensor]:
        for static_input, tensor in zip(static_inputs, tensors, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return static_outputs

    return replay_graph
