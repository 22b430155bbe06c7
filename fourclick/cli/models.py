"""The `models` commands. They read and write MODEL_DIR directly, so they need no running backend."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from ml_backend.projects.store import ProjectStore

app = typer.Typer(
    help="List a project's model versions, and select the active one.", no_args_is_help=True, rich_markup_mode=None
)
ProjectIdOption = Annotated[
    int | None,
    Option("--project", min=1, metavar="ID", help="Label Studio project id. Required if several have versions."),
]


def _find_projects(project_id: int | None) -> "list[ProjectStore]":
    """Return the project with this id, or all projects if `project_id` is None."""
    from ml_backend.errors import InputError
    from ml_backend.projects.store import list_projects
    from ml_backend.settings import read_settings

    store_directory = read_settings().store_directory
    projects = [project for project in list_projects(store_directory) if project_id in (None, project.id)]
    if project_id and not projects:
        raise InputError(f"{store_directory} (MODEL_DIR) has no project {project_id}.")
    return projects


def _select_project(project_id: int | None) -> "ProjectStore":
    """Return the project with this id, or the only project with versions if `project_id` is None."""
    projects = [project for project in _find_projects(project_id) if project_id or project.list_versions()]
    if len(projects) != 1:
        raise typer.BadParameter(f"{len(projects)} projects in MODEL_DIR have versions. Select one with --project.")
    return projects[0]


def _print_versions(project: "ProjectStore") -> None:
    from ml_backend.errors import WeightsError
    from ml_backend.projects.schemas import BASE_VERSION
    from ml_backend.server.status_page.formatting import format_count

    record = project.read_record()
    runs_by_version = {run.version: run for run in record.runs}
    updates_by_version = {update.version: update for update in record.detector_updates}
    print(f"Project {project.id} {record.title!r}")
    for version in (BASE_VERSION, *project.list_versions()):
        run = runs_by_version.get(version)
        if version == record.active_version:
            state = "active"
        else:
            state = "rejected" if run and not run.was_promoted else "previous"
        details = [f"{result.component_name}: {result.reason}" for result in run.gate_results] if run else []
        if update := updates_by_version.get(version):
            details.append("Detector update.")
        if version != BASE_VERSION:
            try:
                project.load_version(version)
            except WeightsError as error:
                state, details = "corrupt", [str(error)]
        origin = update or run
        description = f"  {origin.time:%Y-%m-%d %H:%M} UTC, {format_count(origin.task_count, 'task')}" if origin else ""
        print(f"  {version:28} {state:8}{description}".rstrip(), *details, sep="\n      ")
    _print_pause_notice(project)


def _print_pause_notice(project: "ProjectStore") -> None:
    if project.read_record().is_detector_pinned:
        print(f"Detector updates are paused until `fourclick models resume --project {project.id}`.")


@app.command("list")
def list_command(project_id: ProjectIdOption = None) -> None:
    """Show each version with its state and gate results."""
    projects = _find_projects(project_id)
    if not projects:
        print("MODEL_DIR has no projects.")
    for project in projects:
        _print_versions(project)


@app.command("promote")
def promote_command(
    version: Annotated[str, Argument(help="A version from `models list`, or `base`.")],
    project_id: ProjectIdOption = None,
) -> None:
    """Make a version active, regardless of its gate results."""
    project = _select_project(project_id)
    project.promote_version(version)
    print(f"{version} is now active in project {project.id}.")
    _print_pause_notice(project)


@app.command("rollback")
def rollback_command(project_id: ProjectIdOption = None) -> None:
    """Reactivate the previously active version."""
    project = _select_project(project_id)
    print(f"{project.roll_back()} is now active in project {project.id}.")
    _print_pause_notice(project)


@app.command("import")
def import_command(
    model_directory: Annotated[Path, Argument(metavar="DIR", help="A model directory written by `train`.")],
    project_id: Annotated[int, Option("--project", min=1, metavar="ID", help="Label Studio project id.")],
) -> None:
    """Copy a model into a project's versions and make it active, without the gate."""
    from fourclick.model_import import import_model
    from ml_backend.projects.store import ProjectStore
    from ml_backend.settings import read_settings

    project = ProjectStore(read_settings().store_directory, project_id)
    version = import_model(project, model_directory)
    print(f"{version} is now active in project {project.id} of {project.store_directory} (MODEL_DIR).")
    _print_pause_notice(project)


@app.command("resume")
def resume_command(project_id: ProjectIdOption = None) -> None:
    """Resume the detector updates that `promote` or `rollback` paused."""
    project = _select_project(project_id)
    project.resume_detector_updates()
    print(f"Detector updates are on in project {project.id}.")
