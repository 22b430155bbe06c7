"""The client-independent form of an interactive request."""

from dataclasses import dataclass
from typing import Protocol

from shapely import Geometry

from ml_backend.label_studio.converters.prompts import RegionPrompt
from ml_backend.label_studio.labeling_config import ControlTag
from ml_backend.label_studio.schemas import Region, ResultItem
from ml_backend.structures.prompts import PromptSequence


@dataclass(frozen=True)
class Target:
    """A finished polygon that prompts may correct."""

    region: Region
    shape: Geometry
    """In image pixels."""
    is_tentative: bool = False
    """Whether the first prompt starts a new object instead, if the model predicts a separate object there."""
    rejection_reason: str | None = None
    """Why the polygon cannot be replaced safely. None if it can."""


@dataclass(frozen=True)
class ObjectRequest:
    """The prompts of one object, oldest first."""

    interaction_id: str
    """Constant over all requests for this object, until it is accepted or rejected."""
    region_prompts: tuple[RegionPrompt, ...]
    label: str | None
    label_control: ControlTag | None
    target: Target | None = None

    @property
    def prompts(self) -> PromptSequence:
        return tuple(region_prompt.prompt for region_prompt in self.region_prompts)


class EditorClient(Protocol):
    """The steps that differ between the editor script and an editor that sends its prompts as regions."""

    @property
    def image_region(self) -> Region:
        """A prompt region whose `to_name`, `item_index` and original size identify the image."""

    def parse_objects(self, size: tuple[int, int]) -> list[ObjectRequest]:
        """Group the prompts by object. Only the last object can have 1 to 3 extreme clicks."""

    def select_targets(self, objects: list[ObjectRequest], size: tuple[int, int]) -> list[ObjectRequest]:
        """Return `objects` with their `target` set, and with any prompts that the request itself lacked."""

    def format_result(self, request: ObjectRequest, result_items: list[ResultItem]) -> list[ResultItem]:
        """Return what the client needs to apply the predicted `result_items`."""
