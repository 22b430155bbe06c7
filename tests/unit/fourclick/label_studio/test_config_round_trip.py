"""Generated labeling configs, checked by parsing them."""

from hypothesis import given
from hypothesis import strategies as st

from fourclick.label_studio.config_builder import add_prompt_tools, build_labeling_config
from ml_backend.label_studio.labeling_config import parse_labeling_config
from tests.support.predict_requests import BRUSH_CONFIG, CONFIG


@given(st.lists(st.text("ab <>&\"'é猫,", min_size=1), min_size=1, max_size=4, unique=True))
def test_build_labeling_config_escapes_class_names(classes):
    image_tag = parse_labeling_config(build_labeling_config(classes))["image"]
    assert [label.result_value for label in image_tag.output_control.labels] == classes
    assert [control.name for control in image_tag.smart_keypoint_controls] == ["inside", "outline"]


def test_add_prompt_tools_is_idempotent():
    assert add_prompt_tools(CONFIG, strokes=True) == CONFIG
    extended_config = add_prompt_tools(BRUSH_CONFIG, strokes=True)
    assert add_prompt_tools(extended_config, strokes=True) == extended_config


def test_add_prompt_tools_uses_unique_control_names():
    image_tag = parse_labeling_config(add_prompt_tools(BRUSH_CONFIG, strokes=True))["image"]
    assert [control.name for control in image_tag.smart_keypoint_controls] == ["inside", "inside_", "outline"]
    assert image_tag.output_control.type == "polygonlabels"
    assert image_tag.resolve_class(None, "Dog") == "Dog"
