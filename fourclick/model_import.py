"""Implementation of `fourclick models import`."""

import shutil
import tempfile
from pathlib import Path
from typing import get_args

from ml_backend.errors import WeightsError
from ml_backend.modeling.checkpoint import Component, copy_component, load_model
from ml_backend.projects.store import ProjectStore


def import_model(project: ProjectStore, model_directory: Path) -> str:
    """Copy a model into the project's versions, make it active without the gate, and return its version.

    Raises:
        WeightsError: `model_directory` is not a valid model directory. The project is unchanged.
    """
    version = load_model(model_directory).version
    version_directory = project.get_version_directory(version)
    with project.edit_record():
        try:
            project.load_version(version)
        except WeightsError:
            with tempfile.TemporaryDirectory(dir=project.directory) as temporary_directory:
                staging_directory = Path(temporary_directory, version)
                for component in get_args(Component):
                    copy_component(model_directory, staging_directory, component)
                shutil.rmtree(version_directory, ignore_errors=True)  # a corrupt copy
                version_directory.parent.mkdir(exist_ok=True)
                staging_directory.rename(version_directory)
    project.promote_version(version)
    return version
