"""Converts CVAT's points to prompts, and predicted shapes to CVAT's mask formats."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import shapely
from shapely import Geometry

from ml_backend.errors import InputError
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.polygons.postprocess import MASK_OUTPUT_OPTIONS
from ml_backend.polygons.rasterize import compute_rle_boundaries
from ml_backend.preannotation.similar.finder import MIN_SCORE, SimilarObjectFinder
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.structures.boxes import Box
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import PolygonPrediction
from ml_backend.structures.prompts import Click, ClickType, Prompt, validate_prompt_count

Points = Sequence[Sequence[float]]
InteractorMode = Literal["extreme", "points"]
MIN_VISIBLE_CONFIDENCE = 0.5
"""CVAT hides an interactor's shape with a lower confidence, until the user moves a slider."""


def predict_from_points(
    pipeline: SegmentationPipeline,
    image: InputImage,
    mode: InteractorMode,
    positive_points: Points,
    negative_points: Points,
    box_corners: Points | None,
) -> PolygonPrediction:
    """Segment one object from a CVAT interactor request. The score is at least `MIN_VISIBLE_CONFIDENCE`.

    Args:
        pipeline: The model to run.
        image: The frame.
        mode: With "extreme", the first four `positive_points` are extreme clicks.
        positive_points: (N, 2) XY coordinates in image pixels.
        negative_points: (M, 2) XY coordinates in image pixels. CVAT does not send the order of clicks across the two
            lists, so these are applied last.
        box_corners: (2, 2) opposite corners of a box, in image pixels.
    """
    extreme_count = 4 if mode == "extreme" else 0
    if len(positive_points) < extreme_count:
        raise InputError(f"pos_points must start with the 4 extreme clicks, got only {len(positive_points)}.")
    validate_prompt_count(len(positive_points) + len(negative_points))
    prompts: list[Prompt] = [Box.from_points((x, y) for x, y in box_corners)] if box_corners else []
    prompts += [Click(ClickType.EXTREME, *point) for point in positive_points[:extreme_count]]
    prompts += [Click(ClickType.POSITIVE, *point) for point in positive_points[extreme_count:]]
    prompts += [Click(ClickType.NEGATIVE, *point) for point in negative_points]
    prediction = pipeline.segment(image, tuple(prompts), MASK_OUTPUT_OPTIONS)
    return replace(prediction, score=max(prediction.score, MIN_VISIBLE_CONFIDENCE))


def find_similar_from_points(
    finder: SimilarObjectFinder,
    pipeline: SegmentationPipeline,
    image: InputImage,
    positive_points: Points,
    negative_points: Points,
    box_corners: Points,
) -> list[PolygonPrediction]:
    """Return the examples with a score of 1, because CVAT stores only the response, and then the similar objects.

    Args:
        positive_points: (N, 2) XY coordinates in image pixels, each on an example.
        negative_points: (M, 2) XY coordinates in image pixels, each on a wrong result.
        box_corners: (2 K, 2) opposite corners of K boxes, each around an example.
    """
    if len(box_corners) % 2:
        raise InputError(f"obj_bbox must have 2 corners for each box, got {len(box_corners)} corners.")
    validate_prompt_count(len(positive_points) + len(negative_points) + len(box_corners) // 2)

    def segment_prompt(prompt: Prompt) -> Geometry:
        return pipeline.segment(image, (prompt,), MASK_OUTPUT_OPTIONS).shape

    examples = [segment_prompt(Box.from_points(pair)) for pair in np.reshape(box_corners, (-1, 2, 2)).tolist()]
    for point in positive_points:
        if not shapely.contains_xy(examples, *point).any():
            examples.append(segment_prompt(Click(ClickType.POSITIVE, *point)))
    rejected = [segment_prompt(Click(ClickType.POSITIVE, *point)) for point in negative_points]
    results = finder.find(pipeline, image, SimilarQuery(examples, rejected=rejected), MASK_OUTPUT_OPTIONS, MIN_SCORE)
    negative_clicks = shapely.MultiPoint(negative_points)
    return [PolygonPrediction(shape, 1.0) for shape in examples] + [
        result for result in results if not result.shape.intersects(negative_clicks)
    ]


def to_cvat_rle(shape: Geometry) -> list[int]:
    """Encode a shape, given in image pixels, as the `points` of a CVAT mask.

    Returns:
        Row-major run lengths within the mask's bounding box, starting with background, followed by the box's
        inclusive left, top, right and bottom. Empty if the shape covers no pixel.
    """
    if shape.is_empty:
        return []
    # One column of padding ensures that no foreground run continues into the next row.
    stride, height = (math.ceil(edge) + 1 for edge in shape.bounds[2:])
    rows, columns = np.divmod(compute_rle_boundaries(shape, stride, height), stride)
    if not len(rows):
        return []
    left, top, bottom, width = int(columns.min()), int(rows[0]), int(rows[-1]), int(np.ptp(columns))
    pixel_count = width * (bottom - top + 1)
    # Within the box, an offset occurs twice where one run ends a row and another starts the next. The two merge.
    offsets, counts = np.unique((rows - top) * width + columns - left, return_counts=True)
    run_lengths = np.diff(offsets[(counts == 1) & (offsets < pixel_count)], prepend=0, append=pixel_count).tolist()
    return [*run_lengths, left, top, left + width - 1, bottom]


def serialize_mask_rows(shape: Geometry, image_size: tuple[int, int]) -> bytes:
    """Serialize the full-image mask of a shape as a JSON array of rows of 0 and 1. `image_size` is (width, height).

    The text is assembled in a NumPy buffer, because `json.dumps` takes about 0.2 s for millions of integers.
    """
    width, height = image_size
    characters = np.tile(np.frombuffer(b"[" + b"0," * (width - 1) + b"0],", np.uint8), (height, 1))
    if rle := to_cvat_rle(shape):
        *run_lengths, left, top, right, bottom = rle
        digits = np.repeat(np.arange(len(run_lengths), dtype=np.uint8) % 2 + ord("0"), run_lengths)
        characters[top : bottom + 1, 2 * left + 1 : 2 * right + 2 : 2] = digits.reshape(bottom - top + 1, -1)
    return b"".join([b"[", characters.ravel()[:-1].data, b"]"])
