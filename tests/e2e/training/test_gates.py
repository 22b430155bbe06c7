from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import shapely

from ml_backend.formats.images import load_input_image
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_checkpoint, load_model
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import shape_to_rle
from ml_backend.structures.predictions import PolygonPrediction
from ml_backend.utils.progress import ignore_progress
from tests.support.notched_discs import SIZE, write_dataset
from training.core.weight_interpolation import interpolate_weights
from training.datasets import read_dataset
from training.evaluation.evaluator import EvaluationSample
from training.retraining.segmenter_gate import evaluate_segmenter_gate


@pytest.fixture(scope="module")
def holdout_images(tmp_path_factory):
    return read_dataset(write_dataset(tmp_path_factory.mktemp("holdout"), range(100, 109), 9)).images


@pytest.fixture(scope="module")
def edited_images(holdout_images):
    return holdout_images[:4]


@pytest.fixture(scope="module")
def accepted_images(pipeline, holdout_images):
    """Images whose annotation is the default model's wrong prediction, accepted unchanged."""
    records = []
    for record in holdout_images[4:]:
        clicks = EvaluationSample(record, record.instances[0], 0).create_annotator().sample_extreme_clicks()
        shape = pipeline.segment(load_input_image(record.path), clicks, PolygonOptions()).shape
        records.append(replace_annotation(record, shape, accepted=True, model_labelled=True))
    return records


@pytest.fixture(scope="module")
def trained_pipeline(pipeline, trained_model):
    return pipeline.with_model(load_model(trained_model.directory))


def replace_annotation(record, shape, **attributes):
    return replace(record, instances=[replace(record.instances[0], rle=shape_to_rle(shape, *SIZE), **attributes)])


def test_segmenter_gate_passes_better_candidate(pipeline, trained_pipeline, edited_images):
    result = evaluate_segmenter_gate(pipeline, trained_pipeline, edited_images, ignore_progress)
    assert result.passed, result.reason
    assert result.candidate_score > result.active_score + 0.05


def test_segmenter_gate_rejects_worse_candidate(pipeline, trained_pipeline, edited_images):
    result = evaluate_segmenter_gate(trained_pipeline, pipeline, edited_images, ignore_progress)
    assert result.reason.startswith("No improvement")


def test_segmenter_gate_counts_group_as_one_observation(pipeline, trained_pipeline, edited_images):
    frames = [replace(record, group=str(index % 3)) for index, record in enumerate(edited_images)]
    result = evaluate_segmenter_gate(pipeline, trained_pipeline, frames, ignore_progress)
    assert not result.passed
    assert result.reason.startswith("Too few")


def test_segmenter_gate_passes_despite_accepted_errors(pipeline, trained_pipeline, edited_images, accepted_images):
    result = evaluate_segmenter_gate(pipeline, trained_pipeline, accepted_images + edited_images, ignore_progress)
    assert result.passed, result.reason


def test_segmenter_gate_needs_human_edited_polygons(pipeline, trained_pipeline, accepted_images):
    result = evaluate_segmenter_gate(pipeline, trained_pipeline, accepted_images, ignore_progress)
    assert result.reason.startswith("Too few")


def test_segmenter_gate_rejects_regression_on_accepted_instances(
    pipeline, trained_pipeline, edited_images, accepted_images
):
    def segment(image, prompts, options):
        if image.cache_key in {record.path for record in accepted_images}:
            return PolygonPrediction(shapely.box(0, 0, 9, 9), 1)
        return trained_pipeline.segment(image, prompts, options)

    candidate = SimpleNamespace(segment=segment)
    assert not evaluate_segmenter_gate(pipeline, candidate, accepted_images + edited_images, ignore_progress).passed


def test_segmenter_gate_rejects_annotations_of_other_images(pipeline, holdout_images):
    corners = np.random.default_rng(0).integers(5, 100, (6, 2))
    mismatched_images = [
        replace_annotation(record, shapely.box(*corner, *(corner + 50)))
        for record, corner in zip(holdout_images, corners, strict=False)
    ]

    def segment_without_image(image, prompts, options):
        return PolygonPrediction(shapely.multipoints([prompt.points[0] for prompt in prompts]).buffer(0.5).envelope, 1)

    candidate = SimpleNamespace(segment=segment_without_image)
    result = evaluate_segmenter_gate(pipeline, candidate, mismatched_images, ignore_progress)
    assert result.candidate_score > result.active_score
    assert not result.passed
    assert "do not match their images" in result.reason


def test_interpolate_weights_returns_midpoint(trained_model, tmp_path):
    interpolate_weights(DEFAULT_MODEL_DIRECTORY, trained_model.directory, 0.5, tmp_path)
    # Only small tensors are stored in float32.
    initial, midpoint, trained = (
        np.concatenate([array.ravel() for _, array in sorted(state_dict.items()) if array.size <= 4096])
        for state_dict in (
            load_checkpoint(directory).state_dict
            for directory in (DEFAULT_MODEL_DIRECTORY, tmp_path, trained_model.directory)
        )
    )
    assert (initial != trained).any()
    np.testing.assert_allclose(midpoint, (initial + trained) / 2, atol=1e-6)
