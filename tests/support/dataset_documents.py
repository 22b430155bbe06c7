"""Builders of small annotation documents for a 5 x 4 image with one square object."""

import json

import numpy as np
from PIL import Image

from training.datasets import read_dataset

IMAGE_SIZE = (5, 4)
SQUARE = [[1, 1], [3, 1], [3, 3], [1, 3]]
FLAT_SQUARE = np.ravel(SQUARE).tolist()
SQUARE_MASK = np.pad(np.ones((2, 2), bool), ((1, 1), (1, 2)))
SQUARE_BOX_VALUE = {"x": 20, "y": 25, "width": 40, "height": 50}
SQUARE_UNCOMPRESSED_RLE = {"size": [4, 5], "counts": [5, 2, 2, 2, 9]}


def build_coco(*segmentations, file_name="a.png"):
    annotations = [{"image_id": 1, "category_id": 1, "segmentation": segmentation} for segmentation in segmentations]
    return {"images": [{"id": 1, "file_name": file_name, "width": 5, "height": 4}], "annotations": annotations}


def build_item(region_id, item_type="polygonlabels", labels=("Cat",), value=None, **fields):
    """Build a Label Studio result item. Its default geometry is SQUARE."""
    value = value or {"points": [[20 * x, 25 * y] for x, y in SQUARE]}
    return {"id": region_id, "type": item_type, "to_name": "image", "value": value | {item_type: list(labels)}} | fields


def build_json_export(*annotations, image_url="/data/upload/3/0a1b2c3d-a.png", task_id=1):
    return [{"id": task_id, "data": {"image": image_url}, "annotations": list(annotations)}]


def read_document(directory, document, file_name="annotations.json", encoding="utf-8"):
    """Write `document` and the image `images/a.png` to `directory`, and read them as a dataset."""
    (directory / "images").mkdir(exist_ok=True)
    Image.new("RGB", IMAGE_SIZE).save(directory / "images" / "a.png")
    (directory / file_name).parent.mkdir(exist_ok=True)
    (directory / file_name).write_text(json.dumps(document), encoding)
    return read_dataset(directory)


def list_masks(dataset):
    return [instance.decode_mask().tolist() for image in dataset.images for instance in image.instances]


def read_files(directory, files):
    """Write `files` and read them as a dataset. A value is text, a JSON document, pixels, or None for a blank image."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", IMAGE_SIZE).save(path)
        elif isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return read_dataset(directory, require_masks=False)


def list_areas(dataset):
    return [(instance.label, instance.area) for image in dataset.images for instance in image.instances]


def list_boxes(dataset):
    return [
        (instance.label, np.round(instance.box.points, 6).ravel().tolist())
        for image in dataset.images
        for instance in image.box_instances
    ]


def list_splits(dataset):
    return sorted((image.path.stem, image.split) for image in dataset.images)
