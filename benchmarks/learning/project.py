"""Play a project task by task with a simulated annotator, and plot its clicks per object against finished tasks.

python -m benchmarks.learning.project DATASET [DATASET ...]

As in the server, each finished task is scored by the gate and then learned. Label Studio opens the next task before
that update has run, so a task has the predictions of the detector from two submits earlier. The annotator's result
is the dataset's ground truth, and deleted predictions are not passed on as negatives.
"""

from collections import deque
from dataclasses import replace
from functools import partial
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import typer
from typer import Option

from benchmarks.learning.preannotation import shuffle_images
from benchmarks.support.clicks_saved import compute_clicks_saved
from benchmarks.support.experiments import load_or_compute_json, load_splits
from benchmarks.support.tables import print_table
from ml_backend.inference.pipeline import load_pipeline
from ml_backend.modeling.checkpoint import Checkpoint
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.detector_router import DetectorRouter, assign_classes
from ml_backend.preannotation.few_shot.fitting import DEFAULT_THRESHOLD, fit_detector
from ml_backend.preannotation.few_shot.labels import LabeledImage
from ml_backend.preannotation.few_shot.storage import with_class_settings
from ml_backend.preannotation.instances import predict_instances
from ml_backend.projects.gate_state import CANDIDATE_THRESHOLDS, GateState
from ml_backend.settings import read_settings
from training.continuous.gate import add_scored_image, select_class_settings
from training.datasets.structures import ImageRecord
from training.detector import to_labeled_image
from training.evaluation.box_metrics import MANUAL_CLICK_COUNT

WINDOW_SIZE = 5
"""The number of consecutive tasks in one point of the plot and one column of the table."""
_COLORS = ("#1f5fd6", "#0b7a3b", "#b3261e", "#8a5a00", "#7a3fb5")
_PLOT_LEFT, _PLOT_BOTTOM, _PLOT_WIDTH, _PLOT_HEIGHT = 50, 250, 400, 230
_MAX_PLOTTED_CLICKS = 5


def play_project(base_router: DetectorRouter, image_records: list[ImageRecord]) -> list[tuple[int, int]]:
    """Return the click count and the object count of each task, in the order of `image_records`."""
    pipeline, options = base_router.pipeline, PolygonOptions()
    classes = dict.fromkeys(sorted({instance.label for record in image_records for instance in record.instances}), ())

    def create_router(detector: Checkpoint | None) -> DetectorRouter:
        return base_router.with_model(replace(pipeline.model, detector=detector))

    gate_state, results = GateState(), []
    finished_images: list[LabeledImage] = []
    detectors = deque[Checkpoint | None]([None, None], maxlen=2)  # before and after the latest update
    class_thresholds: dict[str, float] = {}
    with TemporaryDirectory() as sample_directory:
        for record in image_records:
            labeled_image = to_labeled_image(record)
            image = labeled_image.load_image()
            served_detector, detector = detectors
            predictions = predict_instances(create_router(served_detector), image, classes, None, options).instances
            clicks_saved = sum(clicks for _, clicks in compute_clicks_saved(pipeline, record, predictions))
            results.append((MANUAL_CLICK_COUNT * len(record.instances) - clicks_saved, len(record.instances)))

            if detector:
                router = create_router(with_class_settings(detector, {}))
                predictions = predict_instances(router, image, classes, CANDIDATE_THRESHOLDS[0], options).instances
                scored_classes = assign_classes(router.pipeline.model, classes).supported_classes
                thresholds = {label: class_thresholds.get(label, DEFAULT_THRESHOLD) for label in scored_classes}
                add_scored_image(gate_state, predictions, labeled_image.objects, thresholds)
            finished_images.append(labeled_image)
            if any(finished.objects for finished in finished_images):
                class_thresholds, withheld_classes = select_class_settings(gate_state, DEFAULT_THRESHOLD)
                detector = fit_detector(pipeline, finished_images, Path(sample_directory))
                detector = with_class_settings(detector, class_thresholds, withheld_classes)
            detectors.append(detector)
    return results


def compute_clicks_per_object(runs: list[list[tuple[int, int]]]) -> list[float]:
    """Pool the results of `play_project` over `runs`, in windows of WINDOW_SIZE tasks."""
    counts = np.sum(runs, 0)
    clicks, objects = np.add.reduceat(counts, np.arange(0, len(counts), WINDOW_SIZE)).T
    return list(clicks / np.maximum(objects, 1))


def render_plot(curves: dict[str, list[float]], task_count: int) -> str:
    """Return an SVG document with one line for each curve of `compute_clicks_per_object`."""

    def to_x(finished_count: float) -> float:
        return round(_PLOT_LEFT + _PLOT_WIDTH * finished_count / task_count, 1)

    def to_y(clicks: float) -> float:
        return round(_PLOT_BOTTOM - _PLOT_HEIGHT * min(clicks / _MAX_PLOTTED_CLICKS, 1), 1)

    elements = [
        '<rect width="600" height="295" fill="white"/>',
        f'<path d="M{to_x(0)} {to_y(_MAX_PLOTTED_CLICKS)}V{to_y(0)}H{to_x(task_count)}" fill="none" stroke="#8a919c"/>',
        f'<text x="{to_x(task_count / 2)}" y="287" text-anchor="middle">finished tasks</text>',
        '<text transform="translate(18 135) rotate(-90)" text-anchor="middle">clicks per object</text>',
    ]
    for clicks in range(_MAX_PLOTTED_CLICKS + 1):
        elements.append(f'<text x="{to_x(0) - 6}" y="{to_y(clicks) + 4}" text-anchor="end">{clicks}</text>')
    for finished_count in range(0, task_count + 1, WINDOW_SIZE):
        elements.append(f'<text x="{to_x(finished_count)}" y="268" text-anchor="middle">{finished_count}</text>')
    lines = [("clicking every object", "#8a919c", [float(MANUAL_CLICK_COUNT)] * (task_count // WINDOW_SIZE))]
    lines += [(name, _COLORS[index % len(_COLORS)], curve) for index, (name, curve) in enumerate(curves.items())]
    for line_index, (name, color, curve) in enumerate(lines):
        points = " ".join(f"{to_x((index + 0.5) * WINDOW_SIZE)},{to_y(clicks)}" for index, clicks in enumerate(curve))
        elements.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2"/>')
        elements.append(f'<text x="455" y="{70 + 20 * line_index}" fill="{color}">{escape(name)}</text>')
    header = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 600 295" font-family="sans-serif" font-size="13">'
    return "\n".join([header, *elements, "</svg>\n"])


def main(
    datasets: list[Path],
    tasks: Annotated[int, Option(min=WINDOW_SIZE, help="Tasks to play, drawn from the train split.")] = 30,
    orders: Annotated[int, Option(min=1, help="Random task orders to pool.")] = 3,
    output_directory: Path = Path("runs/project"),
) -> None:
    router, curves = DetectorRouter(load_pipeline(read_settings(), None)), {}
    for dataset in datasets:
        training_images, _ = load_splits(dataset)
        if tasks % WINDOW_SIZE or tasks > len(training_images):
            raise typer.BadParameter(
                f"--tasks must be a multiple of {WINDOW_SIZE} and at most {len(training_images)}, got {tasks}."
            )
        runs = [
            load_or_compute_json(
                output_directory / f"{dataset.name}-{tasks}-tasks-order-{seed}.json",
                partial(play_project, router, shuffle_images(training_images, seed)[:tasks]),
            )
            for seed in range(orders)
        ]
        curves[dataset.name] = compute_clicks_per_object(runs)
    columns = (f"Tasks {start + 1} to {start + WINDOW_SIZE}" for start in range(0, tasks, WINDOW_SIZE))
    rows = [[name, *(f"{clicks:.1f}" for clicks in curve)] for name, curve in curves.items()]
    print_table("|".join(["Clicks per object", *columns]), rows)
    (output_directory / "clicks.svg").write_text(render_plot(curves, tasks), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
