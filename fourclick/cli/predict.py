"""The `segment` and `preannotate` commands, which run inference without an editor."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fourclick.cli.datasets import FormatName
from fourclick.cli.options import LabelStudioUrlOption, ModelOption, ProjectOption
from fourclick.import_guard import check_training_package


def segment_command(
    image_path: Annotated[Path, Argument(metavar="IMAGE", help="An image file.")],
    extreme: Annotated[
        list[str] | None, Option("--extreme", metavar="X,Y", help="An extreme point. Pass it four times.")
    ] = None,
    contour: Annotated[
        list[str] | None, Option("--contour", metavar="X,Y", help="A point on the object's boundary.")
    ] = None,
    positive: Annotated[
        list[str] | None, Option("--positive", metavar="X,Y", help="A point inside the object.")
    ] = None,
    negative: Annotated[
        list[str] | None, Option("--negative", metavar="X,Y", help="A point outside the object.")
    ] = None,
    box: Annotated[
        str | None, Option("--box", metavar="LEFT,TOP,RIGHT,BOTTOM", help="The object's bounding box.")
    ] = None,
    find_similar: Annotated[
        bool, Option("--similar", help="Also find similar objects, and print a FeatureCollection, the example first.")
    ] = False,
    score_threshold: Annotated[
        float | None,
        Option("--threshold", min=0, max=1, metavar="P", help="The minimum score with --similar. Default: 0.5."),
    ] = None,
    overlay_path: Annotated[
        Path | None, Option("--overlay", metavar="FILE", help="Also save the image with the polygons drawn on it.")
    ] = None,
    model_directory: ModelOption = None,
) -> None:
    """Segment one object and print it as GeoJSON. Coordinates are in pixels."""
    from shapely import GeometryCollection

    from fourclick.api import Segmenter
    from ml_backend.formats.visualization import save_overlay
    from ml_backend.structures.prompts import Click, ClickType

    if score_threshold is not None and not find_similar:
        raise typer.BadParameter("--threshold requires --similar.")
    points_by_type = {
        click_type: [_parse_coordinates(value, 2, f"--{click_type.name.lower()}") for value in values or []]
        for click_type, values in zip(ClickType, (extreme, contour, positive, negative), strict=True)
    }
    box_coordinates = _parse_coordinates(box, 4, "--box") if box else None
    segmenter = Segmenter(model_directory)
    outline = segmenter.segment(
        image_path,
        extreme=points_by_type[ClickType.EXTREME],
        contour=points_by_type[ClickType.CONTOUR],
        positive=points_by_type[ClickType.POSITIVE],
        negative=points_by_type[ClickType.NEGATIVE],
        box=box_coordinates,
    )
    similar_outlines = segmenter.find_similar(image_path, [outline], threshold=score_threshold) if find_similar else []
    if overlay_path:
        clicks = tuple(Click(click_type, x, y) for click_type, points in points_by_type.items() for x, y in points)
        shapes = GeometryCollection([item.shape for item in (outline, *similar_outlines)])
        save_overlay(overlay_path, image_path, shapes, clicks)
    document = outline.geojson()
    if find_similar:
        document["properties"]["example"] = True
        document = {"type": "FeatureCollection", "features": [document, *(item.geojson() for item in similar_outlines)]}
    print(json.dumps(document))


def preannotate_command(
    image_directory: Annotated[Path | None, Argument(metavar="DIRECTORY", help="A directory of images.")] = None,
    project_id: ProjectOption = None,
    output_path: Annotated[
        Path | None, Option("--out", metavar="PATH", help="The COCO file to write, or with --format a directory.")
    ] = None,
    format_name: Annotated[
        FormatName | None, Option("--format", help="Write DIRECTORY's images and polygons as a dataset.")
    ] = None,
    overlay_directory: Annotated[
        Path | None, Option("--overlay", metavar="DIR", help="Also draw the polygons on copies of DIRECTORY's images.")
    ] = None,
    model_directory: Annotated[
        Path | None,
        Option(
            "--model",
            metavar="DIR",
            help="A model directory. Default: the project's active version, or the base model.",
        ),
    ] = None,
    score_threshold: Annotated[
        float | None,
        Option("--threshold", min=0, max=1, metavar="P", help="The minimum detection score. Default: the detector's."),
    ] = None,
    class_list: Annotated[
        str | None,
        Option("--classes", metavar="A,B", help="The classes to detect in DIRECTORY. Default: all of the detector's."),
    ] = None,
    as_annotations: Annotated[
        bool, Option("--as-annotations", help="Also add the results to the project as new annotations.")
    ] = False,
    ray_address: Annotated[
        str | None, Option("--ray-address", metavar="HOST:PORT", help="Run on this Ray cluster.")
    ] = None,
    label_studio_url: LabelStudioUrlOption = None,
) -> None:
    """Detect and segment objects in an image directory or a project."""
    from fourclick.model_selection import select_model
    from fourclick.preannotate import preannotate_directory, preannotate_project
    from ml_backend.preannotation.executor import WorkerConfig
    from ml_backend.projects.store import ProjectStore
    from ml_backend.settings import read_settings
    from ml_backend.utils.progress import show_progress_bars

    settings = read_settings(label_studio_url=label_studio_url)
    if score_threshold is None and project_id:
        score_threshold = ProjectStore(settings.store_directory, project_id).read_record().options.threshold
    model = select_model(settings, model_directory, project_id)
    worker_config = WorkerConfig.from_settings(settings, model, score_threshold)
    with show_progress_bars() as report_progress:
        if image_directory and output_path and not (project_id or as_annotations):

            def preannotate(coco_path: Path) -> str:
                return preannotate_directory(
                    settings, image_directory, coco_path, worker_config, class_list, ray_address, report_progress
                )

            if format_name or overlay_directory:
                check_training_package()
                from fourclick.preannotation_outputs import write_preannotation_outputs

                summary = write_preannotation_outputs(
                    settings, preannotate, image_directory, output_path, format_name, overlay_directory, report_progress
                )
            else:
                summary = preannotate(output_path)
        elif project_id and not (image_directory or class_list or format_name or overlay_directory):
            summary = preannotate_project(
                settings, project_id, output_path, worker_config, as_annotations, ray_address, report_progress
            )
        else:
            raise typer.BadParameter(
                "Pass either DIRECTORY with --out, or --project. --classes, --format and --overlay require DIRECTORY, "
                "and --as-annotations requires --project."
            )
    print(summary)


def _parse_coordinates(value: str, expected_count: int, flag: str) -> list[float]:
    try:
        coordinates = [float(token) for token in value.split(",")]
    except ValueError:
        coordinates = []
    if len(coordinates) != expected_count:
        raise typer.BadParameter(f"expected {expected_count} comma-separated numbers, got {value!r}.", param_hint=flag)
    return coordinates
