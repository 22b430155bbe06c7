import numpy as np
import pytest
import shapely

import fourclick
from fourclick import FourclickError, Outline
from fourclick.label_studio.config_builder import build_labeling_config
from ml_backend.formats.visualization import GREEN
from tests.support.invalid_arguments import INVALID_VALUES

OUTLINE = Outline(shapely.box(20.5, 10.5, 80.5, 40.5), 0.9, (100, 50), "Dog")
OUTLINES = [OUTLINE, Outline(shapely.Polygon(), 0, (100, 50), "Cat")]
VALID_ARGUMENTS = {
    "to_coco": {"outlines": OUTLINES, "image_id": 7, "category_ids": {"Cat": 1, "Dog": 2}},
    "to_label_studio": {"outlines": OUTLINES, "labeling_config": build_labeling_config(["Cat", "Dog"])},
    "to_supervision": {"outlines": OUTLINES, "classes": ["Cat", "Dog"]},
    "draw_overlay": {"image": np.zeros((50, 100, 3), np.uint8), "outlines": OUTLINES},
}


def test_to_coco_converts_non_empty_outlines():
    (annotation,) = fourclick.to_coco(**VALID_ARGUMENTS["to_coco"])
    expected_fields = {"image_id": 7, "category_id": 2, "score": 0.9, "bbox": [20.5, 10.5, 60, 30], "area": 1800}
    assert annotation.items() >= expected_fields.items()
    assert shapely.Polygon(np.reshape(annotation["segmentation"], (-1, 2))).equals(OUTLINE.shape)


def test_to_label_studio_converts_to_percentages():
    (item,) = fourclick.to_label_studio(**VALID_ARGUMENTS["to_label_studio"])
    assert (item["from_name"], item["value"]["polygonlabels"], item["score"]) == ("poly", ["Dog"], 0.9)
    assert shapely.Polygon(item["value"]["points"]).bounds == (20.5, 21, 80.5, 81)


def test_draw_overlay_draws_boundary_on_copy():
    overlay = fourclick.draw_overlay(**VALID_ARGUMENTS["draw_overlay"])
    assert overlay.getpixel((60, 40)) == pytest.approx(GREEN, abs=40)
    assert not VALID_ARGUMENTS["draw_overlay"]["image"].any()


def test_draw_overlay_accepts_no_outlines():
    assert fourclick.draw_overlay(np.zeros((5, 9), np.uint8), []).size == (9, 5)


@pytest.mark.parametrize(
    ("function_name", "name"), [(key, name) for key, arguments in VALID_ARGUMENTS.items() for name in arguments]
)
def test_conversion_raises_fourclick_error_for_each_invalid_argument(function_name, name):
    for value in INVALID_VALUES:
        if not (name == "image_id" and isinstance(value, int)):
            with pytest.raises(FourclickError):
                getattr(fourclick, function_name)(**VALID_ARGUMENTS[function_name] | {name: value})
