import pytest

from tests.support.dataset_documents import SQUARE_MASK, list_boxes, list_masks, list_splits, read_files

BOX = "0.4 0.5 0.4 0.5"
POLYGON = "0.2 0.25 0.6 0.25 0.6 0.75 0.2 0.75"


def read_labels(directory, content, config="names: [cat, no]"):
    return read_files(directory, {"data.yaml": config, "images/a.png": None, "labels/a.txt": content})


def test_read_yolo_separates_boxes_from_polygons(tmp_path):
    dataset = read_labels(tmp_path, f"\ufeff0 {POLYGON}\r\n\r\n1\t{BOX}\r\n")
    assert list_masks(dataset) == [SQUARE_MASK.tolist()]
    assert list_boxes(dataset) == [("no", [1, 1, 3, 3])]
    assert dataset.notes == {}


@pytest.mark.parametrize(
    ("suffix", "expected_score", "expected_attributes"), [("0.9", 0.9, {}), ("7", None, {"track_id": 7})]
)
def test_read_yolo_parses_trailing_value(tmp_path, suffix, expected_score, expected_attributes):
    (instance,) = read_labels(tmp_path, f"0 {BOX} {suffix}").images[0].box_instances
    assert (instance.score, instance.attributes) == (expected_score, expected_attributes)


@pytest.mark.parametrize(
    ("line", "config"),
    [
        (f"0 {BOX} 0.3 0.3 2 0.5 0.5 2", "names: [cat]\nkpt_shape: [2, 3]"),
        ("0 0.4 0.25 0.6 0.5 0.4 0.75 0.2 0.5", "names: [cat]"),
    ],
)
def test_read_yolo_reads_poses_and_oriented_boxes_as_boxes(tmp_path, line, config):
    dataset = read_labels(tmp_path, line, config)
    assert list_masks(dataset) == []
    assert list_boxes(dataset) == [("cat", [1, 1, 3, 3])]
    assert dataset.notes.total() == 1


@pytest.mark.parametrize(
    ("line", "expected_reason"),
    [("0 2 2 3 3", "fractions of the image size"), (f"cat {BOX}", "class index"), ("0 0,4 0,5 0,4 0,5", "4 numbers")],
)
def test_read_yolo_notes_invalid_line(tmp_path, line, expected_reason):
    dataset = read_labels(tmp_path, line)
    assert [expected_reason in note for note in dataset.notes] == [True]
    assert not dataset.images[0].exhaustive


@pytest.mark.parametrize(
    ("files", "image_pattern", "label_pattern"),
    [
        ({"data.yaml": "names: {0: cat}\ntrain: images/train\nval: images/val"}, "images/{}", "labels/{}"),
        ({"data.yaml": "names: [cat]\ntrain: ../train/images\nval: ../val/images"}, "{}/images", "{}/labels"),
        ({"data.yaml": "names: [cat]\ntrain: C:\\set\\xtrain\nval: [xval]"}, "x{}", "x{}"),
        ({"data.yaml": "names: [cat]\nval: v.txt\ntrain: images", "v.txt": "./images/b.png"}, "images/{}", "labels/{}"),
        ({"obj.names": "cat"}, "obj_{}_data", "obj_{}_data"),
        ({"classes.txt": "cat", "train.txt": "data/a.png", "val.txt": "data/b.png"}, "images", "labels"),
    ],
)
def test_read_yolo_keeps_splits_of_every_layout(tmp_path, files, image_pattern, label_pattern):
    for split, stem in (("train", "a"), ("val", "b")):
        image_path = f"{image_pattern.format(split)}/{stem}.png"
        label_path = f"{label_pattern.format(split)}/{stem}.txt"
        files = files | {image_path: None, label_path: f"0 {BOX}"}
    dataset = read_files(tmp_path, files)
    assert list_splits(dataset) == [("a", "train"), ("b", "val")]
    assert list_boxes(dataset) == [("cat", [1, 1, 3, 3])] * 2


def test_read_yolo_prefers_directory_name_for_repeated_entry(tmp_path):
    config = "names: [cat]\ntrain: null\nval: images/test\ntest: images/test"
    dataset = read_files(tmp_path, {"data.yaml": config, "images/test/a.png": None, "labels/test/a.txt": ""})
    assert list_splits(dataset) == [("a", "test")]


def test_read_yolo_reads_background_only_from_labeled_directories(tmp_path):
    images = dict.fromkeys(["images/train/a.png", "images/train/b.png", "images/test/c.png"])
    dataset = read_files(tmp_path, images | {"labels/train/a.txt": f"3 {BOX}"})
    assert list_splits(dataset) == [("a", "train"), ("b", "train")]
    assert dataset.class_names == ["3"]
    assert dataset.notes.total() == 3
