from types import SimpleNamespace

import pytest
from PIL import Image

from fourclick.cvat import extreme, functions, points
from tests.support.cvat_masks import compute_cvat_mask_iou
from tests.support.synthetic_image import ELLIPSE, SIZE, compute_extreme_points, render_pixels


@pytest.mark.parametrize(
    ("module", "positive_points"), [(extreme, compute_extreme_points(ELLIPSE)), (points, [(180, 170)])]
)
def test_interaction_function_returns_mask(module, positive_points, pipeline, monkeypatch):
    monkeypatch.setattr(functions, "load_pipeline", lambda *_: pipeline)
    function = module.create()
    image = function.preprocess_image(None, Image.fromarray(render_pixels()))
    prompts = SimpleNamespace(pos_points=positive_points, neg_points=[], bounding_box=None)
    (mask,) = function.detect(None, image, prompts)
    assert function.spec.min_pos_points == len(positive_points)
    assert compute_cvat_mask_iou(mask.points, ELLIPSE, SIZE) > 0.95
