"""Calibrate int8 quantization: measure the per-channel input range of each linear layer of an encoder.

python -m training.calibration DATASET [--windows N] [--dinov2]
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import safetensors.numpy
import torch
import typer
from torch import Tensor, nn

from ml_backend.formats.images import read_image
from ml_backend.modeling.detection.dinov2 import Dinov2Encoder
from ml_backend.modeling.pretrained import DINOV2, DINOV2_RANGES_PATH, ENCODER_RANGES_PATH, SAM_TINY
from ml_backend.modeling.sam.image_encoder import CropEncoder
from ml_backend.preannotation.few_shot.features import DINOV2_IMAGE_SIZE
from ml_backend.structures.constants import IMAGE_SIZE
from training.datasets import read_dataset
from training.segmenter.sampler import CropSampler

# The fraction of crops that each bound covers. Covering all crops would make the quantization steps too large.
_COVERAGE_QUANTILE = 0.9
_DINOV2_IMAGE_STEP, _DINOV2_IMAGE_COUNT = 50, 24  # DINOv2 is calibrated on every 50th image, by file name.


def calibrate_encoder(
    dataset_path: Annotated[Path, typer.Argument(metavar="DATASET")],
    crop_count: Annotated[int, typer.Option("--windows", min=1, help="Number of random crops to encode.")] = 120,
    dinov2: Annotated[bool, typer.Option("--dinov2", help="Calibrate DINOv2, on whole images.")] = False,
) -> None:
    """Measure activation ranges on a dataset, and overwrite encoder_ranges.safetensors or dinov2_ranges.safetensors."""
    image_records = [record for record in read_dataset(dataset_path).images if record.split != "test"]
    if dinov2:
        paths = sorted(record.path for record in image_records)[::_DINOV2_IMAGE_STEP][:_DINOV2_IMAGE_COUNT]
        images = (
            cv2.resize(read_image(path), (DINOV2_IMAGE_SIZE,) * 2, interpolation=cv2.INTER_AREA) for path in paths
        )
        ranges = _measure_ranges(Dinov2Encoder(DINOV2.get_verified_weights(), DINOV2_IMAGE_SIZE), "layers", images)
    else:
        encoder = CropEncoder(SAM_TINY.load_sam(IMAGE_SIZE))
        sampler = CropSampler(image_records, np.random.default_rng(0), copy_paste=True, shared_crops=False)
        samples = filter(None, (sampler.sample_crop() for _ in range(crop_count)))
        ranges = _measure_ranges(encoder, "backbone", (sample.pixels for sample in samples))
    safetensors.numpy.save_file(ranges, DINOV2_RANGES_PATH if dinov2 else ENCODER_RANGES_PATH)


@torch.no_grad()
def _measure_ranges(encoder: nn.Module, submodule_name: str, images: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """Return float16 (2, input_dim) bounds for each linear layer in the submodule, from uint8 RGB `images`."""
    observed_ranges = defaultdict(list)

    def record_input_range(layer_name: str, _layer: nn.Module, inputs: tuple[Tensor]) -> None:
        observed_ranges[layer_name].append(torch.stack(inputs[0].flatten(0, -2).aminmax(dim=0)).numpy())

    for layer_name, layer in encoder.get_submodule(submodule_name).named_modules(prefix=submodule_name):
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(partial(record_input_range, layer_name))
    for pixels in images:
        encoder(torch.tensor(pixels[None]))

    calibrated_ranges = {}
    for layer_name, crop_ranges in observed_ranges.items():
        minima, maxima = np.stack(crop_ranges, 1)
        bounds = [np.quantile(minima, 1 - _COVERAGE_QUANTILE, 0), np.quantile(maxima, _COVERAGE_QUANTILE, 0)]
        calibrated_ranges[layer_name] = np.stack(bounds).astype(np.float16)
    return calibrated_ranges


if __name__ == "__main__":
    typer.run(calibrate_encoder)
