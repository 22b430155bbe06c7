import hashlib

import numpy as np
import pytest
import torch

from ml_backend.modeling.baselines.base import get_network_class
from ml_backend.modeling.checkpoint import load_checkpoint, load_model, save_checkpoint
from ml_backend.modeling.detection.head import DetectorHead
from ml_backend.modeling.migration import migrate_tensor_names
from ml_backend.modeling.sam.network import SegmenterNetwork
from tests.support.format1_checkpoints import TENSOR_SHAPES, write_format1_checkpoint, write_format1_segmenter


def list_fill_values(network):
    return [tensor.max().item() for tensor in network.state_dict().values()]


def test_load_model_migrates_segmenter_and_keeps_version(tmp_path):
    sha256 = write_format1_segmenter(tmp_path)
    model = load_model(tmp_path)
    network = SegmenterNetwork.from_state_dict(model.segmenter.state_dict)
    assert model.segmenter.metadata.format == 1
    assert model.version == f"fourclick-{sha256[:8]}"
    assert network.state_dict().keys() == model.segmenter.state_dict.keys()


def test_load_model_migrates_detector_and_keeps_version_and_file(tmp_path):
    segmenter_sha256, sha256 = write_format1_segmenter(tmp_path), write_format1_checkpoint(tmp_path, "detector")
    model = load_model(tmp_path)
    head = DetectorHead(1)
    head.load_state_dict({name: torch.tensor(array) for name, array in model.detector.state_dict.items()})
    assert list_fill_values(head) == list(range(len(TENSOR_SHAPES["detector"])))
    assert model.version == f"fourclick-{segmenter_sha256[:8]}-{sha256[:8]}"
    assert hashlib.sha256((tmp_path / "detector.safetensors").read_bytes()).hexdigest() == sha256


@pytest.mark.parametrize("arch", ["dextr", "polygon-rnn", pytest.param("pointrend", marks=pytest.mark.detectron2)])
def test_load_model_migrates_baseline_and_keeps_version(tmp_path, caplog, arch):
    sha256 = write_format1_checkpoint(tmp_path, arch)
    model = load_model(tmp_path)
    network = get_network_class(arch)(model.segmenter.metadata.baseline_config)
    network.load_arrays(model.segmenter.state_dict)
    assert list_fill_values(network) == list(range(len(TENSOR_SHAPES[arch])))
    assert model.version == f"fourclick-{sha256[:8]}"
    assert not caplog.records


@pytest.mark.parametrize("network_name", TENSOR_SHAPES)
def test_migrate_tensor_names_is_idempotent(network_name):
    migrated = migrate_tensor_names(TENSOR_SHAPES[network_name], network_name)
    assert migrate_tensor_names(migrated, network_name) == migrated


def test_save_checkpoint_writes_migrated_model_as_format_2(tmp_path):
    write_format1_segmenter(tmp_path)
    expected_state_dict = load_checkpoint(tmp_path).state_dict
    save_checkpoint(tmp_path, expected_state_dict, {})
    checkpoint = load_checkpoint(tmp_path)
    assert checkpoint.metadata.format == 2
    np.testing.assert_equal(checkpoint.state_dict, expected_state_dict)
