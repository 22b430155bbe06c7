from collections import Counter
from xml.etree.ElementTree import Element, tostring

import pytest

from fourclick.label_studio.attribute_controls import AttributeSerializer, add_attribute_controls

SHAPE_ITEM = {"id": "a", "type": "polygonlabels", "value": {"points": [[1, 2]], "polygonlabels": ["Cat"]}}


def create_serializer(attributes, notes):
    root = Element("View")
    add_attribute_controls(root, "image", [attributes], per_region=True)
    return AttributeSerializer(tostring(root, "unicode"), notes)


@pytest.mark.parametrize(
    ("value", "expected_type", "expected_value", "expected_note_count"),
    [
        (["<b>ripe</b>", "red"], "choices", {"choices": ["<b>ripe</b>", "red"]}, 0),
        (False, "choices", {"choices": ["false"]}, 1),
        (0, "number", {"number": 0}, 0),
        (["$price\n"], "textarea", {"text": ["$price\n"]}, 0),
    ],
)
def test_to_result_items_uses_generated_control(value, expected_type, expected_value, expected_note_count):
    notes = Counter()
    (item,) = create_serializer({"state": value}, notes).to_result_items({"state": value}, SHAPE_ITEM)
    expected_fields = {"id": "a", "from_name": "state", "to_name": "image", "type": expected_type}
    assert item == expected_fields | {"value": {"points": [[1, 2]]} | expected_value}
    assert notes.total() == expected_note_count


@pytest.mark.parametrize(
    ("attributes", "shape_item"),
    [({"other": ["ripe"]}, SHAPE_ITEM), ({"state": ["other"]}, SHAPE_ITEM), ({"state": ["ripe"]}, None)],
    ids=["unknown name", "unknown choice", "image level"],
)
def test_to_result_items_notes_attribute_without_control(attributes, shape_item):
    notes = Counter()
    assert create_serializer({"state": ["ripe"]}, notes).to_result_items(attributes, shape_item) == []
    assert notes.total() == 1
