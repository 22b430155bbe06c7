"""Synthetic discs whose labels have a notch that is not visible in the image, so a model has to learn it."""

import json

import cv2
import numpy as np
import shapely
from PIL import Image

SIZE = (160, 160)
LABEL = "<b>disc</b>"


def generate_notched_disc(seed):
    """Return the uint8 (160, 160, 3) pixels and the ground-truth polygon, in pixels."""
    rng = np.random.default_rng(seed)
    x, y, radius = *rng.integers(50, 110, 2).tolist(), int(rng.integers(25, 45))
    pixels = rng.integers(40, 70, (*SIZE, 3), np.uint8)
    cv2.circle(pixels, (x, y), radius, rng.integers(150, 255, 3).tolist(), -1, cv2.LINE_AA)
    notch = shapely.box(x - radius / 3, y, x + radius / 3, 160)  # in the middle, since training flips
    return pixels, shapely.Point(x + 0.5, y + 0.5).buffer(radius + 0.5).difference(notch)


def write_dataset(directory, seeds, test_image_count):
    """Write a COCO directory whose first `test_image_count` images are the test split."""
    (directory / "images").mkdir()
    images, annotations = [], []
    for index, seed in enumerate(seeds):
        pixels, shape = generate_notched_disc(seed)
        Image.fromarray(pixels).save(directory / "images" / f"{index}.png")
        split = "test" if index < test_image_count else "train"
        images.append({"id": index, "file_name": f"{index}.png", "width": 160, "height": 160, "split": split})
        coordinates = shapely.get_coordinates(shape).ravel().tolist()
        annotations.append({"image_id": index, "category_id": 1, "segmentation": [coordinates]})
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": LABEL}]}
    (directory / "annotations.json").write_text(json.dumps(document))
    return directory
