"""The public Python API."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from shapely import MultiPolygon, Polygon

from fourclick.arguments import (
    ImageLike,
    PathLike,
    PointsLike,
    convert_to_rgb,
    describe_value,
    parse_box,
    parse_clipped_box,
    parse_list,
    parse_number,
    parse_optional_path,
    parse_path,
    parse_points,
    parse_polygon,
    parse_strings,
)
from fourclick.outlines import Outline
from ml_backend.errors import FourclickError, InputError
from ml_backend.formats.images import read_image
from ml_backend.inference.pipeline import create_image_cache, load_pipeline
from ml_backend.preannotation.detector_router import DetectorRouter, assign_classes, get_default_classes
from ml_backend.preannotation.instances import predict_instances
from ml_backend.preannotation.similar.finder import DEFAULT_THRESHOLD, SimilarObjectFinder
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.settings import read_settings
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import ExistingPolygon
from ml_backend.structures.prompts import Click, ClickType, Prompt, Stroke

__all__ = ["FourclickError", "Outline", "Segmenter"]

ExampleLike: TypeAlias = Outline | Polygon | MultiPolygon | Sequence[float] | np.ndarray


class Segmenter:
    """Loads a model once, and segments objects from prompts. Instances are thread-safe.

    Args:
        model: A model directory written by `fourclick train`. Default: the default model.
        device: Overrides the environment variable DEVICE.
        detail: Overrides FOURCLICK_DETAIL.
        parts: Overrides FOURCLICK_PARTS.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        device: str | None = None,
        detail: float | None = None,
        parts: str | None = None,
    ) -> None:
        self._settings = read_settings(device=device, fourclick_detail=detail, fourclick_parts=parts)
        self._pipeline = load_pipeline(self._settings, parse_optional_path(model, "model"))
        self._image_cache = create_image_cache(self._settings)
        self._router = DetectorRouter(self._pipeline)
        self._similar_finder = SimilarObjectFinder()

    def segment(
        self,
        image: ImageLike,
        *,
        extreme: PointsLike = (),
        contour: PointsLike = (),
        positive: PointsLike = (),
        negative: PointsLike = (),
        box: Sequence[float] | None = None,
        include: Sequence[PointsLike] = (),
        exclude: Sequence[PointsLike] = (),
        stroke_width: float = 10,
        polygon: Outline | Polygon | MultiPolygon | PointsLike | None = None,
    ) -> Outline:
        """Segment one object. Coordinates are (x, y) pixels of the image after EXIF orientation.

        Args:
            image: A file path, a Pillow image, a uint8 RGB(A) array of shape (H, W, 3) or (H, W, 4), or a grayscale
                array of shape (H, W).
            extreme: (4, 2) leftmost, topmost, rightmost and bottommost points of the object, in any order.
            contour: (N, 2) points on the object's boundary.
            positive: (N, 2) points inside the object.
            negative: (N, 2) points outside the object.
            box: The bounding box as (left, top, right, bottom).
            include: Strokes inside the object, each an (N, 2) polyline.
            exclude: Strokes outside the object, each an (N, 2) polyline.
            stroke_width: The width of all strokes, in pixels.
            polygon: An existing shape, or its (N, 2) vertices. If given, the clicks and strokes correct it.

        Raises:
            FourclickError: If the image cannot be read, or an argument is invalid.
        """
        stroke_width = parse_number(stroke_width, "stroke_width", minimum=0)
        prompts: list[Prompt] = [] if box is None else [parse_box(box, "box")]
        for click_type, points in zip(ClickType, (extreme, contour, positive, negative), strict=True):
            prompts += [Click(click_type, x, y) for x, y in parse_points(points, click_type.name.lower())]
        for click_type, name, strokes in (
            (ClickType.POSITIVE, "include", include),
            (ClickType.NEGATIVE, "exclude", exclude),
        ):
            for index, points in enumerate(parse_list(strokes, name, "strokes")):
                prompts.append(Stroke(click_type, parse_points(points, f"{name}[{index}]"), stroke_width))

        existing_shape = polygon.shape if isinstance(polygon, Outline) else polygon
        existing_polygon = None if existing_shape is None else ExistingPolygon(parse_polygon(existing_shape))
        input_image = self._load_image(image)
        prediction = self._pipeline.segment(
            input_image, tuple(prompts), self._settings.polygon_options, existing_polygon
        )
        return Outline(prediction.shape, prediction.score, input_image.size)

    def segment_boxes(
        self, image: ImageLike, boxes: Sequence[Sequence[float]] | np.ndarray, labels: Sequence[str] | None = None
    ) -> list[Outline]:
        """Segment the object in each box. The results are those of `segment`, in the order of `boxes`.

        Args:
            image: As for `segment`. It is decoded once.
            boxes: (N, 4) boxes as (left, top, right, bottom) pixels. Each is clipped to the image, since a
                detector's boxes may extend past it.
            labels: N class names, which become `Outline.label`.

        Raises:
            FourclickError: If the image cannot be read, or an argument is invalid. No box is segmented then.
        """
        box_values = parse_list(boxes, "boxes", "boxes")
        box_count = len(box_values)
        box_labels: Sequence[str | None] = [None] * box_count if labels is None else parse_strings(labels, "labels")
        if len(box_labels) != box_count:
            raise InputError(f"labels must have one item for each of the {box_count} boxes, got {len(box_labels)}.")
        input_image = self._load_image(image)
        clipped_boxes = [
            parse_clipped_box(value, f"boxes[{index}]", input_image.size) for index, value in enumerate(box_values)
        ]
        outlines = []
        for box, label in zip(clipped_boxes, box_labels, strict=True):
            prediction = self._pipeline.segment(input_image, (box,), self._settings.polygon_options)
            outlines.append(Outline(prediction.shape, prediction.score, input_image.size, label))
        return outlines

    def detect(
        self, image: ImageLike, classes: Sequence[str] | None = None, threshold: float | None = None
    ) -> list[Outline]:
        """Find and segment all objects of `classes`, best first, as `fourclick preannotate` does.

        Args:
            image: As for `segment`.
            classes: Class names. Default: those of the model's detector, or COCO's 80 if it has none.
            threshold: The minimum score, from 0 to 1. Default: the model's.

        Raises:
            FourclickError: If the image cannot be read, or no detector has one of `classes`.
        """
        if classes is not None:
            classes = parse_strings(classes, "classes")
        if threshold is not None:
            threshold = parse_number(threshold, "threshold", minimum=0, maximum=1)
        model = self._pipeline.model
        aliases = get_default_classes(model) if classes is None else dict.fromkeys(classes, ())
        if warning := assign_classes(model, aliases).format_warning():
            raise InputError(warning)
        input_image, options = self._load_image(image), self._settings.polygon_options
        prediction = predict_instances(self._router, input_image, aliases, threshold, options)
        return [Outline(item.polygon.shape, item.score, input_image.size, item.label) for item in prediction.instances]

    def find_similar(
        self,
        image: ImageLike,
        examples: Sequence[ExampleLike] | np.ndarray,
        negative_examples: Sequence[ExampleLike] | np.ndarray = (),
        *,
        threshold: float | None = None,
    ) -> list[Outline]:
        """Find and segment the other objects in `image` that resemble `examples`, best first.

        Args:
            image: As for `segment`. Its features are cached, so a second call is faster.
            examples: At least one object, each an `Outline`, a shapely polygon or a box (left, top, right, bottom).
                If their labels agree, the results get that label.
            negative_examples: Objects of other kinds, in the same formats.
            threshold: The minimum score, from 0 to 1. Default: 0.5.

        Returns:
            Outlines that duplicate neither an example nor each other. The model's detector contributes, if it has one.

        Raises:
            FourclickError: If the image cannot be read, or an argument is invalid.
        """
        min_score = DEFAULT_THRESHOLD if threshold is None else parse_number(threshold, "threshold", 0, maximum=1)
        examples = parse_list(examples, "examples", "outlines, polygons or boxes")
        negative_examples = parse_list(negative_examples, "negative_examples", "outlines, polygons or boxes")
        input_image = self._load_image(image)
        shapes, negative_shapes = (
            [self._parse_example(value, f"{name}[{index}]", input_image) for index, value in enumerate(values)]
            for name, values in (("examples", examples), ("negative_examples", negative_examples))
        )
        labels = {example.label for example in examples if isinstance(example, Outline)} - {None}
        query = SimilarQuery(shapes, negative_shapes, label=labels.pop() if len(labels) == 1 else None)
        options = self._settings.polygon_options
        predictions = self._similar_finder.find(self._pipeline, input_image, query, options, min_score)
        return [Outline(item.shape, item.score, input_image.size, query.label) for item in predictions]

    def _parse_example(self, example: Any, parameter_name: str, image: InputImage) -> Polygon | MultiPolygon:
        """Return the shape of an example, which overlaps `image`. A box is segmented."""
        if isinstance(example, Outline) and example.size != image.size:
            raise InputError(f"{parameter_name} belongs to an image of size {example.size}, got one of {image.size}.")
        shape = example.shape if isinstance(example, Outline) else example
        if isinstance(shape, Polygon | MultiPolygon):
            parse_clipped_box(shape.bounds, f"The bounds of {parameter_name}", image.size)
            return parse_polygon(shape)
        if not isinstance(example, Sequence | np.ndarray):
            raise InputError(
                f"{parameter_name} must be an Outline, a shapely polygon or a box, got {describe_value(example)}."
            )
        box = parse_clipped_box(example, parameter_name, image.size)
        return self._pipeline.segment(image, (box,), self._settings.polygon_options).shape

    def _load_image(self, image: ImageLike) -> InputImage:
        if not isinstance(image, str | os.PathLike):
            return InputImage.from_pixels(convert_to_rgb(image))
        path = parse_path(image, "image")
        stat_result = path.stat() if path.exists() else None
        file_version = stat_result and (stat_result.st_mtime_ns, stat_result.st_ctime_ns, stat_result.st_size)
        cache_key = (path.resolve(), file_version)
        return self._image_cache.get_or_compute(
            cache_key, lambda: InputImage(cache_key, read_image(path, self._settings.fourclick_max_pixels))
        )
