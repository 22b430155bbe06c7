"""The objects on which benchmarks score a segmenter."""

from pathlib import Path

from ml_backend.engines import create_engine
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.checkpoint import load_model
from ml_backend.polygons.postprocess import PolygonOptions
from training.datasets.structures import ImageRecord
from training.evaluation.evaluator import evaluate_samples, select_samples, summarize_samples

OBJECT_COUNT, MIN_AREA = 150, 100


def compute_four_click_iou(model: Path, test_images: list[ImageRecord]) -> float:
    samples = evaluate_samples(
        SegmentationPipeline(create_engine(), load_model(model)),
        select_samples(test_images, OBJECT_COUNT, MIN_AREA),
        PolygonOptions(),
        (),
    )
    return float(summarize_samples(samples)["iou"])
