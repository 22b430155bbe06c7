"""The `train` and `evaluate` commands."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from fourclick.cli.options import (
    DATASET_ARGUMENT,
    START_TIME,
    ImagesOption,
    LabelStudioUrlOption,
    ModelOption,
    ProjectOption,
)

_DATA_GROUP = "Data and output"
_SCHEDULE_GROUP = "Duration and resources"
_MODEL_GROUP = "Model and augmentation"
_BASELINE_GROUP = "Baseline models"


def _create_option(group: str, flag: str, help_text: str, **settings: Any) -> Any:
    return Option(flag, help=help_text, rich_help_panel=group, **settings)


def train_command(
    dataset: Annotated[Path | None, DATASET_ARGUMENT] = None,
    output_directory: Annotated[
        Path | None,
        _create_option(_DATA_GROUP, "--out", "The model directory. An interrupted run in it resumes.", metavar="DIR"),
    ] = None,
    project_id: Annotated[
        int | None,
        _create_option(_DATA_GROUP, "--project", "A Label Studio project, in place of DATASET.", min=1, metavar="ID"),
    ] = None,
    label_studio_url: Annotated[
        str | None,
        _create_option(_DATA_GROUP, "--url", "Label Studio's URL. Default: LABEL_STUDIO_URL.", metavar="URL"),
    ] = None,
    images_directory: Annotated[
        Path | None,
        _create_option(_DATA_GROUP, "--images", "The image directory, if not beside the annotations.", metavar="DIR"),
    ] = None,
    time_limit_minutes: Annotated[
        float | None, _create_option(_SCHEDULE_GROUP, "--minutes", "Time limit of the whole command.", min=0.1)
    ] = None,
    max_steps: Annotated[
        int | None,
        _create_option(
            _SCHEDULE_GROUP, "--steps", "Default: 3 per object and at least 500, or as --minutes allows.", min=1
        ),
    ] = None,
    cache_gb: Annotated[
        float, _create_option(_SCHEDULE_GROUP, "--cache-gb", "Disk space for encoder features, in GB.", min=0.1)
    ] = 6.0,
    seed: Annotated[int, _create_option(_SCHEDULE_GROUP, "--seed", "The random seed.", min=0)] = 0,
    model_directory: Annotated[
        Path | None,
        _create_option(_MODEL_GROUP, "--model", "The model to fine-tune, instead of the default.", metavar="DIR"),
    ] = None,
    from_sam: Annotated[
        bool, _create_option(_MODEL_GROUP, "--from-sam", "Initialize from SAM 2.1's mask decoder.")
    ] = False,
    with_detector: Annotated[
        bool, _create_option(_MODEL_GROUP, "--detector", "Also train a detector, for pre-annotation.")
    ] = False,
    detector_only: Annotated[
        bool, _create_option(_MODEL_GROUP, "--detector-only", "Train a detector, and keep the click model as it is.")
    ] = False,
    relabel_image_count: Annotated[
        int,
        _create_option(_MODEL_GROUP, "--relabel", "Refine the coarse labels of N images.", min=0, metavar="N"),
    ] = 0,
    teacher_name: Annotated[
        Literal["large", "crops"],
        _create_option(
            _MODEL_GROUP, "--teacher", "For --relabel: SAM 2.1 Large, or an ensemble on each object's crop."
        ),
    ] = "large",
    copy_paste: Annotated[
        bool, _create_option(_MODEL_GROUP, "--paste", "Augment with pasted objects, thin shapes and occluders.")
    ] = False,
    arch: Annotated[
        str | None, _create_option(_BASELINE_GROUP, "--arch", "fourclick (default), dextr, pointrend or polygon-rnn.")
    ] = None,
    inputs: Annotated[
        str | None,
        _create_option(
            _BASELINE_GROUP,
            "--inputs",
            "For dextr: posneg (default), rgb, extreme or contour. "
            "For pointrend: contour (default), uncropped, cropped or extreme.",
        ),
    ] = None,
    clicks: Annotated[
        int | None,
        _create_option(_BASELINE_GROUP, "--clicks", "Correction clicks of each type. Default: 1.", min=1, max=5),
    ] = None,
    policy: Annotated[
        str | None, _create_option(_BASELINE_GROUP, "--policy", "Click policy for dextr: smart (default) or random.")
    ] = None,
    coco_checkpoint_path: Annotated[
        Path | None,
        _create_option(
            _BASELINE_GROUP,
            "--checkpoint",
            "A detectron2 COCO checkpoint that initializes pointrend.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
) -> None:
    """Train a model on a dataset or a project.

    With --project and no --out, this is one run of automatic retraining: the result is promoted if it passes the gate.
    """
    from ml_backend.utils.progress import show_progress_bars

    if (dataset is None) == (project_id is None):
        raise typer.BadParameter("Pass either DATASET or --project.")
    if output_directory is None and (dataset or from_sam or relabel_image_count):
        raise typer.BadParameter("DATASET, --from-sam and --relabel need --out.")
    if relabel_image_count and time_limit_minutes:
        raise typer.BadParameter("--relabel cannot be combined with --minutes. Use --steps.")
    if detector_only and output_directory is None:
        raise typer.BadParameter("--detector-only needs --out.")
    if detector_only and (
        max_steps or from_sam or relabel_image_count or copy_paste or arch not in (None, "fourclick")
    ):
        raise typer.BadParameter(
            "--detector-only cannot be combined with --steps, --from-sam, --relabel, --paste or --arch."
        )

    with show_progress_bars() as report_progress:
        report_progress("Loading PyTorch", 0)
        from ml_backend.projects.store import ProjectStore
        from ml_backend.settings import read_settings
        from ml_backend.utils.allocator import retain_freed_memory
        from training.core.config import TrainingConfig
        from training.core.initial_model import select_initial_model
        from training.core.run import train_model
        from training.datasets import read_dataset
        from training.detector import train_detector_only
        from training.retraining.pipeline import export_to_store, retrain_project

        retain_freed_memory()
        settings = read_settings(label_studio_url=label_studio_url)
        initial_model_directory, baseline_config = select_initial_model(
            model_directory,
            None if output_directory else settings.base_model_directory,
            from_sam=from_sam,
            arch=arch,
            inputs=inputs,
            clicks=clicks,
            policy=policy,
            coco_checkpoint_path=coco_checkpoint_path,
        )
        config = TrainingConfig(
            initial_model_directory,
            time_limit_minutes=time_limit_minutes,
            max_steps=max_steps,
            seed=seed,
            copy_paste=copy_paste,
            cache_gb=cache_gb,
            device=settings.device,
            relabel_image_count=relabel_image_count,
            teacher_name=teacher_name,
            baseline_config=baseline_config,
            coco_checkpoint_path=coco_checkpoint_path,
        )
        project = ProjectStore(settings.store_directory, project_id) if project_id else None
        if project and output_directory is None:
            run = retrain_project(settings, project, config, report_progress, model_directory)
            message = run.summary if run else "Nothing has changed since the last run."
        else:
            if project:
                export_to_store(settings, project, report_progress)
                dataset = project.export_directory
            assert dataset and output_directory
            report_progress("Reading the dataset", 0)
            image_records = read_dataset(
                dataset, images_directory, require_masks=not (detector_only or with_detector)
            ).images
            if detector_only:
                train_detector_only(image_records, output_directory, config, START_TIME, report_progress)
            else:
                train_model(image_records, output_directory, config, with_detector, START_TIME, report_progress)
            message = f"The model is in {output_directory}. Use it with --model {output_directory}"
    print(message)


def evaluate_command(
    dataset: Annotated[Path | None, DATASET_ARGUMENT] = None,
    project_id: ProjectOption = None,
    model_directory: ModelOption = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    report_path: Annotated[
        Path | None, Option("--report", metavar="FILE.html", help="Write the IoU curves and the worst predictions.")
    ] = None,
    images_directory: ImagesOption = None,
    split: Annotated[
        str | None, Option("--split", help="train, val, test or all. Default: test, or else val, or else all.")
    ] = None,
    max_samples: Annotated[int, Option("--limit", min=0, help="Objects in the fixed sample. 0 selects all.")] = 150,
    min_area: Annotated[int, Option("--min-area", min=1, help="Skip objects with fewer pixels.")] = 1,
    extra_policies: Annotated[
        list[str] | None, Option("--policy", help="An additional click policy for corrections, or `all`.")
    ] = None,
    jitter: Annotated[
        float, Option("--jitter", min=0, max=0.2, help="Standard deviation of clicks, relative to the object's size.")
    ] = 0,
    quick: Annotated[bool, Option("--quick", help="Evaluate four clicks only, without corrections.")] = False,
    label_studio_url: LabelStudioUrlOption = None,
) -> None:
    """Evaluate a model's polygons with simulated annotators.

    With --project, this scores the project's hold-out, by default with its active version.
    """
    from fourclick.model_selection import select_model
    from ml_backend.inference.pipeline import load_pipeline
    from ml_backend.projects.store import ProjectStore
    from ml_backend.settings import read_settings
    from ml_backend.utils.progress import show_progress_bars
    from training.datasets import read_dataset
    from training.evaluation.evaluator import evaluate_samples, select_policies, select_samples, summarize_samples
    from training.evaluation.report import format_html_report, format_text_report

    if (dataset is None) == (project_id is None):
        raise typer.BadParameter("Pass either DATASET or --project.")
    if report_path and not report_path.parent.is_dir():
        raise typer.BadParameter(f"--report: the directory {report_path.parent} does not exist.")
    settings = read_settings(label_studio_url=label_studio_url)
    task_url_prefix = None
    with show_progress_bars() as report_progress:
        if project_id:
            from training.retraining.pipeline import export_to_store

            project = ProjectStore(settings.store_directory, project_id)
            export_to_store(settings, project, report_progress)
            dataset = project.export_directory
            model_directory = select_model(settings, model_directory, project_id).directory
            task_url_prefix = f"{settings.label_studio_url}/projects/{project_id}/data?task="
        assert dataset
        report_progress("Loading the model", 0)
        pipeline = load_pipeline(settings, model_directory)
        baseline_config = pipeline.model.segmenter.metadata.baseline_config
        policies = () if quick else select_policies(extra_policies or [], baseline_config)
        report_progress("Reading the dataset", 0)
        loaded_dataset = read_dataset(dataset, images_directory)
        samples = select_samples(loaded_dataset.images, max_samples, min_area, split)
    samples = evaluate_samples(pipeline, samples, settings.polygon_options, policies, jitter)
    summary = {"model": pipeline.model.version} | summarize_samples(samples) | {"notes": loaded_dataset.notes}
    print(json.dumps(summary, indent=1) if as_json else format_text_report(summary))
    if report_path:
        title = f"project {project_id}" if project_id else dataset.resolve().name
        report_path.write_text(format_html_report(title, summary, samples, task_url_prefix), encoding="utf-8")
