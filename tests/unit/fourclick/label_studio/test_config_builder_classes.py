"""Every class of a project is selectable after `connect`, and a response never has another class."""

import pytest

from fourclick.label_studio.config_builder import add_prompt_tools, build_labeling_config
from ml_backend.errors import InputError
from ml_backend.label_studio.labeling_config import parse_labeling_config
from tests.support.predict_requests import BRUSH_CONFIG, CONFIG, TWO_GROUP_CONFIG


def parse_image_tag(config):
    return parse_labeling_config(config)["image"]


def add_class(config, closing_tag):
    return config.replace(closing_tag, f'<Label value="Bird"/>{closing_tag}', 1)


def test_add_prompt_tools_offers_classes_of_all_polygon_groups():
    image_tag = parse_image_tag(add_prompt_tools(TWO_GROUP_CONFIG, strokes=False))
    assert [label.value for label in image_tag.class_selector.labels] == ["Tile", "Plate"]
    assert list(image_tag.class_aliases) == ["Tile", "Plate"]


@pytest.mark.parametrize(
    ("config", "expected_unselectable", "expected_unstorable"),
    [
        (add_class(CONFIG, "</PolygonLabels>"), ["Bird"], []),
        (add_class(CONFIG, "</Labels>"), [], ["Bird"]),
        (add_class(add_prompt_tools(TWO_GROUP_CONFIG, strokes=False), "</PolygonLabels>"), ["Bird"], []),
        (add_class(add_prompt_tools(BRUSH_CONFIG, strokes=False), "</BrushLabels>"), [], []),
    ],
)
def test_add_prompt_tools_offers_class_added_later(config, expected_unselectable, expected_unstorable):
    assert parse_image_tag(config).unselectable_classes == expected_unselectable
    assert parse_image_tag(config).unstorable_classes == expected_unstorable
    updated_config = add_prompt_tools(config, strokes=False)
    image_tag = parse_image_tag(updated_config)
    assert "bird" in image_tag.class_selector.folded_values
    assert image_tag.resolve_class(None, "Bird") == "Bird"
    assert add_prompt_tools(updated_config, strokes=False) == updated_config


@pytest.mark.parametrize(
    ("classes", "requested", "expected_message"),
    [(["Cat"], "Dog", "'Dog' is not among the labels"), (["Cat", "Dog"], None, "No class is selected")],
)
def test_resolve_class_never_substitutes_another_class(classes, requested, expected_message):
    image_tag = parse_image_tag(build_labeling_config(classes))
    with pytest.raises(InputError, match=expected_message):
        image_tag.resolve_class(image_tag.get_control("outline"), requested)
