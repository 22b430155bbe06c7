import numpy as np
import pytest

from ml_backend.label_studio.converters.brush_rle import encode_brush_rle
from ml_backend.structures.boxes import Box
from tests.support.dataset_documents import (
    SQUARE_BOX_VALUE,
    SQUARE_MASK,
    build_item,
    build_json_export,
    list_masks,
    read_document,
)


def test_read_export_uses_ground_truth_and_excludes_prompts(tmp_path):
    one_pixel = {"points": [[80, 0], [100, 0], [100, 25], [80, 25]]}
    result = [
        build_item("a"),
        build_item("b", value=one_pixel, parentID="a"),
        build_item("c", "keypointlabels", value={"x": 1, "y": 1}),
        build_item("d", "brushlabels", ["Exclude"], {"rle": []}),
    ]
    tasks = build_json_export({"ground_truth": True, "result": result}, {"result": [], "updated_at": "2030"})
    dataset = read_document(tmp_path, tasks + build_json_export({"was_cancelled": True}))
    assert [np.sum(mask) for mask in list_masks(dataset)] == [5]
    assert dataset.notes == {"tasks skipped: no completed annotation": 1, "keypoints ignored": 1}


def read_result(directory, *items):
    return read_document(directory, build_json_export({"result": list(items)}))


def test_read_export_reads_magic_wand_region(tmp_path):
    value = {"rle": encode_brush_rle(SQUARE_MASK)}
    dataset = read_result(tmp_path, build_item("a", "magicwand", [], value), build_item("a", "labels", value=value))
    assert list_masks(dataset) == [SQUARE_MASK.tolist()]
    assert dataset.class_names == ["Cat"]


def test_read_export_reads_rotated_ellipse(tmp_path):
    value = {"x": 50, "y": 50, "radiusX": 40, "radiusY": 25, "rotation": 90}
    item = build_item("a", "ellipselabels", value=value, original_width=5, original_height=4)
    (instance,) = read_result(tmp_path, item).images[0].instances
    assert instance.label == "Cat"
    assert instance.shape.bounds == pytest.approx((1.5, 0, 3.5, 4))


def test_read_export_reads_empty_annotation_as_background(tmp_path):
    tasks = build_json_export({"result": [build_item("a")]}) + build_json_export({"result": []}, task_id=2)
    images = read_document(tmp_path, tasks).images
    assert [(len(image.instances), image.exhaustive) for image in images] == [(1, True), (0, True)]


@pytest.mark.parametrize(
    ("item", "expected_note"),
    [
        (build_item("b", "bitmasklabels", value={"imageDataURL": ""}), "shapes skipped: unsupported type `bitmask`"),
        (build_item("b", value={"points": "x"}), "shapes skipped: malformed"),
        (build_item("b", "rectangle", [], SQUARE_BOX_VALUE | {"x": 60}), "shapes skipped: box without a class"),
    ],
)
def test_read_export_marks_image_with_skipped_shape(tmp_path, item, expected_note):
    dataset = read_result(tmp_path, build_item("a"), item)
    assert dataset.notes == {expected_note: 1}
    assert not dataset.images[0].exhaustive


def test_read_export_keeps_only_boxes_without_polygon(tmp_path):
    (image,) = read_result(
        tmp_path,
        build_item("a"),
        build_item("b", "rectanglelabels", value=SQUARE_BOX_VALUE),
        build_item("b", "choices", ["blurred"], from_name="quality"),
        build_item("c", "rectanglelabels", ["Dog"], SQUARE_BOX_VALUE),
    ).images
    assert [instance.attributes for instance in image.instances] == [{"quality": ["blurred"]}]
    assert [(instance.label, instance.box) for instance in image.box_instances] == [("Dog", Box(1, 1, 3, 3))]


def test_read_export_skips_rejected_annotations(tmp_path):
    rejected = {"result": [build_item("a", labels=["Dog"])], "last_action": "rejected", "updated_at": "2030"}
    tasks = build_json_export({"result": [build_item("a")]}, rejected) + build_json_export(rejected, task_id=2)
    dataset = read_document(tmp_path, tasks)
    assert dataset.class_names == ["Cat"]
    assert dataset.notes == {"tasks skipped: rejected by a reviewer": 1}
