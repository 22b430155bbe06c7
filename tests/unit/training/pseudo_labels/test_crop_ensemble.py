import numpy as np
import pytest

from ml_backend.polygons.rasterize import decode_rle, encode_rle
from ml_backend.structures.crop import CropRegion
from training.datasets.structures import Instance
from training.pseudo_labels.crop_ensemble import merge_with_annotation

CROP = CropRegion(0, 0, 200, 200)
OBJECT, INTERIOR, NEIGHBOR = np.s_[40:160, 40:160], np.s_[85:115, 85:115], np.s_[85:115, 160:195]


def create_annotation():
    mask = np.zeros((200, 200), bool)
    mask[OBJECT] = True
    return Instance("square", encode_rle(mask))


@pytest.mark.parametrize(
    ("region", "region_logits", "point", "expected_foreground", "expected_ignored"),
    [
        pytest.param(INTERIOR, (-5, -5, -5), (100, 100), False, False, id="gap"),
        pytest.param(INTERIOR, (-5, -5, 5), (100, 100), False, True, id="disputed gap"),
        pytest.param(INTERIOR, (-5, 5, 5), (100, 100), True, False, id="part that one member omits"),
        pytest.param(NEIGHBOR, (5, 5, 5), (100, 185), False, False, id="neighbor"),
        pytest.param(NEIGHBOR, (5, 5, 5), (100, 160), True, True, id="boundary with a neighbor"),
    ],
)
def test_merge_with_annotation_labels_point(region, region_logits, point, expected_foreground, expected_ignored):
    member_logits = np.full((3, 200, 200), -5, np.float32)
    member_logits[:, *OBJECT] = 5
    member_logits[:, *region] = np.array(region_logits)[:, None, None]
    instance = merge_with_annotation(create_annotation(), CROP, member_logits)
    assert instance.model_labelled
    assert instance.decode_mask()[point] == expected_foreground
    assert bool(instance.ignore and decode_rle(instance.ignore)[point]) == expected_ignored


def test_merge_with_annotation_keeps_annotation_if_ensemble_disagrees():
    annotation = create_annotation()
    instance = merge_with_annotation(annotation, CROP, np.full((3, 200, 200), 5, np.float32))
    assert (instance.rle, instance.model_labelled) == (annotation.rle, False)
