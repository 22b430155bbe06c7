import numpy as np
import pytest

from tests.support.dataset_documents import SQUARE, SQUARE_MASK, list_areas, read_files


def build_feature(properties):
    return {"geometry": {"type": "Polygon", "coordinates": [SQUARE]}, "properties": properties}


@pytest.mark.parametrize(
    ("properties", "expected_label"),
    [
        ({"name": "cat"}, "cat"),
        ({"label": None, "class": "cat"}, "cat"),
        ({"name": "region 7", "classification": {"name": "Fat"}}, "Fat"),
        ({"classification": {"names": ["Tumor", "Positive"]}}, "Tumor: Positive"),
        ({"objectType": "annotation", "name": "region 7"}, "object"),
    ],
)
def test_read_geojson_selects_class_property(tmp_path, properties, expected_label):
    dataset = read_files(tmp_path, {"a.geojson": build_feature(properties), "a.png": None})
    assert list_areas(dataset) == [(expected_label, 4)]
    assert bool(dataset.notes) == (expected_label == "object")


@pytest.mark.parametrize("image_name", ["a.jpg", "a.bmp", "a.tif"])
def test_read_geojson_does_not_read_mask_as_image(tmp_path, image_name):
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    dataset = read_files(tmp_path, {"a.geojson": build_feature({}), "a.png": SQUARE_MASK, image_name: pixels})
    assert [image.path.name for image in dataset.images] == [image_name]


def test_read_geojson_does_not_treat_image_with_point_as_background(tmp_path):
    dataset = read_files(tmp_path, {"a.geojson": {"type": "Point", "coordinates": [1, 1]}, "a.png": None})
    assert dataset.notes == {"shapes skipped: point or line": 1}
    assert not dataset.images[0].exhaustive
