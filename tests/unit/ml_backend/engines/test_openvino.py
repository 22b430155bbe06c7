import re
import shutil

import numpy as np
import pytest

from ml_backend.engines import openvino as openvino_engine
from ml_backend.engines.openvino import OpenVinoEngine, list_graph_sources

EXAMPLE_INPUTS = [np.zeros((1, 3), np.float32)]


def build_module():
    pytest.fail("Computing the hash must not build the module.")


def compute_hash(engine=None, cache_key="key", factory=build_module, example_inputs=EXAMPLE_INPUTS):
    return (engine or OpenVinoEngine()).compute_graph_hash(cache_key, factory, example_inputs)


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    ignore = shutil.ignore_patterns("weights", "__pycache__")
    directory = shutil.copytree(openvino_engine.PACKAGE_DIRECTORY, tmp_path / "ml_backend", ignore=ignore)
    monkeypatch.setattr(openvino_engine, "PACKAGE_DIRECTORY", directory)
    return directory


@pytest.mark.parametrize(
    ("source_path", "expected_change"),
    [
        ("modeling/layers.py", True),
        ("modeling/sam/hiera.py", True),
        ("transforms/prompt_encoding.py", True),
        ("engines/openvino.py", True),
        ("server/app.py", False),
    ],
)
def test_compute_graph_hash_tracks_network_sources(package_copy, source_path, expected_change):
    original_hash = compute_hash()
    with (package_copy / source_path).open("a") as file:
        file.write("EDITED = True\n")
    assert (compute_hash() != original_hash) == expected_change


@pytest.mark.parametrize(
    "arguments", [{"cache_key": "other"}, {"factory": shutil.copytree}, {"example_inputs": [np.zeros((2, 3), "f4")]}]
)
def test_compute_graph_hash_tracks_arguments(arguments):
    assert compute_hash(**arguments) != compute_hash()


@pytest.mark.parametrize("attribute", ["use_int8", "use_int8_convolution"])
def test_compute_graph_hash_tracks_quantization(attribute):
    engine = OpenVinoEngine()
    setattr(engine, attribute, not getattr(engine, attribute))
    assert compute_hash(engine) != compute_hash()


@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_compute_graph_hash_tracks_library_version(monkeypatch, library):
    original_hash, get_version = compute_hash(), openvino_engine.version
    monkeypatch.setattr(openvino_engine, "version", lambda name: "0.0" if name == library else get_version(name))
    assert compute_hash() != original_hash


def test_list_graph_sources_fails_without_modeling_sources(package_copy):
    shutil.rmtree(package_copy / "modeling")
    with pytest.raises(FileNotFoundError, match="No network sources"):
        list_graph_sources()


def test_list_graph_sources_covers_imports_of_converted_networks():
    package_directory = openvino_engine.PACKAGE_DIRECTORY
    network_paths = [*package_directory.glob("modeling/sam/*.py"), package_directory / "modeling/detection/head.py"]
    imported_paths = {
        package_directory / f"{module_name.replace('.', '/')}.py"
        for path in network_paths
        for module_name in re.findall(r"from ml_backend\.(\S+) import", path.read_text())
    }
    assert package_directory / "structures/constants.py" in imported_paths
    assert imported_paths <= set(list_graph_sources())
