from pathlib import Path

import pytest

from ml_backend.errors import InputError
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY
from training.core.initial_model import select_initial_model


@pytest.mark.parametrize(
    ("options", "expected_directory", "expected_arch"),
    [
        ({}, DEFAULT_MODEL_DIRECTORY, None),
        ({"arch": "fourclick", "base_model_directory": Path("base")}, Path("base"), None),
        ({"model_directory": DEFAULT_MODEL_DIRECTORY, "base_model_directory": Path()}, DEFAULT_MODEL_DIRECTORY, None),
        ({"from_sam": True}, None, None),
        ({"arch": "dextr", "clicks": 2}, None, "dextr"),
    ],
)
def test_select_initial_model_resolves_options(options, expected_directory, expected_arch):
    directory, baseline_config = select_initial_model(**options)
    assert directory == expected_directory
    assert (baseline_config and baseline_config.arch) == expected_arch


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"model_directory": DEFAULT_MODEL_DIRECTORY, "from_sam": True}, "Pass only one"),
        ({"model_directory": DEFAULT_MODEL_DIRECTORY, "arch": "dextr"}, "keeps its architecture"),
        ({"model_directory": DEFAULT_MODEL_DIRECTORY, "clicks": 2}, "keeps its architecture"),
        ({"arch": "dextr", "from_sam": True}, "needs the default architecture"),
        ({"inputs": "rgb"}, "need a baseline model"),
    ],
)
def test_select_initial_model_rejects_contradiction(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        select_initial_model(**options)
