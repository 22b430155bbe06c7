"""Ablation study. Each component is disabled in the trained model, without retraining.

python -m benchmarks.accuracy.ablation DATASET [DATASET ...]
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import shapely
import typer
from PIL import Image

from benchmarks.support.tables import print_table
from ml_backend.engines import create_engine
from ml_backend.formats.images import read_image
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_model, save_checkpoint
from ml_backend.modeling.pretrained import SAM_TINY
from ml_backend.modeling.sam.network import SegmenterNetwork
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import encode_rle
from ml_backend.structures.crop import CropRegion
from ml_backend.transforms.prompt_encoding import MASK_INPUT_CHANNEL, encode_dense_prompts
from training.core.state import to_numpy_state_dict
from training.datasets import read_dataset
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.evaluator import (
    DEFAULT_POLICIES,
    EvaluationSample,
    evaluate_samples,
    select_samples,
    summarize_samples,
)

LARGE_OBJECT_SIZE = 3000  # pixels along its longer side


def main(datasets: list[Path], objects: int = 20, model: Path | None = None) -> None:
    samples = [
        sample for directory in datasets for sample in select_samples(read_dataset(directory).images, objects, 100)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        untrained_directory = Path(temporary_directory)
        save_checkpoint(untrained_directory, to_numpy_state_dict(SegmenterNetwork.from_sam(SAM_TINY.load_sam())), {})

        def evaluate_model(
            directory: Path | None,
            selected_samples: list[EvaluationSample],
            policies: tuple[str, ...] = DEFAULT_POLICIES[:2],
        ) -> list[EvaluationSample]:
            return evaluate_samples(
                SegmentationPipeline(create_engine(), load_model(directory or DEFAULT_MODEL_DIRECTORY)),
                [replace(item, curves={}) for item in selected_samples],
                PolygonOptions(),
                policies,
            )

        def build_row(title: str, directory: Path | None = model) -> list[str]:
            summary = summarize_samples(evaluate_model(directory, samples))
            values = [
                summary["iou"],
                summary["boundary_iou"],
                *(item[-1] for item in summary["iou_after_corrections"].values()),
            ]
            return [title, *(f"{100 * value:.1f}" for value in values), f"{summary['noc90']:.2f}"]

        rows = [build_row("Full model")]
        for title, ablate in _ABLATIONS.items():
            with ablate():
                rows.append(build_row(title))
        rows.append(build_row("Untrained: SAM 2.1 tiny in the same pipeline", untrained_directory))
        print_table("Model|IoU|Boundary IoU|After 5 clicks|After 5 contour clicks|Clicks to 0.9", rows)

        with patch("ml_backend.polygons.postprocess.simplify_shape", lambda shape, tolerance: shape):
            unsimplified_iou = summarize_samples(evaluate_model(model, samples, ()))["iou"]
        print(f"IoU without simplification: {100 * unsimplified_iou:.1f}\n")

        large_samples = [
            _paste_enlarged_object(sample, samples[-1 - index].image_record, untrained_directory)
            for index, sample in enumerate(samples[:12])
        ]
        rows = [_build_large_object_row("With the head", evaluate_model(model, large_samples, ()))]
        with _ABLATIONS["No point head"]():
            rows.append(_build_large_object_row("Without it", evaluate_model(model, large_samples, ())))
        print_table(
            f"{LARGE_OBJECT_SIZE} px objects|IoU|Median distance from the ground-truth contour, px|Median vertices",
            rows,
        )


def _zero_prompt_channels(channels: slice) -> Any:
    def encode(*arguments: Any) -> np.ndarray:
        prompt_maps = encode_dense_prompts(*arguments)
        prompt_maps[..., channels] = 0
        return prompt_maps

    return patch("ml_backend.transforms.prompt_encoding.encode_dense_prompts", encode)


_ABLATIONS: dict[str, Callable[[], Any]] = {
    "No click and box channels": lambda: _zero_prompt_channels(np.s_[:MASK_INPUT_CHANNEL]),
    "No mask input": lambda: _zero_prompt_channels(np.s_[MASK_INPUT_CHANNEL:]),
    "No point head": lambda: patch("ml_backend.inference.sam_predictor._MIN_REFINEMENT_SIZE_RATIO", np.inf),
}


def _paste_enlarged_object(sample: EvaluationSample, background: ImageRecord, directory: Path) -> EvaluationSample:
    """Enlarge the sample's object to LARGE_OBJECT_SIZE, and paste it on `background` with a smooth, sharp edge."""
    box = sample.create_annotator().gt_box
    crop = CropRegion.from_box(box, 0.2, sample.image_record.width, sample.image_record.height)
    size = (np.array([crop.width, crop.height]) * LARGE_OBJECT_SIZE / max(box.width, box.height)).astype(int).tolist()
    blurred_mask = cv2.GaussianBlur(sample.instance.decode_mask()[crop.slices].astype(np.float32), (0, 0), 0.8)
    mask = cv2.resize(blurred_mask, size, interpolation=cv2.INTER_CUBIC) > 0.5
    layers = (read_image(sample.image_record.path)[crop.slices], read_image(background.path))
    foreground_pixels, background_pixels = (cv2.resize(layer, size, interpolation=cv2.INTER_CUBIC) for layer in layers)
    path = directory / f"{sample.image_record.path.stem}-{sample.seed}.jpg"
    Image.fromarray(cv2.GaussianBlur(np.where(mask[..., None], foreground_pixels, background_pixels), (0, 0), 1)).save(
        path, quality=92
    )
    return EvaluationSample(ImageRecord(path, *size), Instance(sample.instance.label, encode_rle(mask)), sample.seed)


def _build_large_object_row(title: str, samples: list[EvaluationSample]) -> list[str]:
    distances = []
    for sample in samples:
        gt_shape = mask_to_polygons(sample.instance.decode_mask())
        distances.append(
            shapely.distance(shapely.points(shapely.get_coordinates(gt_shape)[::20]), sample.shape.boundary)
        )
    summary, distance = summarize_samples(samples), np.median(np.concatenate(distances))
    return [title, f"{100 * summary['iou']:.2f}", f"{distance:.2f}", f"{summary['median_vertices']:.0f}"]


if __name__ == "__main__":
    typer.run(main)
