"""Polygon-RNN's ground-truth polygons, its loss, and the paper's vertex-correction evaluation."""

import cv2
import numpy as np
import shapely
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ml_backend.inference.baseline_predictor import BaselinePredictor
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.modeling.baselines.polygon_rnn import (
    CELL_COUNT,
    END_TOKEN,
    GRID_SIZE,
    MAX_VERTICES,
    EncoderOutput,
    PolygonRnn,
    cells_to_points,
    chebyshev_distance,
    points_to_cells,
    points_to_shape,
)
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.geometry import extract_polygons
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.prompts import PromptSequence
from training.augmentation.label_maps import OBJECT_BIT
from training.baselines.sampler import BaselineExample
from training.evaluation.mask_metrics import compute_iou
from training.simulation.annotator import SimulatedAnnotator

CORRECTION_THRESHOLDS = (1, 2, 3, 4)  # in grid cells
_GRID_REGION = CropRegion(0, 0, GRID_SIZE, GRID_SIZE)
_SMOOTHING_WEIGHTS = (1, 0.15, 0.02, 0)  # of a target cell, by its distance from the ground-truth vertex
_CLOSING_RADIUS = 2  # in grid cells
_AUXILIARY_LOSS_WEIGHT = 4


def extract_gt_vertices(gt_mask: np.ndarray) -> list[int]:
    """Convert a bool mask (H, W) that covers the crop to cell indices.

    Nearby components are merged by morphological closing, and only the largest result is kept.
    """
    shape = shapely.transform(mask_to_polygons(gt_mask), lambda points: points * GRID_SIZE / gt_mask.shape[::-1])
    polygons = extract_polygons(shape)
    if len(polygons) > 1:
        polygons = extract_polygons(shape.buffer(_CLOSING_RADIUS).buffer(-_CLOSING_RADIUS)) or polygons
    exterior = shapely.orient_polygons(polygons[0]).exterior.simplify(0.5)
    cells = points_to_cells(shapely.get_coordinates(exterior), _GRID_REGION)
    return list(dict.fromkeys(cells))[: MAX_VERTICES - 1]


def compute_polygon_loss(network: PolygonRnn, examples: list[BaselineExample], rng: np.random.Generator) -> Tensor:
    """Compute the loss with teacher forcing, starting each polygon at a random vertex."""
    gt_polygons = (extract_gt_vertices(example.label_map & OBJECT_BIT > 0) for example in examples)
    sequences = [np.roll(vertices, rng.integers(len(vertices))) for vertices in gt_polygons]
    step_count = max(map(len, sequences))
    encoded = network.encode_image(network.prepare_inputs([example.network_input for example in examples]))
    padded = network.stack_arrays([np.pad(sequence, (0, step_count - len(sequence)), "edge") for sequence in sequences])
    state, step_logits = None, []
    for length in range(1, step_count + 1):
        logits, state = network.decode_step(encoded.image_features, padded[:, :length], state)
        step_logits.append(logits)

    targets = [_build_targets(sequence, step_count) for sequence in sequences]
    step_targets, boundary_targets, vertex_targets = map(network.stack_arrays, zip(*targets, strict=True))
    sequence_loss = -(step_targets * torch.stack(step_logits, 1).log_softmax(2)).sum() / step_targets.sum()
    boundary_loss = binary_cross_entropy_with_logits(encoded.boundary_logits, boundary_targets)
    first_vertex_loss = binary_cross_entropy_with_logits(encoded.first_vertex_logits, vertex_targets)
    return sequence_loss + _AUXILIARY_LOSS_WEIGHT * (boundary_loss + first_vertex_loss)


def _build_targets(vertices: np.ndarray, step_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Build float32 targets from the cell indices (N,) of one polygon.

    Returns:
        step_targets: (step_count, CELL_COUNT + 1) smoothed distributions, all zero after the end token.
        boundary_target: (CELL_COUNT,) map of the polygon's edges.
        vertex_target: (CELL_COUNT,) smoothed map of its vertices.
    """
    distances = chebyshev_distance(vertices[:, None], np.arange(CELL_COUNT))
    weights = np.array(_SMOOTHING_WEIGHTS, np.float32)[np.minimum(distances, len(_SMOOTHING_WEIGHTS) - 1)]
    step_targets = np.zeros((step_count, CELL_COUNT + 1), np.float32)
    step_targets[: len(vertices) - 1, :CELL_COUNT] = weights[1:] / weights[1:].sum(1, keepdims=True)
    step_targets[len(vertices) - 1, END_TOKEN] = 1
    boundary_target = np.zeros((GRID_SIZE, GRID_SIZE), np.float32)
    cv2.polylines(boundary_target, [cells_to_points(vertices.tolist(), _GRID_REGION).astype(np.int32)], True, 1)
    return step_targets, boundary_target.ravel(), weights.max(0)


def evaluate_vertex_corrections(
    pipeline: SegmentationPipeline, image: InputImage, prompts: PromptSequence, annotator: SimulatedAnnotator
) -> dict[int, tuple[int, float]]:
    """Return the click count and the IoU for each of CORRECTION_THRESHOLDS. The pipeline must hold a Polygon-RNN."""
    predictor = pipeline.predictor
    assert isinstance(predictor, BaselinePredictor)
    network = predictor.network
    assert isinstance(network, PolygonRnn)
    sample = predictor.build_input(image, prompts)
    gt_vertices = extract_gt_vertices(annotator.gt_mask[sample.crop.slices])

    results = {}
    with pipeline.acquire_inference_slot(), predictor.engine.inference_context():
        encoded = network.encode_image(network.prepare_inputs([sample]))
        for threshold in CORRECTION_THRESHOLDS:
            click_count, vertices = _simulate_vertex_corrections(network, encoded, gt_vertices, threshold)
            pred_mask = rasterize_shape(points_to_shape(cells_to_points(vertices, sample.crop)), *image.size)
            results[threshold] = (click_count, compute_iou(pred_mask, annotator.gt_mask, annotator.valid_mask))
    return results


def _simulate_vertex_corrections(
    network: PolygonRnn, encoded: EncoderOutput, gt_vertices: list[int], threshold: int
) -> tuple[int, list[int]]:
    """Decode with the paper's simulated annotator, and return the click count and the vertices.

    The annotator follows `gt_vertices` from the one nearest to the predicted first vertex, and replaces each prediction
    that is more than `threshold` cells off. Correcting an early or a missing end token also counts as a click.
    """
    start_index = int(chebyshev_distance(np.array(gt_vertices), int(encoded.first_vertex_logits.argmax())).argmin())
    expected_sequence = [*gt_vertices[start_index:], *gt_vertices[:start_index], END_TOKEN]
    click_count = 0

    def correct_vertex(vertices: list[int], predicted: int) -> int:
        nonlocal click_count
        expected = expected_sequence[len(vertices)]
        is_close = END_TOKEN not in (predicted, expected) and chebyshev_distance(predicted, expected) <= threshold
        if predicted == expected or is_close:
            return predicted
        click_count += 1
        return expected

    vertices, _ = network.decode_polygon(encoded, correct_vertex)
    return click_count, vertices
