"""Build the recommended labeling config, or add the prompt tools to an existing one."""

import colorsys
import copy
import difflib
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ml_backend.errors import InputError
from ml_backend.label_studio.labeling_config import (
    ControlTag,
    ImageTag,
    get_attributes,
    get_tag_name,
    parse_labeling_config,
    parse_xml,
)

_TOOLBAR_STYLE = "display:flex; gap:0 24px; flex-wrap:wrap"
_GROUP_STYLE = "display:flex; gap:8px; align-items:baseline"
# Keeps the whole image visible below two rows of labels. At full width the editor clips the image's right edge.
_IMAGE_SIZE_LIMITS: dict[str, Any] = {"maxHeight": "calc(100vh - 250px)", "maxWidth": "calc(100% - 48px)"}
_SELECTOR_TITLE = "Class"
_RELABEL_TITLE = "Relabel selected"
_GENERATED_TITLES = (_SELECTOR_TITLE, _RELABEL_TITLE, "New object")  # the last is the selector's title in older configs
_STROKE_LABELS = (("Include", "a", "#ffd600"), ("Exclude", "s", "#ff1744"))  # value, hotkey, color
_CLASS_TAG_TYPES = ("polygonlabels", "labels", "brushlabels", "rectanglelabels", "ellipselabels", "keypointlabels")
# These tools never send a prompt, and a third smart tool would make the stock editor's M key unpredictable.
_NON_SMART_TYPES = ("polygonlabels", "polygon", "brushlabels", "brush")


def build_labeling_config(classes: list[str], strokes: bool = True) -> str:
    """Return a config for `classes`. `strokes` adds the brush that the stock editor needs for stroke prompts."""
    if not classes or len({name.casefold() for name in classes}) < len(classes):
        raise InputError("Give at least one class, and each only once.")
    if any("$" in name or not name.isprintable() for name in classes):
        raise InputError("A class cannot contain control characters or $, which Label Studio reads as a task field.")
    root = Element("View")
    toolbar = SubElement(root, "View", style=_TOOLBAR_STYLE)
    polygon_labels = Element("PolygonLabels", name="poly", toName="image")
    toolbar.append(_create_group(_RELABEL_TITLE, polygon_labels))
    for index, name in enumerate(classes):
        color = bytes(round(255 * channel) for channel in colorsys.hsv_to_rgb((0.4 + 0.19 * index) % 1, 0.9, 0.85))
        SubElement(polygon_labels, "Label", value=name, background=f"#{color.hex()}")
    SubElement(root, "Image", name="image", value="$image", zoom="true", zoomControl="true", **_IMAGE_SIZE_LIMITS)
    _add_missing_controls(root, toolbar, strokes)
    indent(root)
    return tostring(root, "unicode")


def add_prompt_tools(xml: str, strokes: bool) -> str:
    """Add the missing controls and classes. No tag is renamed or removed, so every annotation stays valid."""
    root = parse_xml(xml)
    toolbar = Element("View", style=_TOOLBAR_STYLE)
    element_count = len(list(root.iter()))
    _add_missing_controls(root, toolbar, strokes)
    if len(toolbar):
        root.insert(0, toolbar)
    _add_missing_classes(root)
    if len(list(root.iter())) == element_count:
        return xml
    indent(root)
    return tostring(root, "unicode")


def diff_configs(old_xml: str, new_xml: str) -> str:
    """Return a unified diff that ignores indentation."""
    trees = [parse_xml(old_xml), parse_xml(new_xml)]
    for tree in trees:
        indent(tree)
    old_lines, new_lines = (tostring(tree, "unicode").splitlines() for tree in trees)
    return "\n".join(difflib.unified_diff(old_lines, new_lines, "now", "with fourclick", lineterm=""))


def _create_group(title: str, control: Element) -> Element:
    group = Element("View", style=_GROUP_STYLE)
    SubElement(group, "Header", value=title, size="5", style="margin:0; font-size:15px; white-space:nowrap")
    group.append(control)
    return group


def _parse_image_tag(root: Element) -> ImageTag:
    image_tags = list(parse_labeling_config(tostring(root, "unicode")).values())
    if len(image_tags) != 1:
        raise InputError(f"The labeling config has {len(image_tags)} Image tags. Adding tools requires exactly one.")
    return image_tags[0]


def _index_by_name(root: Element) -> dict[str | None, Element]:
    return {get_attributes(element).get("name"): element for element in root.iter()}


def _find_class_sources(image_tag: ImageTag, excluded_names: set[str]) -> list[ControlTag]:
    """Return the controls that define the project's classes: all of the first type in _CLASS_TAG_TYPES."""
    for control_type in _CLASS_TAG_TYPES:
        controls = [tag for tag in image_tag.find_controls(control_type) if not tag.is_prompt_brush]
        if controls := [tag for tag in controls if tag.name not in excluded_names]:
            return controls[:1] if control_type == "labels" else controls  # further Labels tags hold attributes
    return []


def _copy_missing_labels(sources: list[Element], destination: Element) -> None:
    existing = {get_attributes(label).get("value", "").casefold() for label in _list_labels(destination)}
    for label in [label for source in sources for label in _list_labels(source)]:
        value = get_attributes(label).get("value", "").casefold()
        if value not in existing:
            existing.add(value)
            duplicate = copy.deepcopy(label)
            duplicate.attrib = {key: text for key, text in label.attrib.items() if key not in ("hotkey", "selected")}
            destination.append(duplicate)


def _list_labels(control: Element) -> list[Element]:
    return [element for element in control.iter() if get_tag_name(element) == "label"]


def _add_missing_controls(root: Element, toolbar: Element, strokes: bool) -> None:
    image_tag, elements = _parse_image_tag(root), _index_by_name(root)
    sources = [elements[control.name] for control in _find_class_sources(image_tag, set())]
    if not sources:
        raise InputError("The labeling config has no classes for regions. Add a PolygonLabels tag with yours first.")

    def create_control(tag: str, name: str, **attributes: str) -> Element:
        while name in elements:
            name += "_"
        return Element(tag, {"name": name, "toName": image_tag.name} | attributes)

    def create_class_control(tag: str, name: str) -> Element:
        dynamic_labels = {key: text for key, text in sources[0].attrib.items() if key == "value"}
        control = create_control(tag, name, **dynamic_labels)
        _copy_missing_labels(sources, control)
        return control

    has_polygon_labels = bool(image_tag.find_controls("polygonlabels"))
    if not (image_tag.class_selector if has_polygon_labels else image_tag.find_controls("labels")):
        selector = create_class_control("Labels", "label")
        for label in selector[:1]:
            label.set("selected", "true")
        toolbar.insert(0, _create_group(_SELECTOR_TITLE, selector))
    if not image_tag.find_controls("polygonlabels", "polygon"):
        toolbar.append(_create_group(_RELABEL_TITLE, create_class_control("PolygonLabels", "poly")))
    if strokes and not any(control.is_prompt_brush for control in image_tag.controls):
        brush = create_control("BrushLabels", "stroke")
        used_hotkeys = {element.get("hotkey") for element in root.iter()}
        for value, hotkey, color in _STROKE_LABELS:
            label = SubElement(brush, "Label", value=value, background=color)
            if hotkey not in used_hotkeys:
                label.set("hotkey", hotkey)
        toolbar.append(_create_group("Stroke", brush))
    if sum(control.smart for control in image_tag.find_controls("keypoint")) < 2:
        for name in ("inside", "outline"):
            root.append(create_control("KeyPoint", name, smartOnly="true", strokeWidth="4"))
    for element in (*root.iter(), *toolbar.iter()):
        if get_tag_name(element) in _NON_SMART_TYPES and not {"smart", "smartonly"} & get_attributes(element).keys():
            element.set("smart", "false")


def _add_missing_classes(root: Element) -> None:
    """Make every class selectable and storable. Of the user's own tags, only the class selector is extended."""
    image_tag, elements = _parse_image_tag(root), _index_by_name(root)
    generated_names = {
        get_attributes(group[1]).get("name", "")
        for group in root.iter("View")
        if len(group) == 2 and group[0].tag == "Header" and group[0].get("value") in _GENERATED_TITLES
    }
    selector = image_tag.class_selector
    if selector is None:
        return
    sources = [*image_tag.class_controls, *_find_class_sources(image_tag, generated_names)]
    if not selector.has_dynamic_labels:
        _copy_missing_labels([elements[control.name] for control in sources], elements[selector.name])
    stored_elsewhere = [control for control in image_tag.class_controls if control.name not in generated_names]
    if not stored_elsewhere:
        _copy_missing_labels([elements[selector.name]], elements[image_tag.class_controls[0].name])
