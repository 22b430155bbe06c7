from dataclasses import replace

import cv2
import numpy as np
import pytest

from ml_backend.formats.images import read_image
from ml_backend.structures.constants import IMAGE_SIZE
from training.augmentation.copy_paste import CopyPasteAugmenter
from training.augmentation.label_maps import OBJECT_BIT
from training.datasets import read_dataset
from training.segmenter.sampler import CropSampler


@pytest.fixture(scope="module")
def image_records(notched_disc_dataset):
    return read_dataset(notched_disc_dataset).images


@pytest.mark.parametrize("method_name", ["paste_object", "paste_low_contrast_region", "paste_occluder"])
def test_paste_method_changes_pixels_inside_returned_mask(image_records, method_name):
    image, host_mask = read_image(image_records[0].path), image_records[0].instances[0].decode_mask()
    # The host image is not a source: its disc pasted onto itself would change no pixel.
    paste = getattr(CopyPasteAugmenter(image_records[1:], np.random.default_rng(0)), method_name)
    for _ in range(15):
        augmented, mask = paste(image) if method_name == "paste_object" else paste(image, host_mask)
        assert (augmented.shape, augmented.dtype, mask.dtype) == (image.shape, np.uint8, bool)
        assert (augmented != image).any(2)[mask].mean() > 0.9


def test_paste_occluder_keeps_pixels_far_from_mask(image_records):
    image, host_mask = read_image(image_records[0].path), image_records[0].instances[0].decode_mask()
    augmenter = CopyPasteAugmenter(image_records, np.random.default_rng(0))
    for _ in range(15):
        augmented, mask = augmenter.paste_occluder(image, host_mask)
        is_far = cv2.dilate(mask.view(np.uint8), np.ones((15, 15), np.uint8)) == 0
        np.testing.assert_array_equal(augmented[is_far], image[is_far])


def test_paste_pattern_changes_only_pixels_of_host(image_records):
    image, host_mask = read_image(image_records[0].path), image_records[0].instances[0].decode_mask()
    augmenter = CopyPasteAugmenter(image_records[1:], np.random.default_rng(0))
    is_changed = np.any([(augmenter.paste_pattern(image, host_mask) != image).any(2) for _ in range(15)], 0)
    assert is_changed[host_mask].mean() > 0.5
    assert not is_changed[cv2.dilate(host_mask.view(np.uint8), np.ones((11, 11), np.uint8)) == 0].any()


def test_paste_thin_object_uses_silhouettes(image_records, tmp_path):
    cv2.imwrite(str(tmp_path / "square.png"), np.full((16, 16), 255, np.uint8))
    augmenter = CopyPasteAugmenter(image_records, np.random.default_rng(0), [tmp_path / "square.png"])
    masks = [augmenter.paste_thin_object(read_image(image_records[0].path))[1] for _ in range(20)]
    is_rectangle = [mask.sum() == mask.any(0).sum() * mask.any(1).sum() for mask in masks]
    assert 0 < sum(is_rectangle) < len(masks)


def test_sample_crop_with_copy_paste_returns_valid_samples(image_records):
    records = [replace(image_records[0], instances=[]), *image_records[1:]]
    sampler = CropSampler(records, np.random.default_rng(0), copy_paste=True, shared_crops=True)
    samples = list(filter(None, (sampler.sample_crop() for _ in range(80))))
    assert len(samples) > 70
    assert {sample.pixels.shape for sample in samples} == {(IMAGE_SIZE, IMAGE_SIZE, 3)}
    assert min(np.count_nonzero(sample.labels[0] & OBJECT_BIT) for sample in samples) >= 6
