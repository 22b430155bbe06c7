import numpy as np

from tests.support.image_regions import build_regions


def test_compute_box_overlaps_measures_fractions_of_patches():
    boxes = np.array([[0, 0, 280, 10], [5, 10, 25, 20]])  # The second spans 2 patches of the second row.
    overlaps = build_regions(0).compute_box_overlaps(boxes)
    np.testing.assert_allclose(overlaps[:2], [[28, 0], [0, 2]])
