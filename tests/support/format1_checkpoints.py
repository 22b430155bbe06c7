"""Checkpoints in format 1, built from the tensor names and shapes that commit 06f6bf7 wrote."""

import hashlib
import json
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_checkpoint
from ml_backend.modeling.migration import migrate_tensor_names

TENSOR_SHAPES = json.loads(Path(__file__).with_name("format1_tensor_shapes.json").read_bytes())
_ENCODER = "facebook/sam2.1-hiera-tiny@de431c4043854a71d8101e17995dfe596bf101a5"
_DEFAULT_INPUTS = {"dextr": "posneg", "pointrend": "contour", "polygon-rnn": "rgb"}


@cache
def serialize_format1_segmenter():
    """Return a weights file with the default model's tensors under their format 1 names."""
    names = Path(__file__).with_name("format1_segmenter_tensors.txt").read_text().split()
    state_dict = load_checkpoint(DEFAULT_MODEL_DIRECTORY).state_dict
    old_names = migrate_tensor_names({name: name for name in names}, "fourclick")
    return safetensors.numpy.save({old_names[name]: array for name, array in state_dict.items()})


def write_format1_segmenter(directory):
    """Return the SHA-256 of the weights file."""
    content = serialize_format1_segmenter()
    sha256 = hashlib.sha256(content).hexdigest()
    metadata = {"format": 1, "arch": "fourclick", "encoder": _ENCODER, "sha256": sha256, "training": {}}
    (directory / "model.safetensors").write_bytes(content)
    (directory / "model.json").write_text(json.dumps(metadata))
    return sha256


def write_format1_checkpoint(directory, network_name):
    """Write "detector" or a baseline arch, with each tensor filled with its index in the state dict.

    Returns:
        The SHA-256 of the weights file.
    """
    shapes = TENSOR_SHAPES[network_name]
    arrays = {name: np.full(shape, index, np.float16) for index, (name, shape) in enumerate(shapes.items())}
    content = safetensors.numpy.save(arrays)
    metadata = {"format": 1, "sha256": hashlib.sha256(content).hexdigest(), "training": {}}
    if network_name == "detector":
        component = "detector"
        metadata |= {"arch": "fourclick", "detects": {"classes": ["disc"], "tile": 160, "threshold": 0.4}}
    else:
        component = "model"
        design = {"arch": network_name, "inputs": _DEFAULT_INPUTS[network_name], "clicks": 1, "policy": "random"}
        metadata |= {"arch": network_name, "design": design | {"coco": False}}
    (directory / f"{component}.safetensors").write_bytes(content)
    (directory / f"{component}.json").write_text(json.dumps(metadata))
    return metadata["sha256"]
