from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ml_backend.errors import InputError
from ml_backend.polygons.rasterize import decode_rle, encode_rle
from tests.support.dataset_documents import FLAT_SQUARE, SQUARE_UNCOMPRESSED_RLE, build_coco, list_boxes, read_document
from training.datasets.coco import validate_rle


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=60)))
def test_validate_rle_preserves_pycocotools_output(mask):
    assert validate_rle(encode_rle(mask)) == encode_rle(mask)


@given(st.text(st.characters(min_codepoint=48, max_codepoint=111), max_size=8))
def test_validate_rle_returns_decodable_rle_or_raises(counts):
    with suppress(ValueError):
        assert decode_rle(validate_rle({"size": [4, 5], "counts": counts})).shape == (4, 5)


def test_read_coco_rejects_misspelled_split(tmp_path):
    document = build_coco([FLAT_SQUARE])
    document["images"][0]["split"] = "tset"
    with pytest.raises(InputError, match=r"`split` of a\.png .* got 'tset'"):
        read_document(tmp_path, document)


def test_read_coco_coerces_ids_and_flags(tmp_path):
    document = build_coco([FLAT_SQUARE], [FLAT_SQUARE]) | {"categories": [{"id": "1", "name": "cat"}]}
    document["images"][0] |= {"width": "5.0", "group": 0, "exhaustive": 0}
    document["annotations"][0] |= {"image_id": 1.0, "category_id": 1.0, "accepted": "False", "iscrowd": "0"}
    document["annotations"][1] |= {"iscrowd": "True"}
    (image,) = read_document(tmp_path, document).images
    assert image.group == "0"
    assert image.exhaustive is False
    assert [(instance.label, instance.accepted) for instance in image.instances] == [("cat", False)]


@pytest.mark.parametrize("counts", ["", "d0P", "d0~", "d0é", "dPPPPPP0"])
def test_validate_rle_rejects_invalid_compressed_counts(counts):
    with pytest.raises(ValueError, match="not a valid compressed string"):
        validate_rle({"size": [4, 5], "counts": counts})


@pytest.mark.parametrize(
    ("is_crowd", "supercategory", "expected_count"), [(1, "animal", 1), (True, "animal", 2), (1, "common-objects", 2)]
)
def test_read_coco_distinguishes_crowds_from_supervision_masks(tmp_path, is_crowd, supercategory, expected_count):
    document = build_coco([FLAT_SQUARE], SQUARE_UNCOMPRESSED_RLE)
    document["categories"] = [{"id": 1, "name": "cat", "supercategory": supercategory}]
    document["annotations"][1]["iscrowd"] = is_crowd
    (image,) = read_document(tmp_path, document).images
    assert len(image.instances) == expected_count
    assert image.exhaustive == (expected_count == 2)


def test_read_coco_notes_null_class_name(tmp_path):
    categories = [{"id": 2, "name": "unused"}, {"id": 1, "name": None}]
    dataset = read_document(tmp_path, build_coco([FLAT_SQUARE]) | {"categories": categories})
    assert dataset.class_names == ["unused", "object"]
    assert dataset.notes == {"shapes labeled `object`: no class name": 1}


def test_read_coco_reads_annotation_without_segmentation_as_box(tmp_path):
    document = build_coco([FLAT_SQUARE], [])
    document["annotations"][1]["bbox"] = [1, 1, 9, 2]
    dataset = read_document(tmp_path, document)
    assert len(dataset.images[0].instances) == 1
    assert list_boxes(dataset) == [("object", [1, 1, 5, 3])]
    assert dataset.notes == {"shapes clipped to the image": 1}
