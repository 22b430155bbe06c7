"""The fields of Label Studio's requests and API responses that fourclick reads.

Coordinates are percentages of the image's width and height.
"""

import difflib
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from ml_backend.errors import InputError, TooLargeError, format_validation_error
from ml_backend.projects.schemas import ProjectOptions

MAX_REGIONS = 20_000
UNCERTAINTY_SAMPLING = "Uncertainty sampling"
_MAX_ID_DIGITS = 18  # fits in a signed 64-bit integer
_MISSPELLING_SIMILARITY = 0.85
_JSON_ADAPTER = TypeAdapter[Any](Any)

ItemT = TypeVar("ItemT")
FailFastList = Annotated[list[ItemT], Field(fail_fast=True)]
"""A list whose validation stops at the first error. Reporting millions of invalid items would take gigabytes."""
ResultItem = dict[str, Any]
"""One element of a `result` list. A region has one item for each control that describes it, all with the same id."""
ResultItems = Annotated[FailFastList[ResultItem], BeforeValidator(lambda items: items or [])]
Percent = Annotated[float, Field(ge=-1e4, le=1e4)]


class Schema(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class BrushTouch(Schema):
    """One mouse drag of the brush (`type` "add") or the eraser."""

    type: str = "add"
    points: FailFastList[Percent] = Field(alias="relativePoints")
    width: float = Field(alias="relativeStrokeWidth", gt=0, le=1e4)


class RegionValue(Schema):
    x: Percent | None = None
    y: Percent | None = None
    width: Percent | None = None
    height: Percent | None = None
    rotation: float | None = None
    points: FailFastList[tuple[Percent, Percent]] = Field(default_factory=list)
    closed: bool | None = True
    touches: FailFastList[BrushTouch] = Field(default_factory=list)
    rle: FailFastList[int] | None = None
    labels: FailFastList[str] = Field(default_factory=list)
    keypointlabels: FailFastList[str] = Field(default_factory=list)
    rectanglelabels: FailFastList[str] = Field(default_factory=list)
    polygonlabels: FailFastList[str] = Field(default_factory=list)
    brushlabels: FailFastList[str] = Field(default_factory=list)

    @property
    def label(self) -> str | None:
        """The first label of the shape's own control, or else of a separate Labels control."""
        shape_labels = self.polygonlabels or self.brushlabels or self.keypointlabels or self.rectanglelabels
        return next(iter(shape_labels or self.labels), None)


class Region(Schema):
    """The result item that contains a region's geometry."""

    id: str | None = None
    type: str
    from_name: str = ""
    to_name: str = ""
    value: RegionValue
    item_index: int | None = None
    is_positive: bool | None = None
    """Set only on clicks of a smart tool, and only until the page is reloaded."""
    original_width: int | None = None
    original_height: int | None = None
    origin: str | None = None
    readonly: bool | None = None
    meta: dict[str, Any] | None = None
    parent_id: str | None = Field(None, alias="parentID")
    result_items: list[Any] = []
    """All result items with this region's id, unmodified."""

    @property
    def tool(self) -> str:
        return self.type.removesuffix("labels")

    def is_on_image(self, image_tag_name: str, item_index: int | None) -> bool:
        return self.to_name == image_tag_name and (self.item_index or 0) == (item_index or 0)


class ResultSet(Schema):
    """A draft, an annotation or a prediction."""

    id: Any = None
    result: ResultItems = []
    user: Any = None
    was_cancelled: bool | None = None
    last_action: str | None = None
    """Has the value "rejected" from a reviewer's rejection until the annotation is updated."""
    ground_truth: bool | None = None
    updated_at: str | None = None
    model_version: str | None = None
    score: float | None = None
    lead_time: float | None = None
    """Seconds that the annotator spent in the editor."""
    parent_prediction: int | None = None
    """The id of the prediction that an annotation was created from."""


class TaskRevision(Schema):
    """The fields that show whether a task has changed. Importing predictions does not change `updated_at`."""

    id: int | None = None
    updated_at: str | None = None
    total_predictions: int | None = None

    def matches(self, task: "Task") -> bool:
        return bool(self.updated_at) and all(getattr(task, name) == value for name, value in self)


class Task(TaskRevision):
    data: dict[str, Any]
    drafts: FailFastList[ResultSet] | None = None
    annotations: FailFastList[ResultSet] | None = None
    predictions: FailFastList[ResultSet] | None = None

    @property
    def completed_annotations(self) -> list[ResultSet]:
        """The annotations that were not skipped or rejected: ground truth first, then by descending `updated_at`."""
        completed = [
            annotation
            for annotation in self.annotations or []
            if not annotation.was_cancelled and annotation.last_action != "rejected"
        ]
        completed.sort(key=lambda annotation: (bool(annotation.ground_truth), annotation.updated_at or ""))
        return completed[::-1]


class ProjectInfo(Schema):
    id: int
    title: str | None = None
    label_config: str = "<View/>"
    created_at: str = ""
    organization: int | None = None
    sampling: str | None = None
    model_version: str | None = None
    """The version of the predictions that annotators see, or the title of the backend that provides them."""

    @property
    def uses_uncertainty_sampling(self) -> bool:
        return self.sampling == UNCERTAINTY_SAMPLING


def _parse_project_id(project: Any) -> int | None:
    """Extract the id from a project object, or from a string of the form "<id>.<creation timestamp>"."""
    digits = str(project.get("id") if isinstance(project, dict) else project).partition(".")[0]
    return int(digits) if digits.isdecimal() and len(digits) <= _MAX_ID_DIGITS else None


class ProjectRequest(Schema):
    project: Annotated[int | None, BeforeValidator(_parse_project_id)] = None


class SetupRequest(ProjectRequest):
    config: str | None = Field(None, alias="schema")
    extra_params: Any = None


class WebhookRequest(ProjectRequest):
    action: str | None = None


def group_by_region(result_items: list[ResultItem]) -> list[list[ResultItem]]:
    """Group result items by id. An item without an id forms its own group."""
    groups: dict[str, list[ResultItem]] = {}
    for index, item in enumerate(result_items):
        groups.setdefault(str(item.get("id") or f" {index}"), []).append(item)
    return list(groups.values())


def parse_regions(result_items: list[ResultItem], *tools: str) -> list[Region]:
    """Parse the regions drawn with `tools`, oldest first. The tool "polygon" also matches "polygonlabels"."""
    item_types = (*tools, *(f"{tool}labels" for tool in tools))
    region_count = sum(item.get("type") in item_types for item in result_items)
    if region_count > MAX_REGIONS:
        raise TooLargeError(f"A result may have at most {MAX_REGIONS:,} regions of one type, got {region_count:,}.")
    regions = []
    for group in group_by_region(result_items):
        shape_item = next((item for item in group if item.get("type") in item_types), None)
        if shape_item is not None:
            regions.append(_parse_region(shape_item, group))
    return regions


def _parse_region(shape_item: ResultItem, group: list[ResultItem]) -> Region:
    try:
        region = Region.model_validate(shape_item | {"result_items": group})
        if region.value.label is None:
            values = [RegionValue.model_validate(item.get("value")) for item in group if item.get("type") == "labels"]
            region.value.labels = [label for value in values for label in value.labels]
    except ValidationError as error:
        raise InputError(f"A {shape_item['type']} region is malformed. {format_validation_error(error)}.") from None
    return region


def parse_project_options(extra_params: Any) -> ProjectOptions:
    """Parse a backend's extra params: a JSON string if entered in Label Studio's form, or an object if set by API."""
    try:
        if isinstance(extra_params, str):
            extra_params = _JSON_ADAPTER.validate_json(extra_params.strip() or "{}")
        options = ProjectOptions.model_validate(extra_params or {})
    except ValidationError as error:
        raise InputError(f"The model's extra params are invalid. {format_validation_error(error)}.") from None
    # Unknown keys may belong to a previous backend and are ignored, unless they look like a misspelled option.
    for key in (extra_params or {}).keys() - ProjectOptions.model_fields.keys():
        if matches := difflib.get_close_matches(key.lower(), ProjectOptions.model_fields, 1, _MISSPELLING_SIMILARITY):
            raise InputError(f"The model's extra params have no option {key!r}. Write {matches[0]!r} instead.")
    return options
