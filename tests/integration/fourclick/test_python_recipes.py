import contextlib

import pytest

from fourclick import api
from tests.support import synthetic_image
from tests.support.python_recipes import RECIPES, SUPERVISION_RECIPE, TRAINING_RECIPE


@pytest.fixture(scope="module")
def variables(pipeline, synthetic_image_path, notched_disc_dataset, tmp_path_factory):
    """The global variables after all recipes that neither train nor need an optional package."""
    directory = tmp_path_factory.mktemp("recipes")
    (directory / "scene.png").symlink_to(synthetic_image_path)
    (directory / "labels").symlink_to(notched_disc_dataset)
    namespace = {}
    with contextlib.chdir(directory), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(api, "load_pipeline", lambda *_: pipeline)
        for recipe in RECIPES:
            if recipe not in (TRAINING_RECIPE, SUPERVISION_RECIPE):
                exec(recipe, namespace)
    return namespace


def test_recipes_segment_each_box(variables):
    for outline, shape in zip(variables["outlines"], (synthetic_image.RECTANGLE, synthetic_image.ELLIPSE), strict=True):
        assert synthetic_image.polygon_iou(outline.shape, shape) > 0.95


def test_recipes_write_filtered_dataset(variables):
    assert (variables["summary"].image_count, variables["summary"].instance_count) == (12, 12)


def test_recipes_convert_to_supervision(variables):
    pytest.importorskip("supervision")
    exec(SUPERVISION_RECIPE, variables)
    detections = variables["detections"]
    assert detections.class_id.tolist() == [0, 1]
    assert detections.area.tolist() == [outline.mask().sum() for outline in variables["outlines"]]
    assert detections.xyxy[0] == pytest.approx(synthetic_image.RECTANGLE.bounds, abs=3)
