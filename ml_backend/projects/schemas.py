"""Schema of `project.json`. Field aliases are the stored keys."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from ml_backend.utils.serialization import alias_fields

FORMAT_VERSION = 1
BASE_VERSION = "base"
"""Version name of the model that serves projects without a trained version."""


def split_version(version: str) -> tuple[str, str]:
    """Return the hashes of the segmenter and of the detector in a version name. A missing hash is empty."""
    _, segmenter_hash, detector_hash, *_ = *version.split("-"), "", ""
    return segmenter_hash, detector_hash


def _get_current_time() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


class ProjectOptions(BaseModel):
    """Per-project options, which Label Studio stores as the backend's extra params. None selects the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    train_every: int | None = Field(default=None, ge=0)
    group_field: str | None = None
    preannotate: bool = False
    active_learning: bool = False
    threshold: float | None = Field(default=None, ge=0, le=1)

    @property
    def learns_continuously(self) -> bool:
        return self.preannotate or self.active_learning


class GateResult(BaseModel):
    """Comparison of one candidate component with the active version on the hold-out.

    The segmenter's scores are the IoU from four clicks. Only fourclick 0.3 stored results for the detector, whose
    scores are the fraction of clicks saved.
    """

    model_config = alias_fields(component="part", active_score="live", candidate_score="candidate")

    component: Literal["model", "detector"]
    passed: bool = False
    reason: str
    active_score: float | None = None
    candidate_score: float | None = None

    @property
    def component_name(self) -> str:
        return "Segmenter" if self.component == "model" else "Detector"


class TrainingRun(BaseModel):
    model_config = alias_fields(task_count="tasks", input_fingerprint="inputs", gate_results="verdicts")

    time: datetime = Field(default_factory=_get_current_time)
    task_count: int
    """Number of finished tasks in the export."""
    input_fingerprint: str = ""
    """Identifies the labels, and the segmenter that was active after the run."""
    version: str | None = None
    gate_results: list[GateResult] = []

    @property
    def was_promoted(self) -> bool:
        return any(result.passed for result in self.gate_results)

    @property
    def summary(self) -> str:
        lines = [
            f"{result.component_name} {'passed' if result.passed else 'rejected'}. {result.reason}"
            for result in self.gate_results
        ]
        state = "is now active" if self.was_promoted else "is stored, but not active"
        return "\n".join([*lines, f"{self.version} {state}." if self.version else "There is no new segmenter."])


class DetectorUpdate(BaseModel):
    """A stored version that continuous learning created."""

    version: str
    time: datetime = Field(default_factory=_get_current_time)
    task_count: int
    """Number of finished tasks in the project."""


class RefreshState(BaseModel):
    """State of the project when automatic pre-annotation was last enqueued."""

    model_config = alias_fields(newest_task_id="newest_task", finished_task_count="finished")

    version: str
    classes: list[str]
    newest_task_id: int
    finished_task_count: int
    active_learning: bool


class ProjectRecord(BaseModel):
    model_config = alias_fields(created_at="created", consumed_task_count="counted", refresh_state="refreshed")

    format: int = FORMAT_VERSION
    title: str = ""
    created_at: str = ""
    """Distinguishes the project from one with the same id in another Label Studio database."""
    options: ProjectOptions = ProjectOptions()
    history: list[Annotated[str, Field(pattern=r"^[\w-]+$")]] = Field(default=[BASE_VERSION], min_length=1)
    """Versions in order of promotion. The last one is active."""
    runs: list[TrainingRun] = []
    consumed_task_count: int = 0
    """Number of finished tasks that no longer count toward `train_every`."""
    refresh_state: RefreshState | None = None
    detector_updates: list[DetectorUpdate] = []
    """Oldest first."""
    is_detector_pinned: bool = False
    """Set when `promote` or `rollback` changes the detector. It pauses detector updates."""

    @property
    def active_version(self) -> str:
        return self.history[-1]

    @property
    def is_update_active(self) -> bool:
        return any(update.version == self.active_version for update in self.detector_updates)

    def to_json(self) -> str:
        """Serialize the record. The keys of detector updates are omitted until they are used."""
        unused_fields = {name for name in ("detector_updates", "is_detector_pinned") if not getattr(self, name)}
        return self.model_dump_json(indent=1, exclude=unused_fields)
