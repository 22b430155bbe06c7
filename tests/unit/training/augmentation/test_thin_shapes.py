import cv2
import numpy as np

from training.augmentation.thin_shapes import render_holes, render_thin_shape


def test_render_thin_shape_has_longer_contour_than_compact_shape():
    rng = np.random.default_rng(0)
    for _ in range(30):
        mask = render_thin_shape(200, rng) > 0.5
        contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        assert sum(map(len, contours)) > 4 * mask.sum() ** 0.5  # the perimeter of a square of the same area


def test_render_holes_covers_minority_of_matte():
    rng = np.random.default_rng(0)
    coverages = [render_holes(100, rng).mean() for _ in range(30)]
    assert min(coverages) > 0
    assert max(coverages) < 0.3
