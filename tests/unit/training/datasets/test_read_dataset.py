import json
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from ml_backend.errors import InputError
from ml_backend.label_studio.converters.brush_rle import encode_brush_rle
from ml_backend.polygons.rasterize import encode_rle
from tests.support import synthetic_image
from tests.support.dataset_documents import (
    FLAT_SQUARE,
    IMAGE_SIZE,
    SQUARE,
    SQUARE_BOX_VALUE,
    SQUARE_MASK,
    SQUARE_UNCOMPRESSED_RLE,
    build_coco,
    build_item,
    build_json_export,
    list_masks,
    list_splits,
    read_document,
    read_files,
)
from tests.support.json_mutation import mutated_json
from training.datasets import read_dataset

BRUSH_VALUE = {"rle": encode_brush_rle(SQUARE_MASK)}
FEATURE_COLLECTION = {"features": [{"geometry": {"type": "Polygon", "coordinates": [SQUARE]}, "properties": {}}]}
IMAGE_FILE = synthetic_image.encode_image(Image.new("RGB", IMAGE_SIZE))


@pytest.mark.parametrize(
    ("document", "options"),
    [
        (build_coco([FLAT_SQUARE]), {}),
        (build_coco([FLAT_SQUARE]), {"encoding": "utf-8-sig"}),
        (build_coco([FLAT_SQUARE]), {"encoding": "utf-16"}),
        (build_coco([FLAT_SQUARE], file_name=r"C:\data\a.png"), {"file_name": "annotations/instances_default.json"}),
        (build_coco([FLAT_SQUARE], file_name="A.PNG "), {}),
        (build_coco(FLAT_SQUARE), {}),
        (build_coco(encode_rle(SQUARE_MASK)), {}),
        (build_coco(SQUARE_UNCOMPRESSED_RLE), {}),
        (build_json_export({"result": [build_item("a"), build_item("a", "labels")]}), {"file_name": "project-3.json"}),
        (build_json_export({"result": [build_item("a", "brushlabels", value=BRUSH_VALUE)]}), {}),
        (build_json_export({"result": [build_item("a")]}, image_url="/data/local-files/?d=set%20one/a.png"), {}),
        ({"type": "MultiPolygon", "coordinates": [[SQUARE]]}, {"file_name": "images/a.json"}),
        (
            {"features": [{"geometry": {"type": "Polygon", "coordinates": [SQUARE]}}]},
            {"file_name": "images/a.geojson"},
        ),
    ],
)
def test_read_dataset_returns_same_mask_for_every_format(tmp_path, document, options):
    assert list_masks(read_document(tmp_path, document, **options)) == [SQUARE_MASK.tolist()]


def test_read_dataset_repairs_or_counts_invalid_shapes(tmp_path):
    self_intersecting = [[0, 0, 4, 4, 4, 0, 0, 4]]
    degenerate = [[], [[1, 1, 2, 2]], [[1, 1, 2, 2, 3, 3]]]
    malformed = [[[1, "x"]], {"size": [4, 5], "counts": "0000o1"}]
    dataset = read_document(tmp_path, build_coco([FLAT_SQUARE], self_intersecting, *degenerate, *malformed))
    assert len(list_masks(dataset)) == 2
    assert dataset.notes == {
        "shapes repaired: self-intersecting polygon": 1,
        "shapes skipped: empty or degenerate": 3,
        "shapes skipped: malformed": 2,
    }


def test_read_dataset_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", IMAGE_SIZE[::-1]).save(tmp_path / "rotated.jpg", exif=exif)
    dataset = read_document(tmp_path, build_coco([FLAT_SQUARE], file_name="rotated.jpg"))
    assert list_masks(dataset) == [SQUARE_MASK.tolist()]


@pytest.mark.parametrize(
    ("document", "expected_message"),
    [
        (build_coco([FLAT_SQUARE], file_name="b.png"), "file not found"),
        (build_coco([FLAT_SQUARE], file_name="b" * 300), "file not found"),
        (build_coco([FLAT_SQUARE], file_name=None), "`file_name` of image 1 must be a string"),
        ({"images": [{}]}, "lacks the key"),
        (7, "unknown format"),
        (build_json_export({"result": [build_item("a", "rectanglelabels", value=SQUARE_BOX_VALUE)]}), "has only boxes"),
        ([{"image": "a.png", "annotation_id": 1}], "JSON-MIN"),
    ],
)
def test_read_dataset_error_names_cause(tmp_path, document, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_document(tmp_path, document)


def test_read_dataset_reads_cvat_archive_with_subsets(tmp_path):
    rle = {"size": [4, 5], "counts": [0, 2, 2, 2, 14]}
    with zipfile.ZipFile(tmp_path / "task.zip", "w") as archive:
        for subset, segmentation, is_crowd in (("Train", [FLAT_SQUARE], 0), ("Test", rle, 1)):
            document = build_coco(segmentation) | {"categories": [{"id": 1, "name": "cat"}]}
            document["annotations"][0] |= {"iscrowd": is_crowd, "attributes": {}}
            archive.writestr(f"annotations/instances_{subset}.json", json.dumps(document))
            archive.writestr(f"images/{subset}/a.png", IMAGE_FILE)
    images = read_dataset(tmp_path / "task.zip").images
    rows = [(image.path.parent.name, image.split, image.instances[0].area) for image in images]
    assert rows == [("Test", "test", 4), ("Train", "train", 4)]


def test_read_dataset_ignores_macos_metadata_in_archive(tmp_path):
    files = {"annotations.json": json.dumps(build_coco([FLAT_SQUARE])), "a.png": IMAGE_FILE}
    with zipfile.ZipFile(tmp_path / "dataset.zip", "w") as archive:
        for file_name, content in files.items():
            archive.writestr(f"my dataset/{file_name}", content)
            archive.writestr(f"__MACOSX/my dataset/._{file_name}", b"\0\5")
    assert list_masks(read_dataset(tmp_path / "dataset.zip")) == [SQUARE_MASK.tolist()]


@pytest.mark.parametrize(
    ("file_name", "document"),
    [
        ("annotations.json", build_coco([FLAT_SQUARE], encode_rle(SQUARE_MASK), SQUARE_UNCOMPRESSED_RLE)),
        (
            "annotations.json",
            build_json_export(
                {"result": [build_item("a"), build_item("b", "brushlabels", value=BRUSH_VALUE, parentID="a")]}
            ),
        ),
        ("images/a.geojson", FEATURE_COLLECTION),
        ("images/a.json", {"shapes": [{"label": "cat", "points": SQUARE, "group_id": 1}], "imagePath": "a.png"}),
    ],
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_read_dataset_returns_valid_masks_or_input_error_for_mutated_document(tmp_path, file_name, document, data):
    try:
        dataset = read_document(tmp_path, data.draw(mutated_json(document)), file_name)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert {np.shape(mask) for mask in list_masks(dataset)} == {SQUARE_MASK.shape}


@pytest.mark.parametrize(
    ("annotation_pattern", "image_pattern"),
    [
        ("annotations/instances_{}2017.json", "{}2017/a.png"),
        ("annotations/instances_{}.json", "images/{}/a.png"),
        ("{}/_annotations.coco.json", "{}/a.png"),
        ("{}.json", "{}/a.png"),
    ],
)
def test_read_dataset_keeps_splits_of_coco_layouts(tmp_path, annotation_pattern, image_pattern):
    files = {}
    for name in ("train", "valid", "test"):
        files |= {annotation_pattern.format(name): build_coco([FLAT_SQUARE]), image_pattern.format(name): None}
    images = read_files(tmp_path, files).images
    assert [image.split for image in images] == ["test", "train", "val"]
    assert [image.path.parent.name.removesuffix("2017") for image in images] == ["test", "train", "valid"]


def test_read_dataset_takes_split_only_from_split_directories(tmp_path):
    files = {"val/a.geojson": FEATURE_COLLECTION, "blood test/b.geojson": FEATURE_COLLECTION}
    dataset = read_files(tmp_path, files | {"val/a.png": None, "blood test/b.png": None})
    assert list_splits(dataset) == [("a", "val"), ("b", None)]


def test_read_dataset_error_names_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "dataset.zip", "w") as archive:
        archive.writestr("annotations.json", "{")
    with pytest.raises(InputError, match=r"dataset\.zip/annotations\.json is not valid JSON"):
        read_dataset(tmp_path / "dataset.zip")
