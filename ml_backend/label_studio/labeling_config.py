"""Parse a labeling config into its Image tags, their prompt controls and their output controls."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException, ElementTree

from ml_backend.errors import InputError, TooLargeError
from ml_backend.structures.prompts import ClickType

MAX_CONFIG_CHARACTERS = 1_000_000
MAX_CONFIG_DEPTH = 50
STROKE_CLICK_TYPES = {"include": ClickType.POSITIVE, "exclude": ClickType.NEGATIVE}
_OUTPUT_TYPES = ("polygonlabels", "polygon", "brushlabels", "brush")  # in order of preference


@dataclass(frozen=True)
class Label:
    value: str
    result_value: str
    """The string stored in results: the `alias` attribute if present, otherwise `value`."""
    selected: bool
    predicted_values: tuple[str, ...]
    """`value` and the `predicted_values` attribute: the names to match against a detector's classes."""


@dataclass(frozen=True)
class ControlTag:
    name: str
    type: str
    smart: bool
    labels: tuple[Label, ...]
    has_dynamic_labels: bool

    @property
    def folded_values(self) -> set[str]:
        return {label.value.casefold() for label in self.labels}

    @property
    def is_prompt_brush(self) -> bool:
        """Whether this is a BrushLabels tag with no labels other than Include and Exclude."""
        return self.type == "brushlabels" and bool(self.labels) and self.folded_values <= STROKE_CLICK_TYPES.keys()

    def get_display_value(self, result_value: str) -> str:
        return next((label.value for label in self.labels if label.result_value == result_value), result_value)


@dataclass(frozen=True)
class ImageTag:
    """An Image tag and the control tags whose `toName` refers to it."""

    name: str
    source: str
    controls: tuple[ControlTag, ...]
    is_value_list: bool = False

    def find_controls(self, *types: str) -> list[ControlTag]:
        return [control for control in self.controls if control.type in types]

    def get_control(self, name: str) -> ControlTag | None:
        return next((control for control in self.controls if control.name == name), None)

    @property
    def smart_keypoint_controls(self) -> list[ControlTag]:
        return [control for control in self.find_controls("keypoint", "keypointlabels") if control.smart]

    @cached_property
    def output_controls(self) -> list[ControlTag]:
        """All controls of the most preferred type in `_OUTPUT_TYPES`. Empty if there is none."""
        for control_type in _OUTPUT_TYPES:
            if controls := [control for control in self.find_controls(control_type) if not control.is_prompt_brush]:
                return controls
        return []

    @property
    def has_output(self) -> bool:
        return bool(self.output_controls)

    @property
    def output_control(self) -> ControlTag:
        """The first of `output_controls`. Raises InputError if there is none."""
        if not self.output_controls:
            raise InputError(
                f"The labeling config has no PolygonLabels or BrushLabels tag for the image {self.name!r}. "
                "Run `fourclick connect --project ID` to add the tools."
            )
        return self.output_controls[0]

    @property
    def outputs_brush_masks(self) -> bool:
        return self.output_control.type.startswith("brush")

    @cached_property
    def class_controls(self) -> list[ControlTag]:
        """The controls that store the class of an output region."""
        if self.output_control.type.endswith("labels"):
            return self.output_controls
        return self.find_controls("labels")[:1]

    @property
    def class_control(self) -> ControlTag | None:
        return next(iter(self.class_controls), None)

    @cached_property
    def class_selector(self) -> ControlTag | None:
        """The Labels tag that selects the class of a prompt: the first that shares a class with `class_controls`."""
        if not self.has_output:
            return None
        class_values = {value for control in self.class_controls for value in control.folded_values}
        selectors = self.find_controls("labels")
        return next((tag for tag in selectors if tag.has_dynamic_labels or tag.folded_values & class_values), None)

    @property
    def unselectable_classes(self) -> list[str]:
        """The classes of `class_controls` that `class_selector` lacks."""
        selector = self.class_selector
        if selector is None or selector.has_dynamic_labels:
            return []
        selectable = selector.folded_values
        return [label.value for label in self._class_labels if label.value.casefold() not in selectable]

    @property
    def unstorable_classes(self) -> list[str]:
        """The classes of `class_selector` that `class_controls` lack."""
        if self.class_selector is None or any(control.has_dynamic_labels for control in self.class_controls):
            return []
        storable = {label.value.casefold() for label in self._class_labels}
        return [label.value for label in self.class_selector.labels if label.value.casefold() not in storable]

    @cached_property
    def class_aliases(self) -> dict[str, tuple[str, ...]]:
        """Map each output class's `result_value` to its `predicted_values` from all controls."""
        aliases: dict[str, dict[str, None]] = defaultdict(dict)
        for control in self.controls:
            for label in control.labels:
                aliases[label.value] |= dict.fromkeys(label.predicted_values)
        return {label.result_value: tuple(aliases[label.value]) for label in self._class_labels}

    @property
    def _class_labels(self) -> list[Label]:
        return [label for control in self.class_controls for label in control.labels] if self.has_output else []

    def find_class_control(self, result_value: str | None) -> ControlTag | None:
        """Return the class control that defines `result_value`, or else the one that may define it per task."""
        for control in self.class_controls:
            if any(label.result_value == result_value for label in control.labels):
                return control
        return next((control for control in self.class_controls if control.has_dynamic_labels), self.class_control)

    def resolve_class(self, control: ControlTag | None, requested: str | None) -> str | None:
        """Return the output class, as a `result_value`, for a prompt with the label `requested`.

        Args:
            control: The control that created the prompt, if known.
            requested: The prompt's label. None selects the default class, except for a click made while
                `class_selector` had no selection among several classes.

        Raises:
            InputError: No output control has the requested class, or a required class is not selected.
        """
        has_dynamic_labels = any(tag.has_dynamic_labels for tag in self.class_controls)
        if not self.class_controls or (requested and has_dynamic_labels):
            return requested
        labels, selectors = self._class_labels, self.find_controls("labels")
        if requested is not None:
            names = [tag.get_display_value(requested) for tag in (control, *selectors) if tag] + [requested]
        elif self.class_selector and len(labels) > 1 and control in self.smart_keypoint_controls:
            names = []
        else:
            preselected = [label for selector in selectors for label in selector.labels if label.selected]
            names = [label.value for label in (*preselected, *labels)]
        for name in names:
            if matches := [label for label in labels if label.value.casefold() == name.casefold()]:
                return next((label for label in matches if label.value == name), matches[0]).result_value
        if requested is None:
            raise InputError("No class is selected. Select a class before you click.")
        if any(label.result_value == requested for label in labels):
            return requested
        control_names = ", ".join(repr(tag.name) for tag in self.class_controls)
        raise InputError(f"The class {requested!r} is not among the labels of {control_names}. Add it there too.")

    def list_item_indices(self, data: dict[str, Any]) -> list[int | None]:
        """Return the `item_index` of each image in a task's `data`: [None] unless the tag has `valueList`."""
        images = data.get(self.source.removeprefix("$")) if self.is_value_list else None
        return list(range(len(images))) if isinstance(images, list) else [None]

    def get_image_url(self, data: dict[str, Any], item_index: int | None) -> str:
        """Substitute a task's `data` into the tag's `value`. `item_index` is zero-based and applies to lists."""

        def substitute_field(match: re.Match[str]) -> str:
            value: Any = data
            for key in [match[1]] if match[1] in data else re.findall(r"\w+", match[1]):
                value = _get_member(value, key)
            # Label Studio stores an upload under this key while the project has no labeling config.
            value = data.get("$undefined$") if value is None else value
            if isinstance(value, list):
                value = _get_member(value, str(item_index or 0))
            if not isinstance(value, str) or not value:
                raise InputError(f"The task's data has no image URL under {match[1]!r}.")
            return value

        return re.sub(r"\$([\w\[\]]+(?:\.\w+)*)", substitute_field, self.source)


def parse_xml(xml: str) -> Element:
    """Parse untrusted XML, keeping comments, within MAX_CONFIG_CHARACTERS and MAX_CONFIG_DEPTH."""
    if len(xml) > MAX_CONFIG_CHARACTERS:
        raise TooLargeError(f"The labeling config has more than {MAX_CONFIG_CHARACTERS:,} characters.")
    parser = ElementTree.DefusedXMLParser(target=TreeBuilder(insert_comments=True))
    try:
        parser.feed(xml.strip())
        root = parser.close()
    except (ParseError, DefusedXmlException, ValueError) as error:
        raise InputError(f"The labeling config is not well-formed XML: {error}.") from error
    level = [root]
    for _ in range(MAX_CONFIG_DEPTH):
        level = [child for element in level for child in element]
    if level:
        raise TooLargeError(f"The labeling config nests its tags more than {MAX_CONFIG_DEPTH} deep.")
    return root


def get_attributes(element: Element) -> dict[str, str]:
    """Return the attributes with lowercase names, since the editor ignores their case."""
    return {name.lower(): value for name, value in element.attrib.items()}


def get_tag_name(element: Element) -> str:
    return element.tag.lower() if isinstance(element.tag, str) else "comment"


@lru_cache(16)
def parse_labeling_config(xml: str) -> dict[str, ImageTag]:
    """Return the config's Image tags by name."""
    elements = [(element, get_attributes(element)) for element in parse_xml(xml).iter()]
    controls = defaultdict(list)
    for element, attributes in elements:
        if "toname" in attributes:
            control = _parse_control(element, attributes)
            for name in set(attributes["toname"].split(",")):
                controls[name].append(control)
    image_tags = {}
    for element, attributes in elements:
        if get_tag_name(element) == "image" and "name" in attributes:
            name, source = attributes["name"], attributes.get("valuelist") or attributes.get("value", "")
            image_tags[name] = ImageTag(name, source, tuple(controls[name]), "valuelist" in attributes)
    return image_tags


def collect_class_aliases(image_tags: dict[str, ImageTag]) -> dict[str, tuple[str, ...]]:
    return {name: aliases for image_tag in image_tags.values() for name, aliases in image_tag.class_aliases.items()}


def _parse_control(element: Element, attributes: dict[str, str]) -> ControlTag:
    label_attributes = (get_attributes(child) for child in element.iter() if get_tag_name(child) == "label")
    return ControlTag(
        name=attributes.get("name", ""),
        type=get_tag_name(element),
        smart=attributes.get("smart") != "false" or attributes.get("smartonly") == "true",
        labels=tuple(_parse_label(label) for label in label_attributes if "value" in label),
        has_dynamic_labels=attributes.get("value", "").startswith("$"),
    )


def _parse_label(attributes: dict[str, str]) -> Label:
    names = [attributes["value"], *attributes.get("predicted_values", "").split(",")]
    return Label(
        value=attributes["value"],
        result_value=attributes.get("alias") or attributes["value"],
        selected=attributes.get("selected") == "true",
        predicted_values=tuple(filter(None, map(str.strip, names))),
    )


def _get_member(container: Any, key: str) -> Any:
    if isinstance(container, list):
        return container[int(key)] if key.isdecimal() and len(key) < 10 and int(key) < len(container) else None
    return container.get(key) if isinstance(container, dict) else None
