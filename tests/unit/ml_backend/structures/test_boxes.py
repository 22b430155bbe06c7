import numpy as np

from ml_backend.structures.boxes import box_non_max_merge


def test_box_non_max_merge_averages_duplicates_and_keeps_neighbor():
    boxes = np.array([[0, 0, 10, 10], [0, 0, 10, 12], [8, 0, 18, 10]], float)
    keep_indices, merged_boxes = box_non_max_merge(boxes, np.array([0.5, 0.5, 0.9]))
    assert keep_indices.tolist() == [2, 0]
    assert merged_boxes.round(6).tolist() == [[8, 0, 18, 10], [0, 0, 10, 11]]
