import pytest
import torch
from torch import nn

from ml_backend.modeling.sam.quantization import Int8Linear


@pytest.mark.parametrize("use_convolution", [False, True])
@torch.no_grad()
def test_int8_linear_approximates_float_layer(use_convolution):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(16, 24), torch.randn(2, 50, 16)
    quantized_layer = Int8Linear(layer, inputs.amin((0, 1)), inputs.amax((0, 1)), use_convolution)
    torch.testing.assert_close(quantized_layer(inputs), layer(inputs), atol=0.05, rtol=0)
