"""Commands that integrate the backend with Label Studio and CVAT."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fourclick.cli.options import MAX_PORT, BackendUrlOption, LabelStudioUrlOption

_NUCLIO_FUNCTION_COUNT = 4


def connect_command(
    class_list: Annotated[
        str | None, Option("--classes", metavar="A,B", help="Create a project with these classes.")
    ] = None,
    title: Annotated[str, Option("--title", help="The new project's title.")] = "fourclick",
    project_id: Annotated[
        int | None, Option("--project", metavar="ID", help="Add the prompt tools to this existing project.")
    ] = None,
    label_studio_url: LabelStudioUrlOption = None,
    backend_url: BackendUrlOption = "http://127.0.0.1:9090",
    strokes: Annotated[
        bool,
        Option(
            "--strokes/--no-strokes",
            help="Add the Include/Exclude brush, which strokes need only in the stock editor.",
        ),
    ] = False,
    skip_confirmation: Annotated[
        bool, Option("--yes", "-y", help="Change the labeling config without confirmation.")
    ] = False,
    train_every: Annotated[
        int | None,
        Option("--train-every", min=0, metavar="N", help="Retrain after N newly finished tasks. 0 disables that."),
    ] = None,
    group_field: Annotated[
        str | None,
        Option(
            "--group-field",
            metavar="NAME",
            help="The task data field that identifies correlated images, such as the frames of one video.",
        ),
    ] = None,
    preannotate: Annotated[
        bool | None,
        Option(
            "--preannotate/--no-preannotate",
            help="Learn from each submit, and pre-annotate the next tasks. Default: for new projects only.",
            show_default=False,
        ),
    ] = None,
    active_learning: Annotated[
        bool | None,
        Option(
            "--active-learning/--no-active-learning",
            help="Pre-annotate, and serve first the tasks whose objects are least covered by labels.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Set up a Label Studio project and register the backend."""
    from fourclick.label_studio.connect import Connector
    from ml_backend.settings import read_settings

    def confirm_change(config_diff: str) -> None:
        print(config_diff)
        if not skip_confirmation:
            typer.confirm("Apply this change to the labeling config?", abort=True)

    if (class_list is None) == (project_id is None):
        raise typer.BadParameter("Pass exactly one of --classes (a new project) and --project (an existing one).")
    connector = Connector(read_settings(label_studio_url=label_studio_url), backend_url)
    if project_id is None:
        project_id = connector.create_project(title, str(class_list), strokes)
        preannotate = preannotate is not False
    else:
        connector.add_tools(project_id, strokes, confirm_change)
    connector.register_backend(
        project_id,
        train_every=train_every,
        group_field=group_field,
        preannotate=preannotate,
        active_learning=active_learning,
    )
    print(f"Project {project_id} is connected: {connector.client.build_url(f'projects/{project_id}/data')}")


def doctor_command(
    project_id: Annotated[
        int | None, Option("--project", metavar="ID", help="Default: the newest project that has a backend.")
    ] = None,
    label_studio_url: LabelStudioUrlOption = None,
) -> None:
    """Check the Label Studio setup and suggest fixes."""
    from fourclick.label_studio.diagnostics import run_diagnostics
    from ml_backend.settings import read_settings

    if not run_diagnostics(read_settings(label_studio_url=label_studio_url), project_id):
        raise typer.Exit(1)


def cvat_command(
    output_directory: Annotated[Path, Option("--out", metavar="DIR", help="The output directory.")] = Path(
        "fourclick-cvat"
    ),
    backend_url: BackendUrlOption = "http://172.17.0.1:9090",
    project_id: Annotated[
        int | None, Option("--project", min=1, metavar="ID", help="Use this project's classes and active version.")
    ] = None,
    class_list: Annotated[
        str | None, Option("--classes", metavar="A,B", help="The classes to detect. Default: all of the detector's.")
    ] = None,
    model_directory: Annotated[
        Path | None, Option("--model", metavar="DIR", help="Read the classes from this `serve --model` directory.")
    ] = None,
    first_port: Annotated[
        int,
        Option(
            "--port",
            min=1,
            max=MAX_PORT - _NUCLIO_FUNCTION_COUNT + 1,
            help="The first of the functions' four consecutive ports.",
        ),
    ] = 32910,
) -> None:
    """Write Nuclio functions for CVAT's Community edition."""
    from fourclick.cvat.nuclio import write_functions
    from fourclick.label_studio.connect import fetch_project_classes, validate_backend_url
    from fourclick.model_selection import select_classes, select_model
    from ml_backend.settings import read_settings

    settings = read_settings()
    model = select_model(settings, model_directory, project_id)
    if project_id is not None and class_list is None and settings.label_studio_url:
        classes = fetch_project_classes(settings, project_id, model)
    else:
        classes = select_classes(model, class_list)
    deploy_commands = write_functions(
        output_directory, settings, validate_backend_url(backend_url), project_id, classes, first_port
    )
    print("Deploy them with the backend's BASIC_AUTH_USER and BASIC_AUTH_PASS set:", *deploy_commands, sep="\n")


def adapter_command() -> None:
    """Print the adapter class for a label-studio-ml backend."""
    adapter_path = Path(__file__).parents[1] / "label_studio" / "adapter.py"
    print(adapter_path.read_text(encoding="utf-8"), end="")
