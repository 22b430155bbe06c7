"""Static int8 quantization of linear layers, which a CPU runs about twice as fast as bf16."""

import numpy as np
import torch
from torch import Tensor, nn

# CPUs without VNNI accumulate pairs of products in 16 bits, which a limit of 127 would overflow.
_MAX_QUANTIZED_WEIGHT = 63


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear, input_min: Tensor, input_max: Tensor, use_convolution: bool) -> None:
        """Quantize `layer`, given the bounds of its input channels as float32 tensors (in_features,).

        A few channels have a much larger range than the rest. Scaling each by the square root of its range divides
        the quantization error evenly between the activations and the weights. With `use_convolution`, the layer runs as
        an equivalent 1x1 convolution, and its inputs must have the shape (B, N, in_features).
        """
        super().__init__()
        self.use_convolution = use_convolution
        input_range = (input_max - input_min).clamp(min=1e-4)
        input_scale = (input_range * input_range.max()).sqrt() / 255
        weight = layer.weight * input_scale
        self.inverse_input_scale = nn.Buffer(1 / input_scale)
        self.zero_point = nn.Buffer((127.5 - (input_min + input_max) / 2 / input_scale).round())
        self.weight_scale = nn.Buffer(weight.abs().amax(1, True) / _MAX_QUANTIZED_WEIGHT)
        self.weight = nn.Buffer((weight / self.weight_scale).round().to(torch.int8))
        self.bias = nn.Buffer(layer.bias - (self.weight * self.weight_scale) @ self.zero_point)

    def forward(self, inputs: Tensor) -> Tensor:
        # OpenVINO fuses this pattern into one integer matrix multiplication.
        scaled = inputs * self.inverse_input_scale + self.zero_point
        quantized = torch.fake_quantize_per_tensor_affine(scaled, 1.0, 0, 0, 255)
        weight = self.weight.float() * self.weight_scale
        if not self.use_convolution:
            return nn.functional.linear(quantized, weight, self.bias)
        feature_map = quantized[:, None].permute(0, 3, 1, 2)
        return nn.functional.conv2d(feature_map, weight[:, :, None, None], self.bias).permute(0, 2, 3, 1)[:, 0]


@torch.no_grad()
def quantize_linear_layers(network: nn.Module, input_ranges: dict[str, np.ndarray], use_convolution: bool) -> None:
    """Replace linear layers in place. `input_ranges` maps a layer name to its input bounds (2, in_features)."""
    for name, bounds in input_ranges.items():
        layer = network.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        input_min, input_max = torch.tensor(bounds, dtype=torch.float32)
        network.set_submodule(name, Int8Linear(layer, input_min, input_max, use_convolution))
