"""The labels that a project's detector is fitted to, cached in `detector/examples.json` of the project's directory.

The file contains no image and no image URL, since a URL may contain secrets.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ml_backend.preannotation.few_shot.labels import LabeledImage, LabeledObject
from ml_backend.projects.store import ProjectStore
from ml_backend.structures.boxes import Box
from ml_backend.structures.image import InputImage
from ml_backend.utils.files import write_atomic


class ExampleImage(BaseModel):
    """One annotated image of a task. Boxes and masks are in image pixels."""

    sha256: str
    """The hash of the image file."""
    index: int
    """The index into the result of `list_task_images`."""
    objects: list[LabeledObject]
    negatives: list[Box]
    is_exhaustive: bool

    def to_labeled_image(self, load_image: Callable[[], InputImage]) -> LabeledImage:
        return LabeledImage(self.sha256, load_image, self.objects, self.negatives, self.is_exhaustive)


class ExampleTask(BaseModel):
    updated_at: str | None
    """The task's `updated_at` when it was last fetched."""
    annotated_at: str = ""
    input_hash: str = ""
    """The hash of the task's data and annotation. `updated_at` also changes with drafts and predictions."""
    images: list[ExampleImage] = []
    """Empty if the task has no reviewed annotation, or if newer images have replaced its images."""
    has_failed: bool = False
    """Whether an image could not be read."""


class ExampleSet(BaseModel):
    format: Literal[1] = 1
    tasks: dict[int, ExampleTask] = {}
    backlog_task_ids: set[int] = set()
    """Older tasks that the search by class has found, and that are not in `tasks` yet."""
    searched_task_id: int = 0
    """The search has read the finished tasks up to this id."""

    def list_images(self) -> list[tuple[int, ExampleImage]]:
        """Return (task id, image) pairs, oldest annotation first."""
        task_ids = sorted(self.tasks, key=lambda task_id: (self.tasks[task_id].annotated_at, task_id))
        return [(task_id, image) for task_id in task_ids for image in self.tasks[task_id].images]


def read_examples(project: ProjectStore) -> ExampleSet:
    """A missing or invalid file gives an empty set, which updates refill from Label Studio."""
    try:
        return ExampleSet.model_validate_json(_get_path(project).read_bytes())
    except (FileNotFoundError, ValidationError):
        return ExampleSet()


def write_examples(project: ProjectStore, examples: ExampleSet) -> None:
    write_atomic(_get_path(project), examples.model_dump_json().encode())


def _get_path(project: ProjectStore) -> Path:
    return project.detector_directory / "examples.json"
