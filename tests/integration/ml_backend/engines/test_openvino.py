import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ml_backend.engines import openvino as openvino_engine
from ml_backend.engines.base import InferenceCancelledError, should_cancel
from ml_backend.structures.constants import IMAGE_SIZE

IMPORT_SCRIPT = """
import sys
import ml_backend.engines.openvino

print(sorted(name for name in sys.modules if name.startswith("openvino_telemetry")))
print({module.tm.__name__ for name, module in sys.modules.items() if "openvino" in name and "tm" in vars(module)})
"""


def test_import_binds_telemetry_stub_and_restores_sys_modules():
    output = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], capture_output=True, text=True, check=True).stdout
    telemetry_entries, bound_modules = output.splitlines()
    assert telemetry_entries == "[]"
    assert bound_modules == "{'openvino.tools.ovc.telemetry_stub'}"


def test_compile_sends_no_telemetry_if_host_program_enabled_it(tmp_path, monkeypatch):
    telemetry = Mock()
    modules = [module for name, module in sys.modules.items() if name.startswith("openvino.") and "tm" in vars(module)]
    for module in modules:
        monkeypatch.setattr(module, "tm", telemetry)
    monkeypatch.setattr(openvino_engine, "get_cache_directory", lambda _: tmp_path)
    inputs = np.array([[-1, 2]], np.float32)
    (outputs,) = openvino_engine.OpenVinoEngine().compile("relu", torch.nn.ReLU, [inputs])(inputs)
    assert outputs.tolist() == [[0, 2]]
    assert not telemetry.mock_calls
    assert {module.tm for module in modules} == {telemetry}
    assert "openvino_telemetry" not in sys.modules


def test_inference_is_cancellable_and_works_afterward(pipeline):
    encoder = pipeline.embedding_cache.encoder
    pixels = np.random.default_rng(0).integers(0, 256, (1, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    expected_features = encoder(pixels)

    def encode_with_cancellation():
        should_cancel.set(lambda: True)
        return encoder(pixels[:, ::-1].copy())

    with ThreadPoolExecutor(1) as executor, pytest.raises(InferenceCancelledError):
        executor.submit(encode_with_cancellation).result()
    np.testing.assert_equal(encoder(pixels), expected_features)
