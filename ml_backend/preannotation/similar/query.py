"""The input of a search for similar objects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from shapely import Geometry, MultiPolygon

from ml_backend.errors import InputError
from ml_backend.polygons.geometry import extract_polygons, make_valid

MAX_EXAMPLE_COUNT = 32
"""Of each kind of example, only the newest ones influence the scores. All are excluded from the results."""
_MAX_PEER_AREA_RATIO = 4


@dataclass(frozen=True)
class SimilarQuery:
    """Shapes are polygons in image pixels, oldest first. No result duplicates any of them."""

    examples: Sequence[Geometry]
    """Objects of the requested class."""
    negative_examples: Sequence[Geometry] = ()
    """Objects of other classes."""
    rejected: Sequence[Geometry] = ()
    """Earlier results that the user removed. Each is another kind of object, or a wrong mask of a similar one."""
    existing: Sequence[Geometry] = ()
    """Other annotated objects, which are no evidence for or against the class."""
    label: str | None = None
    """The class name, which selects the detections of the project's detector. Default: inferred from `examples`."""

    def clip_to_image(self, image_size: tuple[int, int]) -> "SimilarQuery":
        """Return a query whose shapes are valid, not empty, and inside an image of (width, height) `image_size`.

        Raises:
            InputError: No example remains.
        """

        def clip_shapes(shapes: Sequence[Geometry]) -> list[Geometry]:
            clipped = (make_valid(shape).intersection(shapely.box(0, 0, *image_size)) for shape in shapes)
            return [MultiPolygon(parts) for parts in map(extract_polygons, clipped) if parts]

        if not (examples := clip_shapes(self.examples)):
            raise InputError("A search for similar objects needs at least 1 example with an area inside the image.")
        negative_examples, rejected, existing = map(clip_shapes, (self.negative_examples, self.rejected, self.existing))
        return replace(
            self, examples=examples, negative_examples=negative_examples, rejected=rejected, existing=existing
        )

    def list_occupying_shapes(self) -> list[Geometry]:
        """List the objects that a result must not lie in. A much larger one may contain it, as a cell its nucleus."""
        max_area = _MAX_PEER_AREA_RATIO * np.max(shapely.area(self.examples))
        return [shape for shape in (*self.examples, *self.negative_examples, *self.existing) if shape.area <= max_area]
