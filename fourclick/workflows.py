"""The Python equivalents of the commands that process whole datasets. `training` is imported only when needed."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from fourclick.arguments import (
    PathLike,
    parse_flag,
    parse_integer,
    parse_number,
    parse_optional_path,
    parse_path,
    parse_strings,
)
from fourclick.import_guard import check_training_package
from fourclick.model_selection import select_model
from fourclick.preannotate import preannotate_directory
from ml_backend.errors import InputError
from ml_backend.preannotation.executor import WorkerConfig
from ml_backend.settings import read_settings
from ml_backend.utils.progress import ignore_progress

if TYPE_CHECKING:
    from training.datasets.structures import Dataset
    from training.datasets.writers import WriteSummary

ParametersT = ParamSpec("ParametersT")
ResultT = TypeVar("ResultT")


def _convert_os_errors(function: Callable[ParametersT, ResultT]) -> Callable[ParametersT, ResultT]:
    """Report an unreadable or unwritable path as a FourclickError."""

    @functools.wraps(function)
    def call_function(*args: ParametersT.args, **kwargs: ParametersT.kwargs) -> ResultT:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            raise InputError(str(error)) from error

    return call_function


@_convert_os_errors
def read_dataset(path: PathLike, images: PathLike | None = None) -> "Dataset":
    """Read a dataset in any format that the commands accept. `notes` counts what was skipped or repaired.

    Args:
        path: An annotation file, a directory or a zip archive.
        images: The image directory, if it is not beside the annotations.
    """
    check_training_package()
    from training import datasets

    return datasets.read_dataset(parse_path(path, "path"), parse_optional_path(images, "images"), require_masks=False)


@_convert_os_errors
def write_dataset(
    dataset: "Dataset | PathLike",
    output_directory: PathLike,
    format: str = "coco",
    *,
    boxes_to_polygons: bool = False,
    model: PathLike | None = None,
) -> "WriteSummary":
    """Write a dataset and copies of its images, as `fourclick convert` does.

    Args:
        dataset: A result of `read_dataset`, or a path for it.
        output_directory: A new or empty directory, or an earlier output.
        format: "coco", "yolo" or "masks".
        boxes_to_polygons: Segment every object that has only a box.
        model: The model directory for `boxes_to_polygons`. Default: the base model.

    Returns:
        `image_count`, `instance_count`, and `notes`, which counts what was skipped or changed.
    """
    check_training_package()
    from fourclick.dataset_conversion import convert_dataset
    from training.datasets.writers import get_format

    return convert_dataset(
        read_settings(),
        _parse_dataset(dataset),
        parse_path(output_directory, "output_directory"),
        get_format(format),
        ignore_progress,
        boxes_to_polygons=parse_flag(boxes_to_polygons, "boxes_to_polygons"),
        model_directory=parse_optional_path(model, "model"),
    )


@_convert_os_errors
def preannotate_images(
    image_directory: PathLike,
    output_path: PathLike,
    *,
    classes: Sequence[str] | None = None,
    threshold: float | None = None,
    model: PathLike | None = None,
) -> None:
    """Detect and segment the objects in a directory of images, as `fourclick preannotate` does.

    Args:
        image_directory: It is searched recursively.
        output_path: The COCO file to write.
        classes: Class names. Default: those of the model's detector, or COCO's 80 if it has none.
        threshold: The minimum score, from 0 to 1. Default: the model's.
        model: A model directory. Default: the base model.
    """
    paths = parse_path(image_directory, "image_directory"), parse_path(output_path, "output_path")
    threshold = None if threshold is None else parse_number(threshold, "threshold", 0, 1)
    class_list = None if classes is None else _format_class_list(parse_strings(classes, "classes"))
    settings = read_settings()
    model_bundle = select_model(settings, parse_optional_path(model, "model"), None)
    worker_config = WorkerConfig.from_settings(settings, model_bundle, threshold)
    preannotate_directory(settings, *paths, worker_config, class_list, None, ignore_progress)


@_convert_os_errors
def train_model(
    dataset: "Dataset | PathLike",
    output_directory: PathLike,
    *,
    model: PathLike | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    detector: bool = False,
    seed: int = 0,
) -> None:
    """Fine-tune a model, as `fourclick train` does. The dataset's test split is not used.

    Args:
        dataset: A result of `read_dataset`, or a path for it.
        output_directory: The model directory to write, for `Segmenter(model)`. An interrupted run in it resumes.
        model: The model directory to start from. Default: the default model.
        minutes: The time limit of the whole call, at least 0.1.
        steps: Default: 3 per object and at least 500, or as `minutes` allows.
        detector: Also train a detector, for `Segmenter.detect` and `preannotate_images`.
        seed: The random seed.
    """
    start_time = time.monotonic()
    directory = parse_path(output_directory, "output_directory")
    model_directory = parse_optional_path(model, "model")
    minutes = None if minutes is None else parse_number(minutes, "minutes", 0.1)
    steps = None if steps is None else parse_integer(steps, "steps", 1)
    detector, seed = parse_flag(detector, "detector"), parse_integer(seed, "seed", 0)
    image_records = _parse_dataset(dataset).images
    from training.core import run
    from training.core.config import TrainingConfig
    from training.core.initial_model import select_initial_model

    initial_model_directory, baseline_config = select_initial_model(model_directory)
    config = TrainingConfig(
        initial_model_directory,
        time_limit_minutes=minutes,
        max_steps=steps,
        seed=seed,
        device=read_settings().device,
        baseline_config=baseline_config,
    )
    run.train_model(image_records, directory, config, detector, start_time, ignore_progress)


def _parse_dataset(dataset: object) -> "Dataset":
    check_training_package()
    from training.datasets.structures import Dataset

    return dataset if isinstance(dataset, Dataset) else read_dataset(parse_path(dataset, "dataset"))


def _format_class_list(class_names: list[str]) -> str:
    """Quote the names as `--classes` expects."""
    return ",".join('"' + name.replace('"', '""') + '"' for name in class_names)
