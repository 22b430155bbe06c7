"""Storage of a dataset's attributes in Label Studio controls of the same name."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree.ElementTree import Element, SubElement

from ml_backend.label_studio.labeling_config import get_attributes, get_tag_name, parse_xml
from ml_backend.label_studio.schemas import ResultItem

_MAX_CHOICES = 50
_CONTROL_NAME_PATTERN = re.compile(r"\w[\w -]*")
_VALUE_KEYS = {"choices": "choices", "textarea": "text", "number": "number", "rating": "rating", "taxonomy": "taxonomy"}


def add_attribute_controls(
    root: Element, image_tag_name: str, attribute_sets: Iterable[Mapping[str, Any]], per_region: bool
) -> None:
    """Add a Number, Choices or TextArea tag to `root` for each attribute whose name is valid and unused."""
    values_by_name = defaultdict(list)
    for attributes in attribute_sets:
        for name, value in attributes.items():
            values_by_name[name].append(value)
    used_names = {element.get("name") for element in root.iter()}
    for name, values in values_by_name.items():
        if name in used_names or not _CONTROL_NAME_PATTERN.fullmatch(name):
            continue
        group = SubElement(root, "View", {"visibleWhen": "region-selected"} if per_region else {})
        SubElement(group, "Header", value=name, size="5")
        tag_attributes = {"name": name, "toName": image_tag_name} | ({"perRegion": "true"} if per_region else {})
        choices = list(dict.fromkeys(text for value in values for text in _convert_to_strings(value)))
        if all(map(_is_number, values)):
            SubElement(group, "Number", tag_attributes)
        elif 0 < len(choices) <= _MAX_CHOICES and all(map(_is_valid_choice, choices)):
            control = SubElement(group, "Choices", tag_attributes, choice="multiple", showInline="true")
            control.extend([Element("Choice", value=choice) for choice in choices])
        else:
            SubElement(group, "TextArea", tag_attributes, editable="true")


class AttributeSerializer:
    """Converts attributes to result items of a labeling config, and counts in `notes` those that it cannot store."""

    def __init__(self, labeling_config: str, notes: Counter[str]) -> None:
        elements = parse_xml(labeling_config).iter()
        self._controls = {element.get("name"): element for element in elements if get_tag_name(element) in _VALUE_KEYS}
        self._notes = notes

    def to_result_items(self, attributes: Mapping[str, Any], shape_item: ResultItem | None) -> list[ResultItem]:
        """Serialize the attributes of the region whose geometry is in `shape_item`, or of the image if it is None."""
        result_items = []
        for name, value in attributes.items():
            control = self._controls.get(name)
            tag_attributes = {} if control is None else get_attributes(control)
            is_matching_level = (tag_attributes.get("perregion") == "true") == (shape_item is not None)
            stored_value = _convert_value(value, control) if control is not None and is_matching_level else None
            if stored_value is None or control is None:
                self._notes[f"values of the attribute {name!r} not imported: no control accepts them"] += 1
                continue
            if stored_value != value:
                self._notes[f"values of the attribute {name!r} stored as lists of strings"] += 1
            control_type, region_fields = get_tag_name(control), shape_item or {"value": {}}
            geometry = {key: field for key, field in region_fields["value"].items() if not key.endswith("labels")}
            control_fields = {"from_name": name, "to_name": tag_attributes.get("toname"), "type": control_type}
            item_value = geometry | {_VALUE_KEYS[control_type]: stored_value}
            result_items.append(region_fields | control_fields | {"value": item_value})
        return result_items


def _convert_value(value: Any, control: Element) -> Any:
    """Return `value` as `control` stores it, or None if the control cannot store it."""
    control_type = get_tag_name(control)
    if control_type in ("number", "rating"):
        return value if _is_number(value) else None
    if control_type == "taxonomy":
        return value if isinstance(value, list) and all(isinstance(path, list) for path in value) else None
    strings = _convert_to_strings(value)
    choices = {element.get("alias") or element.get("value") for element in control.iter() if element is not control}
    return strings if control_type == "textarea" or choices.issuperset(strings) else None


def _convert_to_strings(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, str) else json.dumps(item) for item in items]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_valid_choice(text: str) -> bool:
    """Label Studio reads `$name` as a task field."""
    return bool(text) and text == text.strip() and text.isprintable() and "$" not in text
