import base64

import numpy as np
import pytest
from PIL import Image

from tests.support.dataset_documents import (
    IMAGE_SIZE,
    SQUARE,
    SQUARE_MASK,
    list_areas,
    list_boxes,
    list_masks,
    read_files,
)
from tests.support.synthetic_image import encode_image


def encode_base64(image):
    return base64.b64encode(encode_image(image)).decode()


def read_shapes(directory, *shapes):
    document = {"shapes": [{"label": "cat"} | shape for shape in shapes], "imagePath": r"..\old\name.png"}
    return read_files(directory, {"a.json": document, "a.png": None})


def test_read_labelme_merges_parts_of_group(tmp_path):
    pixel = [[4, 0], [5, 0], [5, 1], [4, 1]]
    parts = [{"points": SQUARE, "group_id": 0, "flags": {"blurred": True}}, {"points": pixel, "group_id": 0}]
    dataset = read_shapes(tmp_path, *parts, {"points": pixel}, {"points": pixel})
    assert list_areas(dataset) == [("cat", 5), ("cat", 1), ("cat", 1)]
    assert dataset.images[0].instances[0].attributes == {"blurred": True}


def test_read_labelme_reads_rectangle_as_box(tmp_path):
    dataset = read_shapes(tmp_path, {"shape_type": "rectangle", "points": [[3, 3], [1, 1]]})
    assert list_boxes(dataset) == [("cat", [1, 1, 3, 3])]
    assert list_masks(dataset) == []


def test_read_labelme_note_names_unsupported_type(tmp_path):
    dataset = read_shapes(tmp_path, {"shape_type": "cuboid", "points": SQUARE})
    assert dataset.notes == {"shapes skipped: unsupported type 'cuboid'": 1}
    assert not dataset.images[0].exhaustive


def test_read_labelme_reads_circle(tmp_path):
    dataset = read_shapes(tmp_path, {"shape_type": "circle", "points": [[2, 2], [2, 4]]})
    assert dataset.images[0].instances[0].shape.area == pytest.approx(4 * np.pi, rel=0.01)


def test_read_labelme_reads_mask_at_offset(tmp_path):
    shape = {"shape_type": "mask", "points": [[1, 1], [2, 2]], "mask": encode_base64(Image.new("L", (2, 2), 1))}
    assert list_masks(read_shapes(tmp_path, shape)) == [SQUARE_MASK.tolist()]


def test_read_labelme_reads_embedded_image(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    image_data = encode_base64(Image.new("RGB", IMAGE_SIZE))
    document = {"shapes": [{"label": "cat", "points": SQUARE}], "imagePath": "a.png", "imageData": image_data}
    dataset = read_files(tmp_path, {"a.json": document})
    assert list_masks(dataset) == [SQUARE_MASK.tolist()]
    assert dataset.images[0].file_name == "a.png"
