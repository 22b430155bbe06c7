import numpy as np
import pytest

from ml_backend.errors import InputError
from ml_backend.polygons.rasterize import decode_rle, encode_rle
from tests.support.dataset_documents import SQUARE_MASK, list_areas, list_masks, list_splits, read_files

SQUARE_PIXELS = SQUARE_MASK.astype(np.uint8)
RED_SQUARE = SQUARE_PIXELS[..., None] * np.uint8([200, 0, 0])
LABEL_MAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:0,0,9::\ncat:200,0,0::"


@pytest.mark.parametrize(
    ("files", "expected_label"),
    [
        ({"masks/a.png": SQUARE_MASK}, "object"),
        ({"masks/a.png": SQUARE_PIXELS * 255, "classes.txt": "cat"}, "cat"),
        ({"masks/a.png": np.dstack([SQUARE_PIXELS * 255] * 3)}, "object"),
        ({"masks/a.png": SQUARE_PIXELS * 2, "classes.txt": "background\ndog\ncat"}, "cat"),
        ({"masks/a.png": SQUARE_PIXELS * 2, "classes.txt": "dog\ncat"}, "cat"),
        ({"images/a_mask.png": SQUARE_PIXELS * 7, "_classes.csv": "Pixel Value, Class\n1, dog\n7, cat"}, "cat"),
        ({"SegmentationClass/a.png": RED_SQUARE, "labelmap.txt": LABEL_MAP}, "cat"),
        ({"instances/a.png": SQUARE_PIXELS.astype(np.uint16) * 300}, "object"),
    ],
)
def test_read_masks_reads_every_encoding(tmp_path, files, expected_label):
    dataset = read_files(tmp_path, {"images/a.jpg": None} | files)
    assert list_masks(dataset) == [SQUARE_MASK.tolist()]
    assert list_areas(dataset) == [(expected_label, 4)]
    assert dataset.images[0].path.name == "a.jpg"
    assert dataset.notes == {}


@pytest.mark.parametrize("seed", range(5))
def test_read_masks_returns_rle_of_each_instance_id(tmp_path, seed):
    ids = np.random.default_rng(seed).integers(0, 4, (4, 5), np.uint8)
    files = {"images/val/a.png": None, "masks/val/a.png": ids > 0, "instances/val/a.png": ids}
    dataset = read_files(tmp_path, files)
    expected_rles = [encode_rle(ids == instance_id) for instance_id in np.unique(ids[ids > 0])]
    assert [instance.rle for instance in dataset.images[0].instances] == expected_rles
    assert list_splits(dataset) == [("a", "val")]


def test_read_masks_splits_components_and_ignores_void(tmp_path):
    values = np.tile(np.uint8([1, 0, 1, 2, 255]), (4, 1))
    dataset = read_files(tmp_path, {"images/a.png": None, "masks/a.png": values})
    assert sorted(list_areas(dataset)) == [("1", 4), ("1", 4), ("2", 4)]
    np.testing.assert_array_equal(decode_rle(dataset.images[0].ignore), values == 255)


def test_read_masks_thresholds_soft_edges(tmp_path):
    values = np.tile(np.arange(0, 600, 10).clip(max=255).astype(np.uint8), (2, 1))
    dataset = read_files(tmp_path, {"images/a.png": values, "masks/a.png": values})
    assert list_masks(dataset) == [(values >= 128).tolist()]


def test_read_masks_does_not_threshold_many_classes_with_large_void(tmp_path):
    values = np.uint8([range(1, 21), [255] * 20])
    assert len(read_files(tmp_path, {"images/a.png": values, "masks/a.png": values}).class_names) == 20


def test_read_masks_rejects_ambiguous_class_list(tmp_path):
    with pytest.raises(InputError, match="pixel value 0 or 1"):
        read_files(tmp_path, {"images/a.png": None, "masks/a.png": SQUARE_PIXELS, "classes.txt": "road\nsky"})
