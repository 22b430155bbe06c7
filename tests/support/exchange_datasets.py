"""A three-image dataset, one image per split, for tests of the writers and of the import."""

import numpy as np
import shapely
from PIL import Image
from pycocotools import mask as coco_mask

from ml_backend.polygons.rasterize import shape_to_rle
from training.datasets.structures import Dataset, ImageRecord, Instance

SIZE = (96, 64)
CLASS_NAMES = ["Unused", "yes", 'Café <b>&"1"']
RING = shapely.Point(30, 30).buffer(22).difference(shapely.Point(30, 30).buffer(9))
TWO_PARTS = shapely.MultiPolygon([shapely.box(60, 0, 96, 20), shapely.box(62, 40, 90, 60)])
TRIANGLE = shapely.Polygon([(10.3, 5.2), (80.6, 20.1), (30.4, 64)])


def create_instance(label, shape, is_raster=False, **fields):
    return Instance(label, shape_to_rle(shape, *SIZE), shape=None if is_raster else shape, **fields)


def create_image(directory, file_name, split=None, instances=(), **fields):
    pixels = np.random.default_rng(list(file_name.encode())).integers(0, 255, (*SIZE[::-1], 3), np.uint8)
    directory.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(directory / file_name)
    return ImageRecord(directory / file_name, *SIZE, split, instances=list(instances), **fields)


def create_dataset(directory):
    first_instances = [create_instance("yes", RING, is_raster=True), create_instance(CLASS_NAMES[2], TWO_PARTS)]
    images = [
        create_image(directory, "ring ü.png", "train", first_instances),
        create_image(directory, "triangle.jpg", "val", [create_instance("yes", TRIANGLE)]),
        create_image(directory, "background.png", "test"),
    ]
    return Dataset(images, declared_classes=CLASS_NAMES)


def describe_dataset(dataset):
    """Return the classes, and each file's split and sorted labels."""
    images = {
        image.file_name: (image.split, sorted(item.label for item in image.instances)) for image in dataset.images
    }
    return dataset.class_names, len(dataset.images), images


def compute_min_iou(dataset, expected_dataset):
    """Match instances by file name and label, which must identify them."""
    masks = {(image.file_name, item.label): item.rle for image in dataset.images for item in image.instances}
    return min(
        coco_mask.iou([masks[image.file_name, item.label]], [item.rle], [False]).item()
        for image in expected_dataset.images
        for item in image.instances
    )
