"""Resolution of the `--model`, `--project` and `--classes` options to a model and its classes."""

import csv
import logging
from pathlib import Path

from ml_backend.errors import InputError
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, ModelBundle, load_model
from ml_backend.preannotation.detector_router import ClassAliases, assign_classes, get_default_classes
from ml_backend.projects.model_registry import load_active_model
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import Settings

logger = logging.getLogger(__name__)


def parse_class_names(class_list: str) -> list[str]:
    """Split `class_list` at commas and newlines. A name that contains a comma is quoted as in CSV."""
    rows = csv.reader(class_list.splitlines(), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def select_model(settings: Settings, model_directory: str | Path | None, project_id: int | None) -> ModelBundle:
    """Load the first that is given of: `model_directory`, the project's active version, the base model."""
    if model_directory is None and project_id is not None:
        return load_active_model(ProjectStore(settings.store_directory, project_id), settings.base_model_directory)
    return load_model(Path(model_directory or settings.base_model_directory or DEFAULT_MODEL_DIRECTORY))


def select_classes(model: ModelBundle, class_list: str | None) -> ClassAliases:
    """Return the classes of `class_list` that a detector supports, or the model's default classes if it is None."""
    classes = get_default_classes(model) if class_list is None else dict.fromkeys(parse_class_names(class_list), ())
    assignment = assign_classes(model, classes)
    if not assignment.supported_classes:
        raise InputError(assignment.format_warning() or f"classes must name at least one class, got {class_list!r}.")
    return filter_supported_classes(model, classes)


def filter_supported_classes(model: ModelBundle, classes: ClassAliases) -> ClassAliases:
    """Drop the classes that no detector supports, and log a warning that lists them."""
    assignment = assign_classes(model, classes)
    if warning := assignment.format_warning():
        logger.warning("%s", warning)
    return {name: aliases for name, aliases in classes.items() if name in assignment.supported_classes}
