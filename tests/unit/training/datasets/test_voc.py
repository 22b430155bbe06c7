import numpy as np
import pytest

from tests.support.dataset_documents import (
    SQUARE,
    SQUARE_MASK,
    list_areas,
    list_boxes,
    list_masks,
    list_splits,
    read_files,
)

BOX = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>3.0</xmax><ymax>3</ymax></bndbox>"


def build_voc(*objects):
    return f"<annotation>{''.join(f'<object>{content}</object>' for content in objects)}</annotation>"


def test_read_voc_reads_boxes_and_image_sets(tmp_path):
    files = {"ImageSets/Main/trainval.txt": "a\nb", "ImageSets/Main/val.txt": "b", "ImageSets/Main/cat_test.txt": "a"}
    for stem in "ab":
        document = build_voc(f"<name>cat</name><difficult>1</difficult>{BOX}")
        files |= {f"JPEGImages/{stem}.jpg": None, f"Annotations/{stem}.xml": document}
    dataset = read_files(tmp_path, files)
    assert list_boxes(dataset) == [("cat", [1, 1, 3, 3])] * 2
    assert list_splits(dataset) == [("a", "train"), ("b", "val")]
    assert dataset.images[0].box_instances[0].attributes == {"difficult": True}


@pytest.mark.parametrize("template", ["<x{0}>{1}</x{0}><y{0}>{2}</y{0}>", "<pt><x>{1}</x><y>{2}</y></pt>"])
def test_read_voc_prefers_polygon_to_box(tmp_path, template):
    vertices = "".join(template.format(index, *point) for index, point in enumerate(SQUARE, 1))
    document = build_voc(f"<name>cat</name>{BOX}<polygon>{vertices}</polygon>")
    dataset = read_files(tmp_path, {"a.xml": document, "a.png": None})
    assert list_masks(dataset) == [SQUARE_MASK.tolist()]
    assert list_boxes(dataset) == []


def test_read_voc_merges_boxes_into_masks(tmp_path):
    files = {
        "JPEGImages/a.jpg": None,
        "Annotations/a.xml": build_voc(f"<name>cat</name>{BOX}", f"<name>dog</name>{BOX}"),
        "SegmentationClass/a.png": SQUARE_MASK * np.uint8(8),
    }
    dataset = read_files(tmp_path, files)
    assert list_areas(dataset) == [("cat", 4)]
    assert list_boxes(dataset) == [("dog", [1, 1, 3, 3])]
