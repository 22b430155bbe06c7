"""Check GPU predictions against the CPU's, and compare latency with the official pipeline on the same GPU.

python -m benchmarks.latency.gpu DATASET
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import typer

from benchmarks.latency.sam_reference import ReferenceSam
from benchmarks.latency.speed import measure_server_latency
from benchmarks.support.http_client import (
    latencies_ms,
    print_median_latencies,
    record_latency,
    select_one_sample_per_image,
)
from benchmarks.support.tables import print_table
from ml_backend.engines.pytorch import TorchEngine
from ml_backend.errors import BusyError
from ml_backend.formats.images import read_image
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_checkpoint
from ml_backend.modeling.pretrained import SAM_LARGE, SAM_TINY
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.detector_router import DetectorRouter, get_default_classes
from ml_backend.preannotation.few_shot.fitting import fit_detector
from ml_backend.preannotation.instances import predict_instances
from ml_backend.preannotation.similar.finder import SimilarObjectFinder
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.structures.constants import IMAGE_SIZE
from ml_backend.structures.image import InputImage
from ml_backend.utils.progress import ignore_progress
from training.core.config import TrainingConfig
from training.core.run import train_model
from training.datasets import read_dataset
from training.datasets.structures import ImageRecord
from training.detector import to_labeled_image
from training.evaluation.evaluator import EvaluationSample, evaluate_samples, select_samples

_MIN_MEDIAN_IOU = 0.97  # between the GPU's polygons and the CPU's


def main(dataset: Path, images: int = 12, random_large: bool = False) -> None:
    """--random-large gives Large's encoder seeded random weights, which take as long and need no download."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    image_records = read_dataset(dataset).images
    samples = select_one_sample_per_image(image_records, images)
    pipeline = SegmentationPipeline(TorchEngine("cuda"))
    _check_polygons(pipeline, image_records)
    _check_out_of_memory(pipeline)
    _time_encoder(pipeline)
    _check_preannotation(pipeline, image_records)
    for quality in ("fast", "high"):
        print(f"FOURCLICK_QUALITY={quality}")
        measure_server_latency(samples, {"DEVICE": "cuda", "FOURCLICK_QUALITY": quality})
        print_median_latencies()
        latencies_ms.clear()
    _time_reference(samples, random_large)
    print_median_latencies()
    _check_training(image_records)


def _check_polygons(pipeline: SegmentationPipeline, image_records: list[ImageRecord]) -> None:
    gpu_samples, cpu_samples = (
        evaluate_samples(candidate, select_samples(image_records, 20, 100), PolygonOptions(), ())
        for candidate in (pipeline, SegmentationPipeline(TorchEngine("cpu", bf16=False), quality="high"))
    )
    mutual_ious = [
        (gpu_sample.shape & cpu_sample.shape).area / (gpu_sample.shape | cpu_sample.shape).area
        for gpu_sample, cpu_sample in zip(gpu_samples, cpu_samples, strict=True)
    ]
    ious = [
        f"{100 * np.mean([sample.scores['iou'] for sample in samples]):.2f}" for samples in (gpu_samples, cpu_samples)
    ]
    print_table(
        "IoU on the GPU|on the CPU in float32|Between the two, median|minimum",
        [[*ious, f"{100 * np.median(mutual_ious):.1f}", f"{100 * min(mutual_ious):.1f}"]],
    )
    if np.median(mutual_ious) < _MIN_MEDIAN_IOU:
        raise SystemExit(
            f"Expected a median IoU of {_MIN_MEDIAN_IOU} with the CPU's polygons, got {np.median(mutual_ious):.3f}."
        )


def _check_out_of_memory(pipeline: SegmentationPipeline) -> None:
    """The memory limit applies to this process only."""
    crops = np.zeros((64, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
    try:
        pipeline.embedding_cache.encoder(crops)
        raise SystemExit("Expected an out-of-memory error under the memory limit, got none.")
    except BusyError as error:
        torch.cuda.set_per_process_memory_fraction(1.0)
        print(f"Under the memory limit: {error}")
    print(f"Without the limit, {len(pipeline.embedding_cache.encoder(crops)[0])} crops were encoded.")


def _check_preannotation(pipeline: SegmentationPipeline, image_records: list[ImageRecord]) -> None:
    """Fit a detector to one image, and search that image from one object. The detector must find an object."""
    record = max(image_records[:20], key=lambda record: len(record.instances))
    with tempfile.TemporaryDirectory() as cache_directory, record_latency("Fitting a detector, with loading"):
        detector = fit_detector(pipeline, [to_labeled_image(record)], Path(cache_directory))
    router = DetectorRouter(pipeline.with_model(replace(pipeline.model, detector=detector)))
    query, classes = (
        SimilarQuery([mask_to_polygons(record.instances[0].decode_mask())]),
        get_default_classes(router.pipeline.model),
    )
    pixels = read_image(record.path)
    for _ in range(3):
        with record_latency("Pre-annotating an image"):
            prediction = predict_instances(router, InputImage(object(), pixels), classes, None, PolygonOptions())
        with record_latency("Searching for similar objects"):
            results = SimilarObjectFinder().find(pipeline, InputImage(object(), pixels), query, PolygonOptions())
    print(f"Of {len(record.instances)} objects: {len(prediction.instances)} detections, {len(results)} search results.")
    if not prediction.instances:
        raise SystemExit(f"Expected a detection in the training image {record.path}, got none.")


def _time_encoder(pipeline: SegmentationPipeline) -> None:
    for count in (1, pipeline.engine.batch_size):
        for crops in np.random.default_rng(0).integers(0, 256, (15, count, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8):
            with record_latency(f"Encoder, {count} at a time"):
                pipeline.embedding_cache.encoder(crops)


def _time_reference(samples: list[EvaluationSample], random_large: bool) -> None:
    large, tiny = ReferenceSam(SAM_LARGE, True, random_large), ReferenceSam(SAM_TINY, True)
    # Both have the same decoder. Random weights would give noise, which is slow to encode as RLE.
    decoder = tiny if random_large else large
    for sample in samples:
        size = (sample.image_record.width, sample.image_record.height)
        point = sample.create_annotator().sample_extreme_clicks()[0].points[0]
        embedding = decoder.embed_image(sample.image_record.path)
        torch.cuda.synchronize()
        with record_latency("Reference: Large in bf16, first mask"):
            large.embed_image(sample.image_record.path)
            decoder.predict_brush_rle(embedding, point, size)
        with record_latency("Reference: decoder on a cached embedding"):
            decoder.predict_brush_rle(embedding, point, size)


def _check_training(image_records: list[ImageRecord]) -> None:
    with tempfile.TemporaryDirectory() as output_name:
        train_model(
            image_records,
            Path(output_name),
            TrainingConfig(DEFAULT_MODEL_DIRECTORY, max_steps=100, device="cuda"),
            False,
            time.monotonic(),
            ignore_progress,
        )
        print(f"100 steps: {load_checkpoint(Path(output_name)).metadata.training}")


if __name__ == "__main__":
    typer.run(main)
