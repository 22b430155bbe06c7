"""Images per second and mask AP50 of the few-shot detector, beside a training-free reference in transformers.

python -m benchmarks.latency.batch DATASET [DATASET ...] [--quick]
"""

import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import torch
import typer
from typer import Option

from benchmarks.latency.prototype_reference import PROMPT_COUNT, PrototypeReference
from benchmarks.learning.preannotation import MIN_SCORE, shuffle_images
from benchmarks.support.detectors import select_frequent_classes
from benchmarks.support.experiments import load_splits
from benchmarks.support.mask_ap import ScoredMasks, compute_mask_ap50, to_scored_masks
from benchmarks.support.tables import print_table
from ml_backend.engines.pytorch import has_bf16
from ml_backend.formats.images import load_input_image
from ml_backend.inference.pipeline import SegmentationPipeline, load_pipeline
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.detector_router import DetectorRouter, get_default_classes
from ml_backend.preannotation.few_shot.fitting import fit_detector
from ml_backend.preannotation.instances import predict_instances
from ml_backend.settings import read_settings
from training.datasets.structures import ImageRecord
from training.detector import to_labeled_image

_QUICK_PROMPT_COUNTS = (8, 72)


def measure_fourclick(
    pipeline: SegmentationPipeline, training_images: list[ImageRecord], test_images: list[ImageRecord], quick: bool
) -> tuple[float, list[ScoredMasks]]:
    """Return the seconds per image at the default threshold, and the masks from `MIN_SCORE` unless `quick`."""
    with TemporaryDirectory() as cache_directory:
        detector = fit_detector(pipeline, list(map(to_labeled_image, training_images)), Path(cache_directory))
    router = DetectorRouter(pipeline.with_model(replace(pipeline.model, detector=detector)))

    def predict_masks(image_record: ImageRecord, threshold: float | None) -> ScoredMasks:
        image, classes = load_input_image(image_record.path), get_default_classes(router.pipeline.model)
        return to_scored_masks(
            predict_instances(router, image, classes, threshold, PolygonOptions()).instances, image_record
        )

    predict_masks(training_images[0], None)  # loads the networks
    seconds, masks = 0.0, []
    for image_record in test_images:
        start_time = time.perf_counter()
        predict_masks(image_record, None)
        seconds += time.perf_counter() - start_time
        masks.append([] if quick else predict_masks(image_record, MIN_SCORE))
    return seconds / len(test_images), masks


def measure_reference(reference: PrototypeReference, test_images: list[ImageRecord]) -> tuple[float, list[ScoredMasks]]:
    reference.predict_masks(test_images[0], _QUICK_PROMPT_COUNTS[0])
    start_time = time.perf_counter()
    masks = [reference.predict_masks(image_record) for image_record in test_images]
    return (time.perf_counter() - start_time) / len(test_images), masks


def extrapolate_reference_seconds(reference: PrototypeReference, image_record: ImageRecord) -> float:
    """Time two small prompt counts, and extrapolate linearly to the full grid. The image's content hardly matters."""
    seconds = []
    for prompt_count in (_QUICK_PROMPT_COUNTS[0], *_QUICK_PROMPT_COUNTS):  # The first call is a warm-up.
        start_time = time.perf_counter()
        reference.predict_masks(image_record, prompt_count)
        seconds.append(time.perf_counter() - start_time)
    return float(np.polyval(np.polyfit(_QUICK_PROMPT_COUNTS, seconds[1:], 1), PROMPT_COUNT))


def main(
    datasets: list[Path],
    training_images: Annotated[int, Option(min=1)] = 5,
    test_images: Annotated[int, Option(min=1)] = 10,
    quick: Annotated[
        bool, Option(help="2 training and 4 test images, no AP, and the reference's time extrapolated once.")
    ] = False,
) -> None:
    pipeline, rows, reference_seconds = load_pipeline(read_settings(), None), [], 0.0
    use_bf16 = has_bf16(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    for dataset in datasets:
        training_split, test_split = map(shuffle_images, load_splits(dataset))
        examples, targets = training_split[: 2 if quick else training_images], test_split[: 4 if quick else test_images]
        seconds, masks = measure_fourclick(pipeline, examples, targets, quick)
        ap50_columns = ["not measured"] * 2
        if not quick:
            reference_seconds, reference_masks = measure_reference(PrototypeReference(examples, use_bf16), targets)
            present = {instance.label for record in targets for instance in record.instances}
            classes = [name for name in select_frequent_classes(training_split) if name in present]
            ap50_columns = [
                f"{100 * np.mean(list(compute_mask_ap50(targets, predictions, classes).values())):.0f}"
                for predictions in (masks, reference_masks)
            ]
        elif not reference_seconds:
            reference_seconds = extrapolate_reference_seconds(PrototypeReference(examples, use_bf16), targets[0])
        rates = [f"{1 / seconds:.2f}", f"{1 / reference_seconds:.3f}", f"{reference_seconds / seconds:.1f}x"]
        rows.append([dataset.name, *rates, *ap50_columns])
    print_table("Dataset|Images per second|Reference|Ratio|Mask AP50|Reference's AP50", rows)


if __name__ == "__main__":
    typer.run(main)
