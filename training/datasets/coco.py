"""Reader for COCO instance annotation files."""

import re
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pydantic import TypeAdapter

from ml_backend.errors import InputError
from ml_backend.polygons.rasterize import Rle, decompress_rle_counts
from ml_backend.structures.boxes import Box
from training.datasets.files import ImagePathResolver
from training.datasets.splits import SPLIT_NAMES, parse_split_name
from training.datasets.structures import DEFAULT_LABEL, Attributes, BoxInstance, Dataset, ImageRecord, Instance

_SUPERVISION_SUPERCATEGORY = "common-objects"
_BOOL_ADAPTER = TypeAdapter(bool)
_MAX_MASK_PIXELS = 1 << 29  # exclusive; pycocotools overruns its buffer on larger masks
# Each run length is at most six characters with the continuation bit and one without it: 35 bits.
_COMPRESSED_COUNTS_PATTERN = re.compile(r"(?:[P-o]{0,6}[0-O])++")


def read_coco(document: dict[str, Any], resolver: ImagePathResolver) -> Dataset:
    categories = document.get("categories") or []
    class_names = {_normalize_id(entry["id"]): entry["name"] for entry in categories}
    if len(set(map(str, class_names.values()))) < len({str(entry["name"]) for entry in categories}):
        raise InputError("Two categories have the same id, so `category_id` is ambiguous.")
    dataset = Dataset(declared_classes=_list_declared_classes(categories))
    images = {_normalize_id(entry["id"]): _read_image_entry(dataset, entry, resolver) for entry in document["images"]}
    if len(images) < len(document["images"]):
        raise InputError("Two images have the same id, so `image_id` is ambiguous.")
    is_supervision_export = any(entry.get("supercategory") == _SUPERVISION_SUPERCATEGORY for entry in categories)
    for annotation in document["annotations"]:
        image_id = _normalize_id(annotation["image_id"])
        if image_id not in images:
            dataset.skip_shape(None, "unknown image id")
        elif image := images[image_id]:
            with dataset.skip_malformed_shape(image):
                if _is_crowd(annotation, is_supervision_export):
                    dataset.skip_shape(image, "crowd (`iscrowd`)")
                else:
                    _read_annotation(dataset, image, _resolve_category(dataset, annotation, class_names), annotation)
    return dataset


def _list_declared_classes(categories: list[dict[str, Any]]) -> list[str]:
    """Omit blank names, and the parent category that Roboflow adds for the project."""
    parent_names = {str(entry.get("supercategory")) for entry in categories}
    return [
        str(entry["name"])
        for entry in categories
        if entry["name"] is not None
        and str(entry["name"]).strip()
        and not (entry.get("supercategory") == "none" and str(entry["name"]) in parent_names)
    ]


def _resolve_category(dataset: Dataset, annotation: dict[str, Any], class_names: dict[str, Any]) -> str:
    category_id = _normalize_id(annotation.get("category_id"))
    if category_id in class_names:
        return dataset.resolve_label(class_names[category_id])
    if class_names:
        dataset.notes[f"shapes labeled `{DEFAULT_LABEL}`: unknown category id"] += 1
    return DEFAULT_LABEL


def _is_crowd(annotation: dict[str, Any], is_supervision_export: bool) -> bool:
    """COCO ties RLE to `iscrowd`, so some tools set the flag on the mask of a single object.

    CVAT is recognized by `attributes`, and supervision by its supercategory or by a JSON boolean in place of 1.
    """
    is_rle = isinstance(annotation.get("segmentation"), dict)
    is_supervision_mask = is_rle and (is_supervision_export or annotation.get("iscrowd") is True)
    return _parse_flag(annotation, "iscrowd") and "attributes" not in annotation and not is_supervision_mask


def _parse_attributes(entry: dict[str, Any]) -> Attributes:
    attributes = entry.get("attributes") or {}
    return attributes if isinstance(attributes, dict) else {"attributes": attributes}


def _add_box(dataset: Dataset, image: ImageRecord, label: str, entry: dict[str, Any], score: float | None) -> None:
    left, top, width, height = map(float, entry["bbox"])
    box = Box(left, top, left + width, top + height)
    dataset.add_box(image, BoxInstance(label, box, _parse_attributes(entry), score))


def _normalize_id(value: Any) -> str:
    """Map 7, 7.0 and "7" to the same key. Conversion through a spreadsheet or a data frame changes the type."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _parse_flag(entry: dict[str, Any], key: str, default: bool = False) -> bool:
    """Parse a boolean field, also accepting 0, 1 and strings such as "false"."""
    return default if entry.get(key) in (None, "") else _BOOL_ADAPTER.validate_python(entry[key])


def _parse_ignore_mask(entry: dict[str, Any]) -> Rle | None:
    # Label Studio's COCO export has "ignore": 0, which is not a mask.
    return validate_rle(entry["ignore"]) if isinstance(entry.get("ignore"), dict) else None


def _read_image_entry(dataset: Dataset, entry: dict[str, Any], resolver: ImagePathResolver) -> ImageRecord | None:
    file_name = entry["file_name"]
    if not isinstance(file_name, str):
        raise InputError(f"`file_name` of image {entry['id']} must be a string, got {type(file_name).__name__}.")
    expected_size = (int(float(entry["width"])), int(float(entry["height"]))) if entry.get("width") else None
    image = dataset.add_image(resolver.resolve_path(file_name), expected_size)
    if image is None:
        return None
    split_name = str(entry.get("split") or "").strip()
    image.split = parse_split_name(split_name)
    image.ignore = _parse_ignore_mask(entry)
    image.group = None if entry.get("group") in (None, "") else _normalize_id(entry["group"])
    image.exhaustive = _parse_flag(entry, "exhaustive", default=True)
    image.attributes = _parse_attributes(entry)
    image.original_name = str(entry.get("original_file_name") or "") or None
    image.task_id = entry["task"] if isinstance(entry.get("task"), int) else None
    if _parse_flag(entry, "has_skipped_shapes"):
        image.mark_partially_read()
    for box_entry in entry.get("boxes") or []:  # written by `export_project`
        with dataset.skip_malformed_shape(image):
            _add_box(dataset, image, dataset.resolve_label(box_entry["category"]), box_entry, score=None)
    if split_name and image.split is None:  # otherwise a misspelled "test" would be used for training
        raise InputError(f"`split` of {image.path.name} must be one of {', '.join(SPLIT_NAMES)}, got {split_name!r}.")
    if image.ignore and image.ignore["size"] != [image.height, image.width]:
        raise InputError(
            f"The `ignore` mask of {image.path.name} must have size {[image.height, image.width]}, "
            f"got {image.ignore['size']}."
        )
    return image


def _read_annotation(dataset: Dataset, image: ImageRecord, label: str, annotation: dict[str, Any]) -> None:
    segmentation = annotation.get("segmentation") or []
    score = None if annotation.get("score") in (None, "") else float(annotation["score"])
    if annotation.get("keypoints"):
        dataset.notes["objects read without their keypoints"] += 1
    if segmentation in ([], [[]]) and annotation.get("bbox"):
        _add_box(dataset, image, label, annotation, score)
        return
    if isinstance(segmentation, dict):
        instance = Instance(label, validate_rle(segmentation))
    else:
        is_single_ring = segmentation and isinstance(segmentation[0], int | float)
        rings = [segmentation] if is_single_ring else segmentation
        parts = [[np.array(ring, float).reshape(-1, 2)] for ring in rings]
        instance = dataset.create_polygon_instance(image, label, parts)
    instance.attributes = _parse_attributes(annotation)
    instance.score = score
    instance.ignore = _parse_ignore_mask(annotation)
    instance.model_labelled = _parse_flag(annotation, "model_labelled")
    instance.accepted = _parse_flag(annotation, "accepted")
    dataset.add_instance(image, instance)


def validate_rle(rle: Rle) -> Rle:
    """Validate a compressed or uncompressed COCO RLE, and return it in compressed form.

    pycocotools does not check `counts`, and accesses memory outside the mask if their sum is wrong.

    Raises:
        ValueError: `size` or `counts` is invalid.
    """
    size = [int(side) for side in rle["size"]]
    run_lengths = _parse_counts(rle["counts"])
    if len(size) != 2 or min(size) < 1 or size[0] * size[1] >= _MAX_MASK_PIXELS:
        raise ValueError(f"RLE `size` must be [height, width] with 1 to {_MAX_MASK_PIXELS - 1:,} pixels")
    if min(run_lengths) < 0 or sum(run_lengths) != size[0] * size[1]:
        raise ValueError(f"RLE `counts` must be non-negative and sum to {size[0] * size[1]}")
    compressed = coco_mask.frPyObjects({"size": size, "counts": run_lengths}, *size)
    return {"size": size, "counts": compressed["counts"].decode()}


def _parse_counts(counts: str | list[Any]) -> list[int]:
    if not isinstance(counts, str):
        return [int(count) for count in counts]
    if not _COMPRESSED_COUNTS_PATTERN.fullmatch(counts):
        raise ValueError("RLE `counts` is not a valid compressed string")
    return decompress_rle_counts(counts).tolist()
