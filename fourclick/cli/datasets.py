"""The `export`, `convert` and `import` commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fourclick.cli.options import DATASET_ARGUMENT, ImagesOption, LabelStudioUrlOption, ModelOption, ProjectOption


class FormatName(StrEnum):
    COCO = "coco"
    YOLO = "yolo"
    MASKS = "masks"


def export_command(
    project_id: Annotated[int, Option("--project", min=1, metavar="ID", help="The Label Studio project.")],
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The output directory. An earlier export in it is updated.")
    ],
    format_name: Annotated[
        FormatName | None,
        Option("--format", help="A layout for other tools. Default: one COCO file for all splits."),
    ] = None,
    group_field: Annotated[
        str | None,
        Option("--group-field", metavar="NAME", help="A task data field. Tasks with equal values share a split."),
    ] = None,
    label_studio_url: LabelStudioUrlOption = None,
) -> None:
    """Export a project's finished tasks as a dataset."""
    from fourclick.dataset_conversion import export_project_as
    from ml_backend.errors import InputError
    from ml_backend.label_studio.client.session import LabelStudioClient
    from ml_backend.label_studio.client.tasks import fetch_project
    from ml_backend.settings import read_settings
    from ml_backend.utils.progress import show_progress_bars
    from training.datasets.project_export import export_project
    from training.datasets.writers import get_format
    from training.datasets.writers.output_directory import has_manifest

    if format_name is None and has_manifest(output_directory):
        raise InputError(f"{output_directory} was written with --format. Pass --format, or choose another directory.")
    settings = read_settings(label_studio_url=label_studio_url)
    project_info = fetch_project(LabelStudioClient(settings), project_id)
    with show_progress_bars() as report_progress:
        if format_name:
            written = export_project_as(
                settings, project_info, output_directory, get_format(format_name), group_field, report_progress
            )
            message = _format_counts(output_directory, written.instance_count, written.image_count)
        else:
            summary = export_project(settings, project_info, output_directory, group_field, report_progress)
            message = _format_counts(output_directory, summary.instance_count, summary.image_count)
            message += f" {summary.changed_task_count} of {summary.task_count} tasks were new or changed."
    print(message)


def convert_command(
    dataset_path: Annotated[Path, DATASET_ARGUMENT],
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The output directory. An earlier output in it is replaced.")
    ],
    format_name: Annotated[FormatName, Option("--format", help="The output format.")] = FormatName.COCO,
    boxes_to_polygons: Annotated[
        bool, Option("--boxes-to-polygons", help="Segment every object that has only a box.")
    ] = False,
    model_directory: ModelOption = None,
    images_directory: ImagesOption = None,
) -> None:
    """Convert a dataset to another format, or its boxes to polygons."""
    from fourclick.dataset_conversion import convert_dataset
    from ml_backend.settings import read_settings
    from ml_backend.utils.progress import show_progress_bars
    from training.datasets import read_dataset
    from training.datasets.writers import get_format

    if model_directory and not boxes_to_polygons:
        raise typer.BadParameter("--model needs --boxes-to-polygons.")
    with show_progress_bars() as report_progress:
        report_progress("Reading the dataset", 0)
        summary = convert_dataset(
            read_settings(),
            read_dataset(dataset_path, images_directory, require_masks=False),
            output_directory,
            get_format(format_name),
            report_progress,
            boxes_to_polygons=boxes_to_polygons,
            model_directory=model_directory,
        )
    print(_format_counts(output_directory, summary.instance_count, summary.image_count))


def import_command(
    dataset_path: Annotated[Path, DATASET_ARGUMENT],
    project_id: ProjectOption = None,
    title: Annotated[
        str | None, Option("--title", help="Create a project with this title and the dataset's classes.")
    ] = None,
    as_predictions: Annotated[
        bool, Option("--as-predictions", help="Import the labels as predictions to review, not as annotations.")
    ] = False,
    images_directory: ImagesOption = None,
    label_studio_url: LabelStudioUrlOption = None,
) -> None:
    """Upload a dataset's images and labels to Label Studio.

    Run the command again to resume: images that an earlier import added are skipped.
    """
    from fourclick.label_studio.dataset_import import DatasetImporter
    from ml_backend.settings import read_settings
    from ml_backend.utils.progress import show_progress_bars
    from training.datasets import read_dataset

    if (title is None) == (project_id is None):
        raise typer.BadParameter("Pass exactly one of --project (an existing project) and --title (a new one).")
    settings = read_settings(label_studio_url=label_studio_url)
    with show_progress_bars() as report_progress:
        report_progress("Reading the dataset", 0)
        dataset = read_dataset(dataset_path, images_directory, require_masks=False)
        importer = DatasetImporter(settings, dataset, as_predictions)
        project_id = project_id or importer.get_or_create_project(str(title))
        summary = importer.import_tasks(project_id, report_progress)
    print(
        f"Project {project_id} got {summary.task_count} tasks with {summary.instance_count} objects. "
        f"{summary.existing_task_count} images were already imported."
    )
    if title:
        print(f"Run `fourclick connect --project {project_id}` to annotate it with the backend.")


def _format_counts(directory: Path, instance_count: int, image_count: int) -> str:
    return f"{directory} has {instance_count} objects in {image_count} images."
