"""The regions on the annotator's canvas, for requests that do not state them.

The stock editor reports edits only through its draft, which it saves up to 5 s after a change. A draft that contains
the request's newest prompt also contains every earlier edit. Only such a draft is a safe base for a correction.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from ml_backend.errors import FourclickError
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.schemas import Region, ResultItem, ResultSet, Task
from ml_backend.settings import Settings
from ml_backend.utils.rate_limit import INTERACTIVE_RETRY_SECONDS

DRAFT_TIMEOUT_SECONDS = 10.0
_POLL_INTERVAL_SECONDS = 0.25
_DRAFT_LIST = TypeAdapter(list[ResultSet])
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EditorSnapshot:
    result_items: list[ResultItem]
    is_current: bool
    """Whether `result_items` include every change made before the request's newest prompt."""


def read_snapshot(task: Task, prompt_regions: list[Region]) -> EditorSnapshot:
    """Return the annotator's draft as sent with the request. It is empty if the draft is missing or ambiguous."""
    drafts = task.drafts or []
    if snapshot := _find_current_snapshot(drafts, prompt_regions[-1]):
        return snapshot
    prompt_ids = {region.id for region in prompt_regions if region.id}
    drafts = [draft for draft in drafts if any(str(item.get("id")) in prompt_ids for item in draft.result)] or drafts
    return EditorSnapshot(drafts[0].result if len(drafts) == 1 else [], is_current=False)


def wait_for_snapshot(
    settings: Settings, task: Task, newest_prompt: Region, should_cancel: Callable[[], bool]
) -> EditorSnapshot | None:
    """Poll the task's drafts until one contains `newest_prompt`.

    Returns:
        None after DRAFT_TIMEOUT_SECONDS, on cancellation, or if Label Studio's API is unavailable.
    """
    if task.id is None or newest_prompt.id is None:
        return None
    deadline = time.monotonic() + DRAFT_TIMEOUT_SECONDS
    try:
        client = LabelStudioClient(settings, DRAFT_TIMEOUT_SECONDS, retry_seconds=INTERACTIVE_RETRY_SECONDS)
        while time.monotonic() < deadline and not should_cancel():
            drafts = _DRAFT_LIST.validate_python(client.request_json("GET", f"api/tasks/{task.id}/drafts"))
            if snapshot := _find_current_snapshot(drafts, newest_prompt):
                return snapshot
            time.sleep(_POLL_INTERVAL_SECONDS)
    except FourclickError as error:
        logger.warning("Cannot read the drafts of task %s. %s", task.id, error)
    except ValidationError:
        logger.warning("Cannot read the drafts of task %s: the response is not a list of drafts.", task.id)
    return None


def _find_current_snapshot(drafts: Iterable[ResultSet], newest_prompt: Region) -> EditorSnapshot | None:
    # Dragging a click sends a request with the same id, so the position must match as well.
    position = (newest_prompt.value.x, newest_prompt.value.y)
    for draft in drafts:
        values = (item.get("value") for item in draft.result if newest_prompt.id and item.get("id") == newest_prompt.id)
        if any(isinstance(value, dict) and (value.get("x"), value.get("y")) == position for value in values):
            return EditorSnapshot(draft.result, is_current=True)
    return None
