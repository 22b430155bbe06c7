"""The detector gate's running estimates, stored in `detector/gate.json` of the project's directory."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from ml_backend.projects.store import ProjectStore
from ml_backend.utils.files import write_atomic

CANDIDATE_THRESHOLDS = tuple(percent / 100 for percent in range(25, 95, 5))


class ClassEstimate(BaseModel):
    """The clicks that predictions of one class save. All click counts are exponentially weighted sums over images."""

    image_count: int = 0
    """The number of scored images with an object or a prediction of this class."""
    manual_clicks: float = 0
    """The clicks needed without predictions."""
    clicks_saved: float = 0
    """At the threshold that was in use when each image was scored. It is not biased by threshold selection."""
    clicks_saved_by_threshold: list[float] = Field(
        default=[0] * len(CANDIDATE_THRESHOLDS),
        min_length=len(CANDIDATE_THRESHOLDS),
        max_length=len(CANDIDATE_THRESHOLDS),
    )
    """One value for each of CANDIDATE_THRESHOLDS."""

    @property
    def saved_fraction(self) -> float | None:
        """Negative if predictions cost clicks. None if the class has had no recent object."""
        return min(self.clicks_saved / self.manual_clicks, 1) if self.manual_clicks >= 1 else None


class GateState(BaseModel):
    format: Literal[1] = 1
    estimates: dict[str, ClassEstimate] = {}


def read_gate_state(project: ProjectStore) -> GateState:
    """A missing or invalid file gives an empty state, which the next scored images replace."""
    try:
        return GateState.model_validate_json(_get_path(project).read_bytes())
    except (FileNotFoundError, ValidationError):
        return GateState()


def write_gate_state(project: ProjectStore, state: GateState) -> None:
    project.detector_directory.mkdir(parents=True, exist_ok=True)
    write_atomic(_get_path(project), state.model_dump_json().encode())


def _get_path(project: ProjectStore) -> Path:
    return project.detector_directory / "gate.json"
