"""The labels that the few-shot detector is trained on."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ml_backend.polygons.rasterize import Rle
from ml_backend.structures.boxes import Box
from ml_backend.structures.image import InputImage


@dataclass(frozen=True)
class LabeledObject:
    label: str
    box: Box
    """In image pixels."""
    mask: Rle | None = None
    """COCO RLE of the image's size, or None if the object has only a box."""


@dataclass(frozen=True)
class LabeledImage:
    image_id: str
    """Identifies the pixels across processes: equal IDs imply equal pixels."""
    load_image: Callable[[], InputImage]
    """Called only if the image's samples are not cached. If it raises `InputError`, the image is skipped."""
    objects: Sequence[LabeledObject] = ()
    negatives: Sequence[Box] = ()
    """The boxes of rejected predictions, in image pixels. Where one overlaps an object, the object takes priority."""
    is_exhaustive: bool = True
    """Whether all objects are labeled, so that the rest of the image is background."""
    ignore_mask: Rle | None = None
    """Pixels that are not background, even if `is_exhaustive`."""

    def compute_digest(self) -> str:
        """Return a hash of `image_id` and all labels."""
        labels = (self.image_id, list(self.objects), list(self.negatives), self.is_exhaustive, self.ignore_mask)
        return hashlib.sha256(repr(labels).encode()).hexdigest()[:32]
