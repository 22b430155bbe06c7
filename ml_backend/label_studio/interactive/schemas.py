"""The body of a /predict request, with the context of an interactive request."""

from typing import Literal

from pydantic import Field

from ml_backend.label_studio.schemas import MAX_REGIONS, FailFastList, ProjectRequest, Region, ResultItems, Schema, Task
from ml_backend.structures.prompts import MAX_PROMPTS

_MAX_SEARCH_ID_LENGTH = 64


class ScriptPrompt(Region):
    """A keypoint, rectangle or brush region, with the type of its click or stroke."""

    type: Literal["keypoint", "rectangle", "brush"]
    prompt_type: Literal["extreme", "contour", "positive", "negative"] = "positive"


class ScriptInteraction(Schema):
    """The prompts of one object, as the editor script sends them."""

    id: str
    prompts: FailFastList[ScriptPrompt] = Field(min_length=1, max_length=MAX_PROMPTS)
    label: str | None = None
    target: ResultItems = Field(default_factory=list)
    """The current result items of the polygon to correct. Empty for a new object."""
    is_target_tentative: bool = False


class ScriptShape(Region):
    """A polygon, with its role in `SimilarQuery`."""

    type: Literal["polygon"]
    role: Literal["example", "negative", "rejected", "existing"]


class ScriptSearch(Schema):
    """A search for similar objects. The script repeats the request until the response has a result."""

    id: str = Field(max_length=_MAX_SEARCH_ID_LENGTH)
    label: str | None = None
    shapes: FailFastList[ScriptShape] = Field(min_length=1, max_length=MAX_REGIONS)
    """Oldest first. The first one identifies the image."""


class EditorState(Schema):
    """`context.fourclick`. The editor script sends one of the first three fields, and its first release the others."""

    interaction: ScriptInteraction | None = None
    search: ScriptSearch | None = None
    cancelled_search_id: str | None = None
    result: ResultItems = Field(default_factory=list)
    """The current prompt regions and polygons."""
    selected: str | None = None
    """The id of the polygon that was selected at the first click."""
    contour: FailFastList[str] = Field(default_factory=list)
    """The ids of the clicks that were made with Shift."""


class InteractiveContext(Schema):
    result: ResultItems = Field(default_factory=list)
    fourclick: EditorState | None = None


class PredictParameters(Schema):
    context: InteractiveContext | None = None


class PredictRequest(ProjectRequest):
    tasks: FailFastList[Task]
    label_config: str | None = None
    params: PredictParameters | None = None
