import pytest

from ml_backend.errors import InputError
from ml_backend.modeling.baselines.config import create_baseline_config
from ml_backend.structures.prompts import ClickType


@pytest.mark.parametrize(
    ("arch", "inputs", "expected_inputs", "expected_policy", "expected_correction_types"),
    [
        ("dextr", None, "posneg", "smart", {ClickType.POSITIVE, ClickType.NEGATIVE}),
        ("dextr", "contour", "contour", "smart", {ClickType.CONTOUR}),
        ("dextr", "extreme", "extreme", "random", set()),
        ("pointrend", None, "contour", "random", {ClickType.CONTOUR}),
        ("pointrend", "uncropped", "uncropped", "random", set()),
        ("polygon-rnn", None, "rgb", "random", {ClickType.CONTOUR}),
    ],
)
def test_create_baseline_config_applies_architecture_defaults(
    arch, inputs, expected_inputs, expected_policy, expected_correction_types
):
    config = create_baseline_config(arch, inputs, None, None, False)
    assert config.inputs == expected_inputs
    assert config.policy == expected_policy
    assert config.correction_types == expected_correction_types


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("unet", None, None, None, False), "--arch must be one of fourclick, dextr"),
        (("dextr", "uncropped", None, None, False), "--inputs for dextr must be one of posneg"),
        (("dextr", "rgb", 2, None, False), "require --inputs"),
        (("pointrend", None, None, "smart", False), "must be random"),
        (("dextr", None, None, None, True), "requires --arch pointrend"),
    ],
)
def test_create_baseline_config_rejects_unsupported_options(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        create_baseline_config(*options)
