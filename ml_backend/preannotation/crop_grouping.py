"""Assignment of neighboring boxes to shared crops. Encoding a crop costs about five times decoding one object."""

import numpy as np

from ml_backend.structures.boxes import Box, boxes_to_array, compute_longer_sides, pad_boxes
from ml_backend.structures.crop import CropRegion
from ml_backend.transforms.crop_selection import BOX_CROP_MARGIN

MAX_CROP_TO_OBJECT_RATIO = 16
"""Upper limit of a shared crop's longer side, relative to the longer side of each box in it."""
_MIN_CONTEXT_RATIO = 0.05  # required distance from a box to the crop border, relative to the box's longer side
_CANDIDATE_POSITIONS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])  # of the box center, as fractions of the crop size


def assign_shared_crops(
    boxes: list[Box], encoded_crops: list[CropRegion], image_size: tuple[int, int]
) -> list[CropRegion]:
    """Select a crop for each box, greedily minimizing the number of crops to encode.

    Args:
        boxes: Boxes in image pixels.
        encoded_crops: Crops whose embeddings are already cached. These are used first, smallest first.
        image_size: (width, height) in pixels.

    Returns:
        One crop for each element of `boxes`.
    """
    box_array = boxes_to_array(boxes)
    longer_sides = compute_longer_sides(box_array)
    padded_boxes = pad_boxes(box_array, _MIN_CONTEXT_RATIO * longer_sides + 1, image_size)
    crops_by_index: dict[int, CropRegion] = {}

    def find_unassigned_boxes(crop: CropRegion) -> list[int]:
        top_left = np.array([crop.left, crop.top])
        bottom_right = np.add(top_left, (crop.width, crop.height))
        is_inside = ((padded_boxes[:, :2] >= top_left) & (padded_boxes[:, 2:] <= bottom_right)).all(1)
        is_large_enough = MAX_CROP_TO_OBJECT_RATIO * longer_sides >= max(crop.width, crop.height)
        return [index for index in np.flatnonzero(is_inside & is_large_enough).tolist() if index not in crops_by_index]

    for crop in sorted(encoded_crops, key=lambda crop: crop.area):
        crops_by_index |= dict.fromkeys(find_unassigned_boxes(crop), crop)
    # The smallest unassigned box limits the size of the next crop.
    for index in np.argsort(longer_sides).tolist():
        if index in crops_by_index:
            continue
        candidates = _list_candidate_crops(boxes[index], MAX_CROP_TO_OBJECT_RATIO * longer_sides[index], image_size)
        group = max(map(find_unassigned_boxes, candidates), key=lambda indices: (index in indices, len(indices)))
        members = [index, *group]
        crops_by_index |= dict.fromkeys(members, _compute_enclosing_crop([boxes[i] for i in members], image_size))
    return [crops_by_index[index] for index in range(len(boxes))]


def _list_candidate_crops(box: Box, side: float, image_size: tuple[int, int]) -> list[CropRegion]:
    """List crops of at most `side` x `side` pixels, with the center of `box` at each of _CANDIDATE_POSITIONS."""
    width, height = (max(1, min(int(side), image_length)) for image_length in image_size)
    lefts, tops = (
        np.clip(center - length * _CANDIDATE_POSITIONS, 0, image_length - length).astype(int).tolist()
        for center, length, image_length in zip(np.mean(box.points, 0), (width, height), image_size, strict=True)
    )
    return [CropRegion(left, top, width, height) for left in sorted(set(lefts)) for top in sorted(set(tops))]


def _compute_enclosing_crop(boxes: list[Box], image_size: tuple[int, int]) -> CropRegion:
    """Return a crop that contains each box with the margin that a crop of its own would have."""
    padded_boxes = [Box.from_points(box.points, BOX_CROP_MARGIN * max(box.width, box.height)) for box in boxes]
    corners = [point for box in padded_boxes for point in box.points]
    return CropRegion.from_box(Box.from_points(corners), 0, *image_size)
