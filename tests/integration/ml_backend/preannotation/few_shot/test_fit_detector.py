from dataclasses import replace

import numpy as np
import pytest

from ml_backend.errors import InputError
from ml_backend.preannotation.few_shot.features import get_feature_extractor
from ml_backend.preannotation.few_shot.fitting import fit_detector
from ml_backend.preannotation.few_shot.samples import extract_samples
from tests.support.scattered_shapes import create_labeled_image, generate_scene


def fail_to_load():
    raise InputError("The image is corrupt.")


def extract_scene_samples(pipeline, labels, **options):
    return extract_samples(get_feature_extractor(pipeline), labels.load_image(), labels, 864, **options)


def test_fit_detector_reproduces_checkpoint_from_cache_and_skips_unreadable_image(
    pipeline, shape_detector, sample_directory
):
    images = [create_labeled_image(0, load_image=fail_to_load), create_labeled_image(5, (), load_image=fail_to_load)]
    assert fit_detector(pipeline, images, sample_directory).metadata.sha256 == shape_detector.metadata.sha256


@pytest.mark.usefixtures("shape_detector")
def test_fit_detector_after_time_limit_fits_to_cached_images(pipeline, sample_directory):
    images = [create_labeled_image(6, load_image=pytest.fail), create_labeled_image(0)]
    detector = fit_detector(pipeline, images, sample_directory, should_stop=lambda: True)
    assert detector.metadata.training["images"] == 1


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        (create_labeled_image(0, ()), "at least 1 labeled object"),
        (create_labeled_image(0, load_image=fail_to_load), "None of the 6 labeled objects"),
    ],
)
def test_fit_detector_rejects_images_without_usable_object(pipeline, tmp_path, labels, expected_message):
    with pytest.raises(InputError, match=expected_message):
        fit_detector(pipeline, [labels], tmp_path)


def test_extract_samples_takes_empty_exhaustive_image_as_background(pipeline):
    samples = extract_scene_samples(pipeline, create_labeled_image(0, ()))
    assert len(samples.ious) > 0
    assert not samples.ious.any()
    assert not samples.cell_targets.any()


def test_extract_samples_takes_no_background_from_partially_labeled_image(pipeline):
    samples = extract_scene_samples(pipeline, create_labeled_image(0, ("disc",), is_exhaustive=False))
    assert samples.cell_targets[:, 0].all()
    assert samples.ious.all()


def test_extract_samples_takes_rejected_predictions_as_background(pipeline):
    negatives = [item.box for item in generate_scene(0)[1] if item.label == "triangle"]
    samples = extract_scene_samples(pipeline, create_labeled_image(0, (), negatives=negatives, is_exhaustive=False))
    assert np.count_nonzero(samples.ious == 0) >= len(negatives)


def test_extract_samples_matches_proposals_to_boxes_and_infers_background(pipeline):
    labels = create_labeled_image(0, ("disc",), is_exhaustive=False)
    labels = replace(labels, objects=[replace(item, mask=None) for item in labels.objects])
    samples = extract_scene_samples(pipeline, labels, infer_background=True)
    assert set(samples.object_indices[samples.ious > 0.8]) == {0, 1, 2}
    assert not samples.cell_targets[:, 0].all()
