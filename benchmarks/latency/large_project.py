"""The API cost of pre-annotation, detector updates, the task order and the status page in a large project.

python -m benchmarks.latency.large_project

It starts the demo's Label Studio, and reads its CPU time from /proc. A project of size N has N finished and N open
tasks, and 50 classes. No network runs: predictions and regions are synthetic, so only the remaining work is timed.
"""

import base64
import io
import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import shapely
import typer
from PIL import Image
from typer import Option

from benchmarks.support.tables import print_table
from fourclick.label_studio.connect import Connector
from fourclick.processes import Account, find_free_port, start_label_studio
from ml_backend.inference.pipeline import load_pipeline
from ml_backend.label_studio.batch_preannotation import BatchPreannotator, OutputOptions
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import OPEN_FILTERS
from ml_backend.label_studio.schemas import UNCERTAINTY_SAMPLING
from ml_backend.preannotation.coverage.regions import REGION_COUNT, ImageRegions
from ml_backend.preannotation.detector_router import DetectorRouter
from ml_backend.preannotation.executor import BatchResult, ImageRequest
from ml_backend.preannotation.few_shot.features import DINOV2_DIM, TOKEN_GRID_SIZE
from ml_backend.preannotation.instances import ImagePrediction, InstancePrediction
from ml_backend.projects.schemas import ProjectOptions
from ml_backend.projects.store import ProjectStore
from ml_backend.server.status_page.annotation_stats import compute_annotation_stats
from ml_backend.settings import Settings, read_settings
from ml_backend.structures.predictions import PolygonPrediction
from ml_backend.utils.progress import ignore_progress
from training.continuous.examples import ExampleSet, write_examples
from training.continuous.ordering import TaskOrderer
from training.continuous.sync import ExampleSynchronizer

CLASSES = ["cat", *(f"class {index}" for index in range(49))]
"""The first is a COCO class, so that tasks can be pre-annotated without a project detector."""
PREANNOTATED_TASK_COUNT = 100
_IMAGE_SIZE = (32, 32)
_IMPORT_BATCH_SIZE = 2000


class _SyntheticWorker:
    max_in_flight = 4

    def __init__(self, *_arguments: object) -> None:
        instance = InstancePrediction(CLASSES[0], PolygonPrediction(shapely.box(4, 4, 20, 20), 0.9), 0.9)
        self._prediction = ImagePrediction(_IMAGE_SIZE, [instance], 0)

    def process_requests(self, requests: list[ImageRequest]) -> BatchResult:
        return [self._prediction] * len(requests)

    def submit(self, requests: list[ImageRequest]) -> Future[BatchResult]:
        future = Future[BatchResult]()
        future.set_result(self.process_requests(requests))
        return future


def _create_regions(*_arguments: object) -> ImageRegions:
    rng = np.random.default_rng()
    descriptors = rng.normal(0, DINOV2_DIM**-0.5, (REGION_COUNT, DINOV2_DIM + 3)).astype(np.float16)
    return ImageRegions(descriptors, rng.integers(REGION_COUNT, size=TOKEN_GRID_SIZE**2), np.array(_IMAGE_SIZE))


def _build_annotation(label: str) -> dict[str, Any]:
    value = {"points": [[10, 10], [60, 10], [60, 60], [10, 60]], "polygonlabels": [label]}
    return {"result": [{"from_name": "poly", "to_name": "image", "type": "polygonlabels", "value": value}]}


def _create_project(settings: Settings, size: int) -> ProjectStore:
    """Each class occupies one run of finished tasks, so the newest tasks lack most classes."""
    connector = Connector(settings, "http://127.0.0.1")
    project = ProjectStore(settings.store_directory, connector.create_project("Benchmark", ",".join(CLASSES), False))
    tasks: list[dict[str, Any]] = []
    for index in range(2 * size):
        Image.new("RGB", _IMAGE_SIZE, index).save(file := io.BytesIO(), "PNG")
        annotations = [_build_annotation(CLASSES[index * len(CLASSES) // size])] if index < size else []
        image_url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        tasks.append({"data": {"image": image_url}, "annotations": annotations})
    for start in range(0, len(tasks), _IMPORT_BATCH_SIZE):
        batch = tasks[start : start + _IMPORT_BATCH_SIZE]
        connector.client.request_json("POST", f"api/projects/{project.id}/import", json=batch)
    connector.client.request_json("PATCH", f"api/projects/{project.id}/", json={"sampling": UNCERTAINTY_SAMPLING})
    with project.edit_record() as record:
        record.options = ProjectOptions(active_learning=True)
    return project


def _measure_cost(process_id: int, operation: Callable[[], object]) -> str:
    """Return the request count, and the CPU seconds of Label Studio and of this process."""

    def read_cpu_seconds() -> np.ndarray:
        user_ticks, system_ticks = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[11:13]
        return np.array([(int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK"), time.process_time()])

    send_request = LabelStudioClient.send_request
    with patch.object(LabelStudioClient, "send_request", autospec=True, side_effect=send_request) as request_spy:
        start_seconds = read_cpu_seconds()
        operation()
        label_studio_seconds, own_seconds = read_cpu_seconds() - start_seconds
    return f"{request_spy.call_count} / {label_studio_seconds:.1f} / {own_seconds:.1f}"


def _measure_project(settings: Settings, project: ProjectStore, process_id: int) -> dict[str, str]:
    measure_cost, costs = partial(_measure_cost, process_id), {}
    router = DetectorRouter(load_pipeline(settings, None))
    preannotator = BatchPreannotator(settings, project.id, router.pipeline.model)
    task_query, client = preannotator.task_query, preannotator.client
    tasks = islice(task_query.iter_tasks(*OPEN_FILTERS), PREANNOTATED_TASK_COUNT)
    costs[f"Pre-annotating {PREANNOTATED_TASK_COUNT} tasks"] = measure_cost(
        lambda: preannotator.run(tasks, 1, _SyntheticWorker(), OutputOptions(), ignore_progress)
    )
    costs["Status page"] = measure_cost(lambda: compute_annotation_stats(client, project.id))

    (image_directory := project.detector_directory / "work").mkdir(parents=True)
    examples = ExampleSet()
    synchronizer = ExampleSynchronizer(settings, task_query, preannotator.image_tags, examples, image_directory)

    def sync_backlog() -> None:
        while synchronizer.sync_tasks().remaining_count:
            pass

    costs["All detector updates that catch up with the project"] = measure_cost(sync_backlog)
    write_examples(project, examples)
    learned_classes = {item.label for _, image in examples.list_images() for item in image.objects}
    costs["Classes among the training images"] = str(len(learned_classes))

    def update_order() -> None:
        TaskOrderer(settings, project, router, lambda: False, ignore_progress).update_order()

    costs["First task order"] = measure_cost(update_order)
    next_task = client.request_json("GET", f"api/projects/{project.id}/next")
    client.request_json("POST", f"api/tasks/{next_task['id']}/annotations/", json=_build_annotation(CLASSES[0]))
    costs["Reading a submit for a detector update"] = measure_cost(synchronizer.sync_tasks)
    write_examples(project, examples)
    costs["Task order after a submit"] = measure_cost(update_order)
    return costs


def main(
    sizes: Annotated[str, Option(help="Numbers of finished tasks.")] = "1000,10000",
    output_directory: Annotated[Path, Option(help="For Label Studio's database.")] = Path("runs/large-project"),
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    account = Account(f"{secrets.token_hex(4)}@example.com", secrets.token_urlsafe(12), secrets.token_hex(20))
    with (
        start_label_studio(output_directory.resolve(), find_free_port(), account, with_script=False) as label_studio,
        patch("ml_backend.preannotation.executor.PreannotationWorker", _SyntheticWorker),
        patch.multiple("training.continuous.ordering", extract_regions=_create_regions, get_feature_extractor=id),
    ):
        label_studio.wait_until_healthy()
        settings = read_settings(
            label_studio_url=label_studio.url,
            label_studio_api_key=account.token,
            model_dir=output_directory / "models",
            fourclick_download_seconds=600,
        )
        for size in map(int, sizes.split(",")):
            costs = _measure_project(settings, _create_project(settings, size), label_studio.process.pid)
            header = f"{size:,} finished tasks|Requests / Label Studio's CPU seconds / fourclick's"
            print_table(header, [list(row) for row in costs.items()])


if __name__ == "__main__":
    typer.run(main)
