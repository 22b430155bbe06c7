"""Requests of the editor script, which states the prompt types, the class and the target explicitly."""

from dataclasses import replace

from ml_backend.errors import InputError
from ml_backend.label_studio.converters.prompts import (
    ImageSize,
    RegionPrompt,
    parse_box,
    parse_click,
    parse_strokes,
    validate_stroke_count,
)
from ml_backend.label_studio.converters.regions import region_to_shape
from ml_backend.label_studio.interactive.objects import ObjectRequest, Target
from ml_backend.label_studio.interactive.schemas import ScriptInteraction, ScriptPrompt
from ml_backend.label_studio.schemas import Region, ResultItem, parse_regions
from ml_backend.structures.prompts import ClickType


class ScriptClient:
    def __init__(self, interaction: ScriptInteraction) -> None:
        validate_stroke_count(interaction.prompts)
        self._interaction = interaction

    @property
    def image_region(self) -> Region:
        return self._interaction.prompts[0]

    def parse_objects(self, size: ImageSize) -> list[ObjectRequest]:
        prompts = tuple(prompt for region in self._interaction.prompts for prompt in _parse_prompt(region, size))
        return [ObjectRequest(self._interaction.id, prompts, self._interaction.label, None)]

    def select_targets(self, objects: list[ObjectRequest], size: ImageSize) -> list[ObjectRequest]:
        if not self._interaction.target:
            return objects
        regions = parse_regions(self._interaction.target, "polygon")
        if len(regions) != 1 or not regions[0].id:
            raise InputError(f"target must be one polygon region with an id, got {len(regions)} polygon regions.")
        target = Target(regions[0], region_to_shape(regions[0], size), self._interaction.is_target_tentative)
        return [replace(request, target=target) for request in objects]

    def format_result(self, request: ObjectRequest, result_items: list[ResultItem]) -> list[ResultItem]:
        return result_items


def _parse_prompt(region: ScriptPrompt, size: ImageSize) -> list[RegionPrompt]:
    click_type = ClickType[region.prompt_type.upper()]
    if region.type == "rectangle":
        return [parse_box(region, size)]
    if region.type == "keypoint":
        return [parse_click(region, click_type, size)]
    if click_type not in (ClickType.POSITIVE, ClickType.NEGATIVE):
        raise InputError(f"The prompt_type of a stroke must be positive or negative, got {region.prompt_type!r}.")
    return parse_strokes(region, click_type, size)
