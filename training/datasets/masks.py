"""Reader for PNG masks: one class mask per image, one instance mask per image, or both."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from ml_backend.errors import InputError
from ml_backend.formats.images import read_image_size
from ml_backend.polygons.rasterize import Rle, encode_rle
from training.datasets.file_index import CLASS_MASK_DIRECTORIES, INSTANCE_MASK_DIRECTORIES, FileIndex
from training.datasets.mask_classes import COLOR_FLAG, MaskClasses
from training.datasets.structures import DEFAULT_LABEL, Dataset, ImageRecord, Instance

_MASK_SUFFIX = "_mask"
_VOID_INDEX = 255
_VOID_COLOR = COLOR_FLAG | 0xE0E0C0  # index 255 of Pascal VOC's palette
_WHITE = 255
_NEAR_WHITE_VALUES = set(range(224, 256))
_MIN_WHITE_FRACTION = 0.25
_MIN_SOFT_VALUE_COUNT = 16
_MAX_UNNAMED_CLASS_COUNT = 256


def list_mask_files(index: FileIndex) -> list[Path]:
    directories = CLASS_MASK_DIRECTORIES | INSTANCE_MASK_DIRECTORIES
    return [
        path
        for path in index.list_files(".png")
        if index.list_directory_names(path) & directories or path.stem.lower().endswith(_MASK_SUFFIX)
    ]


def read_masks(index: FileIndex, paths: list[Path], classes: MaskClasses) -> Dataset:
    dataset = Dataset(declared_classes=classes.class_names)
    class_paths: dict[Path, Path] = {}
    instance_paths: dict[Path, Path] = {}
    for path in paths:
        image_path = index.find_image(dataset, path)
        if image_path is None and path.stem.lower().endswith(_MASK_SUFFIX):
            image_path = index.find_image(dataset, path, path.stem[: -len(_MASK_SUFFIX)])
        is_instance_mask = index.list_directory_names(path) & INSTANCE_MASK_DIRECTORIES
        if image_path is None:
            dataset.add_image(None)
        elif (other := (instance_paths if is_instance_mask else class_paths).setdefault(image_path, path)) != path:
            raise InputError(f"{image_path} has two masks, {other} and {path}. Keep one of them in the dataset.")
    decoder = _ClassDecoder(classes, list(class_paths.values()))
    for image_path, mask_path in sorted((instance_paths | class_paths).items()):
        if image := index.add_image(dataset, image_path, mask_path, read_image_size(mask_path)):
            with dataset.skip_malformed_shape(image):
                _read_instances(dataset, image, decoder, class_paths.get(image_path), instance_paths.get(image_path))
    return dataset


class _ClassDecoder:
    """Interprets pixel values. The meaning of a value, such as 255, depends on the values in all masks."""

    def __init__(self, classes: MaskClasses, paths: list[Path]) -> None:
        self._classes = classes
        pixel_counts: Counter[int] = Counter()
        for path in paths:
            values, counts = np.unique(self._read_values(path), return_counts=True)
            pixel_counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
            if len(pixel_counts) > _MAX_UNNAMED_CLASS_COUNT + len(classes.names_by_index):
                raise InputError(
                    f"The masks up to {path} have {len(pixel_counts)} distinct values, too many for classes. "
                    "Masks of instance ids belong in a directory named `instances`."
                )
        for value in (0, *(color for color, name in classes.names_by_color.items() if name is None)):
            del pixel_counts[value]
        has_one_class = len(classes.class_names) <= 1
        self._is_soft = has_one_class and _has_soft_edges(pixel_counts)
        self._is_binary = self._is_soft or (has_one_class and len(pixel_counts) == 1 and not classes.names_by_color)
        classes.validate_indices(set(pixel_counts))

    def decode_mask(self, dataset: Dataset, image: ImageRecord, path: Path) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each class name with its bool (H, W) mask. Void pixels become `image.ignore`."""
        values = self._read_values(path)
        if self._is_soft:
            dataset.notes["masks with soft edges thresholded at 128"] += 1
        if self._is_binary:
            yield next(iter(self._classes.class_names), DEFAULT_LABEL), values > (_WHITE // 2 if self._is_soft else 0)
            return
        names = self._classes.names_by_index | self._classes.names_by_color
        for value in np.unique(values).tolist():
            if value in names:
                if name := names[value]:
                    yield name, values == value
            elif value in (_VOID_INDEX, _VOID_COLOR):
                dataset.notes["masks whose pixels of value 255 are ignored"] += 1
                image.ignore = encode_rle(values == value)
            elif value:
                dataset.notes["classes in a mask labeled with their pixel value: no name in classes.txt"] += 1
                yield f"#{value - COLOR_FLAG:06x}" if value & COLOR_FLAG else str(value), values == value

    def _read_values(self, path: Path) -> np.ndarray:
        return _read_pixel_values(path, set(self._classes.names_by_color))


def _has_soft_edges(pixel_counts: Counter[int]) -> bool:
    """Resizing or JPEG compression gives a black and white mask many values, up to 254. Class indices are small."""
    near_white_values = pixel_counts.keys() & _NEAR_WHITE_VALUES
    white_count = sum(pixel_counts[value] for value in near_white_values)
    return (
        len(pixel_counts) > _MIN_SOFT_VALUE_COUNT
        and len(near_white_values) > 1
        and white_count > _MIN_WHITE_FRACTION * pixel_counts.total()
    )


def _read_pixel_values(path: Path, known_colors: set[int]) -> np.ndarray:
    """Return int32 (H, W) indices for a palette or gray mask, and otherwise colors with COLOR_FLAG, with black as 0.

    A mask whose colors are all in `known_colors` is always read as colors.
    """
    read_image_size(path)  # raises InputError unless the file is an image
    try:
        with Image.open(path) as mask:
            if mask.mode not in ("P", "RGB", "RGBA", "LA") or (mask.mode == "P" and not known_colors):
                return np.asarray(mask).astype(np.int32)
            indices = np.asarray(mask).astype(np.int32) if mask.mode == "P" else None
            rgba = np.asarray(mask.convert("RGBA")).astype(np.int32)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from error
    red, green, blue = np.moveaxis(rgba[..., :3] * (rgba[..., 3:] > 0), -1, 0)
    colors = COLOR_FLAG | red << 16 | green << 8 | blue
    if not (known_colors and np.isin(colors, [*known_colors, _VOID_COLOR]).all()):
        if indices is not None:
            return indices
        if (red == green).all() and (red == blue).all():
            return red
    return np.where(colors == COLOR_FLAG, 0, colors)


def _read_instances(
    dataset: Dataset, image: ImageRecord, decoder: _ClassDecoder, class_path: Path | None, instance_path: Path | None
) -> None:
    """Pixels of a class that have no instance id form one instance per 8-connected component."""
    instance_ids = np.zeros((image.height, image.width), np.int32)
    if instance_path:
        instance_ids = _read_pixel_values(instance_path, set()).reshape(instance_ids.shape)
    class_masks = decoder.decode_mask(dataset, image, class_path) if class_path else [(DEFAULT_LABEL, instance_ids > 0)]
    instances = []
    for label, class_mask in class_masks:
        _, components = cv2.connectedComponents((class_mask & (instance_ids == 0)).astype(np.uint8), connectivity=8)
        ids = np.where(components > 0, components + instance_ids.max(), instance_ids * class_mask)
        instances += [(instance_id, Instance(label, rle)) for instance_id, rle in _encode_instances(ids)]
    for _, instance in sorted(instances, key=lambda pair: pair[0]):
        dataset.add_instance(image, instance)


def _encode_instances(ids: np.ndarray) -> Iterator[tuple[int, Rle]]:
    """Yield each non-zero value of an int (H, W) array with the RLE of its pixels, in one pass over the array."""
    height, width = ids.shape
    flat_ids = ids.ravel(order="F")
    boundaries = [0, *(np.flatnonzero(np.diff(flat_ids)) + 1).tolist(), flat_ids.size]
    boundaries_by_id: dict[int, list[int]] = defaultdict(list)
    for instance_id, run in zip(flat_ids[boundaries[:-1]].tolist(), pairwise(boundaries), strict=True):
        if instance_id:
            boundaries_by_id[instance_id].extend(run)
    for instance_id, run_boundaries in boundaries_by_id.items():
        counts = np.trim_zeros(np.diff(run_boundaries, prepend=0, append=flat_ids.size), "b")
        rle = coco_mask.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width)
        yield instance_id, {"size": [height, width], "counts": rle["counts"].decode()}
