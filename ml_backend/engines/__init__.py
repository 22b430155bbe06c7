"""Inference engines, which run the PyTorch definition of each network on the available hardware."""

import ctypes
import re

from ml_backend.engines.base import Engine
from ml_backend.errors import InputError


def create_engine(device: str = "auto") -> Engine:
    """Create the engine for `auto`, `cpu`, `cuda` or `cuda:N`: PyTorch on a GPU, OpenVINO on a CPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InputError(f"DEVICE must be auto, cpu, cuda or cuda:N, got {device!r}.")
    if device != "cpu" and has_cuda():
        from ml_backend.engines.pytorch import TorchEngine

        return TorchEngine("cuda" if device == "auto" else device)
    if device.startswith("cuda"):
        raise InputError(f"DEVICE is {device}, but no CUDA GPU is available. Set DEVICE to auto or cpu.")
    from ml_backend.engines.openvino import OpenVinoEngine

    return OpenVinoEngine()


def has_cuda() -> bool:
    # Check for the driver first, since importing torch takes seconds and a lot of memory.
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
