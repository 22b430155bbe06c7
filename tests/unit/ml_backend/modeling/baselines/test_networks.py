import importlib.util

import pytest
import torch

from ml_backend.errors import WeightsError
from ml_backend.modeling.baselines.base import get_network_class
from ml_backend.modeling.baselines.config import BaselineConfig
from training.core.state import to_numpy_state_dict


@torch.no_grad()
def test_dextr_load_arrays_keeps_output_with_added_click_channels():
    source, target = (
        get_network_class("dextr")(BaselineConfig(arch="dextr", inputs=inputs)).eval()
        for inputs in ("extreme", "posneg")
    )
    torch.nn.init.normal_(source.classifier[-1].weight)
    target.load_arrays(to_numpy_state_dict(source))
    inputs = torch.rand(1, 6, 64, 64)
    logits = target(inputs)
    assert logits.std() > 0
    assert torch.allclose(logits, source(inputs[:, :4]), atol=1e-3)


@pytest.mark.skipif(importlib.util.find_spec("detectron2") is not None, reason="detectron2 is installed.")
def test_get_network_class_explains_missing_detectron2():
    with pytest.raises(WeightsError, match=r"environment\.yml"):
        get_network_class("pointrend")
