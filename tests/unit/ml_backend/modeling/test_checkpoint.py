import json

import numpy as np
import pytest

from ml_backend.errors import WeightsError
from ml_backend.modeling.checkpoint import FORMAT_VERSION, load_checkpoint, save_checkpoint


@pytest.fixture
def model_directory(tmp_path):
    save_checkpoint(tmp_path, {"weight": np.ones(3, np.float32)}, {})
    return tmp_path


@pytest.mark.parametrize("filename", ["model.safetensors", "model.json"])
def test_load_checkpoint_rejects_truncated_file(model_directory, filename):
    path = model_directory / filename
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(WeightsError, match=f"{filename} is corrupt"):
        load_checkpoint(model_directory)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"format": FORMAT_VERSION + 1}, "newer fourclick"),
        ({"arch": "unet"}, "newer fourclick"),
        ({"arch": "dextr"}, "corrupt: `design`"),
        ({"design": {"arch": "dextr", "inputs": "rgb"}}, "corrupt: `design`"),
        ({"arch": "dextr", "design": {"arch": "dextr", "inputs": "uncropped"}}, "corrupt: `design`"),
        ({"detects": {"classes": ["car"], "tile": 64, "threshold": 0.5}}, "corrupt: `detects`"),
    ],
)
def test_load_checkpoint_rejects_invalid_metadata(model_directory, overrides, expected_message):
    path = model_directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | overrides))
    with pytest.raises(WeightsError, match=expected_message):
        load_checkpoint(model_directory)
