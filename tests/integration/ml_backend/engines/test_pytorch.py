import numpy as np
import torch

from ml_backend.engines.pytorch import DeviceArray, TorchEngine
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.structures.boxes import Box
from ml_backend.structures.image import InputImage
from ml_backend.structures.prompts import Click, ClickType
from tests.support.synthetic_image import ELLIPSE, polygon_iou, render_pixels


class SharedBufferModule(torch.nn.Module):
    """Like a CUDA graph, it writes each result to the same memory."""

    def __init__(self):
        super().__init__()
        self.buffer = torch.nn.Buffer(torch.zeros(2, 2))

    def forward(self, inputs):
        return self.buffer.copy_(inputs + 1), inputs * 2


def test_device_output_is_accepted_as_input_and_survives_next_call():
    inputs = np.array([[1, 2], [3, 4]], np.float32)
    function = TorchEngine("cpu", bf16=False).compile("", SharedBufferModule, [inputs], device_outputs=[0])
    device_array, _ = function(inputs)
    _, host_array = function(device_array)
    assert (type(device_array), type(host_array)) == (DeviceArray, np.ndarray)
    assert host_array.tolist() == [[4, 6], [8, 10]]
    assert np.asarray(device_array[1, None].copy()).tolist() == [[4, 5]]
    assert (device_array.shape, device_array.nbytes) == ((2, 2), 16)


def test_segment_copies_no_feature_map_to_host(monkeypatch):
    monkeypatch.delattr(DeviceArray, "__array__")
    pipeline = SegmentationPipeline(TorchEngine("cpu", bf16=False))
    prompts = (Box(*ELLIPSE.bounds), Click(ClickType.POSITIVE, *ELLIPSE.centroid.coords[0]))
    prediction = pipeline.segment(InputImage("synthetic", render_pixels()), prompts, PolygonOptions())
    assert polygon_iou(prediction.shape, ELLIPSE) > 0.9
