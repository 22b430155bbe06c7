"""The in-memory dataset: image paths and RLE masks. Pixels are loaded on demand."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from pycocotools import mask as coco_mask
from shapely import Geometry, Polygon
from shapely.errors import ShapelyError

from ml_backend.errors import InputError
from ml_backend.formats.images import read_image_size
from ml_backend.polygons.geometry import extract_polygons, make_valid
from ml_backend.polygons.rasterize import Rle, decode_rle, shape_to_rle
from ml_backend.structures.boxes import Box, boxes_to_array, pairwise_iou

MALFORMED_INPUT_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
    ShapelyError,
)
"""The exceptions that a reader raises on JSON with an unexpected structure."""
DEFAULT_LABEL = "object"
SIZE_MISMATCH_NOTE = "images skipped: annotated at a different size or orientation"
Attributes = dict[str, Any]
"""JSON values by name. A Label Studio control gives its name and its value, such as a list of choices."""
UNNAMED_CLASS_NOTE = f"shapes labeled `{DEFAULT_LABEL}`: no class name"
ROTATED_BOX_NOTE = "rotated boxes replaced by their axis-aligned bounding boxes"
_MAX_COORDINATE = 1e9
_CLIPPING_TOLERANCE_PIXELS = 1
_SAME_OBJECT_IOU = 0.5


@dataclass
class Instance:
    """One annotated object with a mask.

    Attributes:
        label: The class name.
        rle: The mask, at the size of the image.
        ignore: Pixels that are excluded from losses and metrics for this instance.
        source_vertex_count: The vertex count of a manually drawn source polygon, which is its cost in clicks.
        model_labelled: Whether a model produced the shape and no annotator edited it.
        accepted: Whether the shape is fourclick's first suggestion, unchanged. The segmenter cannot learn from it.
        shape: The polygon in image pixels, clipped to the image. None if the source is a raster mask.
        sampling_weight: The relative probability of being sampled in training.
        candidate_classes: All classes of the source regions, if they have several. Otherwise empty.
        attributes: The object's properties other than its class.
        score: The confidence, if the source is a prediction.
    """

    label: str
    rle: Rle
    ignore: Rle | None = None
    source_vertex_count: int | None = None
    model_labelled: bool = False
    accepted: bool = False
    shape: Geometry | None = None
    sampling_weight: float = 1.0
    candidate_classes: list[str] = field(default_factory=list)
    attributes: Attributes = field(default_factory=dict)
    score: float | None = None

    @property
    def area(self) -> int:
        return int(coco_mask.area(self.rle))

    @property
    def box(self) -> Box:
        left, top, width, height = coco_mask.toBbox(self.rle).tolist()
        return Box(left, top, left + width, top + height)

    def decode_mask(self) -> np.ndarray:
        """Return a C-contiguous bool mask of shape (H, W)."""
        return np.ascontiguousarray(decode_rle(self.rle))


@dataclass
class BoxInstance:
    """An object that has only a bounding box, in image pixels. It has no mask, so only the detector can use it."""

    label: str
    box: Box
    attributes: Attributes = field(default_factory=dict)
    score: float | None = None


@dataclass
class ImageRecord:
    """One image and its annotations.

    Attributes:
        path: The image file.
        width: In pixels, after EXIF orientation.
        height: In pixels, after EXIF orientation.
        split: One of `splits.SPLIT_NAMES`, if the dataset specifies it.
        ignore: Pixels that are excluded from losses and metrics for all instances.
        instances: The objects that have a mask.
        group: Identifies correlated images, such as frames of one video, which are not independent samples.
        exhaustive: Whether every object in the image is in `instances` or `box_instances`.
        box_instances: The objects that have only a bounding box.
        attributes: Image-level labels, such as choices.
        original_name: The file's name before it was uploaded or exported, if that differs from the name in `path`.
        is_partially_read: Whether `exhaustive` is False only because a reader skipped a shape.
        task_id: The Label Studio task that the image was exported from.
    """

    path: Path
    width: int
    height: int
    split: str | None = None
    ignore: Rle | None = None
    instances: list[Instance] = field(default_factory=list)
    group: str | None = None
    exhaustive: bool = True
    box_instances: list[BoxInstance] = field(default_factory=list)
    attributes: Attributes = field(default_factory=dict)
    original_name: str | None = None
    is_partially_read: bool = False
    task_id: int | None = None

    def mark_partially_read(self) -> None:
        """Record that a shape was skipped, so that its object is not learned as background."""
        self.is_partially_read |= self.exhaustive
        self.exhaustive = False

    @property
    def file_name(self) -> str:
        """The name by which the user knows the image. It is untrusted, may contain "/", and may not be unique."""
        return self.original_name or self.path.name

    @property
    def all_instances(self) -> list[Instance | BoxInstance]:
        return [*self.instances, *self.box_instances]

    def compute_valid_mask(self, instance: Instance) -> np.ndarray:
        """Return a bool mask of shape (H, W) of the pixels that count in losses and metrics for `instance`."""
        valid_mask = np.ones((self.height, self.width), bool)
        for ignore_rle in filter(None, (self.ignore, instance.ignore)):
            valid_mask &= ~decode_rle(ignore_rle)
        return valid_mask

    @property
    def filename_hash(self) -> int:
        """A 64-bit hash of the file name, for pseudo-random choices that must be stable as the dataset grows."""
        return int.from_bytes(hashlib.sha256(self.path.name.encode()).digest()[:8])


@dataclass(frozen=True)
class ClassConflict:
    """A Label Studio region with several classes."""

    task_id: int | None
    region_id: str | None
    classes: list[str]
    """The competing classes. The dataset uses the first, as Label Studio's COCO and YOLO exports do."""


@dataclass
class Dataset:
    images: list[ImageRecord] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    """Counts of what was skipped or repaired while reading, by description."""
    class_conflicts: list[ClassConflict] = field(default_factory=list)
    declared_classes: list[str] = field(default_factory=list)
    """The source's class list, in its order, including classes without instances."""

    @property
    def class_names(self) -> list[str]:
        """The declared classes, followed by any other classes in order of first use."""
        used_classes = (instance.label for image in self.images for instance in image.all_instances)
        return list(dict.fromkeys([*self.declared_classes, *used_classes]))

    def extend(self, other: "Dataset") -> None:
        self.images += other.images
        self.notes += other.notes
        self.class_conflicts += other.class_conflicts
        self.declared_classes += other.declared_classes

    def skip_shape(self, image: ImageRecord | None, reason: str) -> None:
        self.notes[f"shapes skipped: {reason}"] += 1
        if image:
            image.mark_partially_read()

    @contextmanager
    def skip_malformed_shape(self, image: ImageRecord | None) -> Iterator[None]:
        """Count an error in the block as a skipped shape, so that one malformed shape does not fail the dataset."""
        try:
            yield
        except MALFORMED_INPUT_ERRORS:
            self.skip_shape(image, "malformed")

    def resolve_label(self, class_name: Any) -> str:
        """Return `class_name` as a string, or DEFAULT_LABEL, with a note, if it is null or blank."""
        if class_name is None or not str(class_name).strip():
            self.notes[UNNAMED_CLASS_NOTE] += 1
            return DEFAULT_LABEL
        return str(class_name)

    def add_image(self, path: Path | None, expected_size: tuple[int, int] | None = None) -> ImageRecord | None:
        """Add an image. If it is missing, unreadable or not of `expected_size`, add a note and return None."""
        if path is None:
            self.notes["images skipped: file not found"] += 1
            return None
        try:
            size = read_image_size(path)
        except InputError:
            self.notes["images skipped: file not readable"] += 1
            return None
        if expected_size not in (None, size):
            self.notes[SIZE_MISMATCH_NOTE] += 1
            return None
        self.images.append(ImageRecord(path, *size))
        return self.images[-1]

    def add_instance(self, image: ImageRecord, instance: Instance) -> None:
        """Add `instance` to `image`, or add a note if its mask is empty or of a different size."""
        if any(rle and list(rle["size"]) != [image.height, image.width] for rle in (instance.rle, instance.ignore)):
            self.skip_shape(image, "mask size differs from image size")
        elif instance.area == 0:
            self.skip_shape(image, "empty or degenerate")
        else:
            image.instances.append(instance)

    def add_box(self, image: ImageRecord, instance: BoxInstance) -> None:
        """Clip the box to `image` and add it, or add a note if it is empty."""
        corners = np.array(instance.box.points, float)
        clipped_corners = corners.clip(0, (image.width, image.height))
        if not np.isfinite(corners).all() or (clipped_corners[1] <= clipped_corners[0]).any():
            self.skip_shape(image, "empty or degenerate")
            return
        self._note_clipping(image, corners)
        instance.box = Box(*clipped_corners.ravel().tolist())
        image.box_instances.append(instance)

    def merge_redundant_boxes(self, image: ImageRecord) -> None:
        """Remove each box whose object also has a mask, and move its attributes to that instance."""
        if not image.instances or not image.box_instances:
            return
        mask_boxes = boxes_to_array([instance.box for instance in image.instances])
        mask_labels = np.array([instance.label.casefold() for instance in image.instances])
        box_instances, image.box_instances = image.box_instances, []
        for box_instance in box_instances:
            ious = pairwise_iou(boxes_to_array([box_instance.box]), mask_boxes)[0]
            if box_instance.label != DEFAULT_LABEL:
                ious *= mask_labels == box_instance.label.casefold()
            if ious.max() > _SAME_OBJECT_IOU:
                instance = image.instances[ious.argmax()]
                instance.attributes = box_instance.attributes | instance.attributes
                self.notes["boxes merged into the polygon or mask of the same object"] += 1
            else:
                image.box_instances.append(box_instance)

    def _note_clipping(self, image: ImageRecord, corners: np.ndarray) -> None:
        if np.abs(corners - corners.clip(0, (image.width, image.height))).max() > _CLIPPING_TOLERANCE_PIXELS:
            self.notes["shapes clipped to the image"] += 1

    def create_polygon_instance(self, image: ImageRecord, label: str, parts: list[list[np.ndarray]]) -> Instance:
        """Rasterize the union of `parts`, clipped to the image. Self-intersections are repaired and noted.

        Args:
            image: Provides the mask size. The instance is not added to it.
            label: The class name.
            parts: For each polygon, its exterior ring and then its holes, as (N, 2) float XY arrays in image pixels.
        """
        polygons = [
            Polygon(rings[0], [hole for hole in rings[1:] if _is_valid_ring(hole)])
            for rings in parts
            if rings and _is_valid_ring(rings[0])
        ]
        union = shapely.union_all([make_valid(polygon) for polygon in polygons])
        if extract_polygons(union) and not all(polygon.is_valid for polygon in polygons):
            self.notes["shapes repaired: self-intersecting polygon"] += 1
        closed_rings = shapely.get_rings(polygons) if polygons else []
        vertex_count = sum(shapely.get_num_coordinates(ring) - 1 for ring in closed_rings)
        clipped = shapely.intersection(union, shapely.box(0, 0, image.width, image.height))
        if clipped.area > 0:
            self._note_clipping(image, np.reshape(union.bounds, (2, 2)))
            if len(closed_rings) < sum(map(len, parts)):
                self.notes["shapes repaired: degenerate part removed"] += 1
        rle = shape_to_rle(clipped, image.width, image.height)
        return Instance(label, rle, source_vertex_count=int(vertex_count), shape=clipped)


def compute_dataset_fingerprint(images: list[ImageRecord]) -> str:
    """Hash the file names, splits and annotations of `images`.

    project.json stores this value to detect unchanged training data, so the hashed representation must not change.
    """
    contents = [
        (
            image.path.name,
            image.split,
            image.exhaustive or image.is_partially_read,
            [(instance.label, instance.accepted, instance.rle["counts"]) for instance in image.instances],
            *((instance.label, instance.box.points) for instance in image.box_instances),
        )
        for image in images
    ]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def _is_valid_ring(points: np.ndarray) -> bool:
    """Also rejects NaN and infinite coordinates."""
    return len(points) >= 3 and bool((np.abs(points) < _MAX_COORDINATE).all())
