"""The work that competes with clicks in the load test: training, pre-annotation, detector updates and searches."""

import time
from itertools import cycle
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import shapely

from benchmarks.support.experiments import load_splits
from benchmarks.support.http_client import LABELING_CONFIG, record_latency, serve_files
from fourclick.label_studio.connect import Connector
from fourclick.processes import ChildProcess
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.single_ring import to_flat_rings
from ml_backend.projects.job_queue import JobQueue, JobRequest
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import Settings
from training.datasets.structures import ImageRecord

_INTERVAL_SECONDS = 20  # between two submits, and between two searches
_FINISHED_TASK_COUNT = 30
_CLASS_NAME = "Object"


class BackgroundLoad:
    def __init__(self, settings: Settings, backend: ChildProcess, dataset: Path) -> None:
        """Create a project of `dataset` in Label Studio, and wait until its training run has started."""
        (training_images, self._test_images), self._backend = load_splits(dataset), backend
        self._image_server_url, self._connector = serve_files(dataset / "images"), Connector(settings, backend.url)
        project_id = self._connector.create_project("Benchmark", _CLASS_NAME, False)
        self.project = ProjectStore(settings.store_directory, project_id)
        finished_tasks = [
            {"data": self._build_data(record), "annotations": [_build_annotation(record)]}
            for record in training_images[:_FINISHED_TASK_COUNT]
        ]
        open_images = training_images[_FINISHED_TASK_COUNT:]
        tasks = [*finished_tasks, *({"data": self._build_data(record)} for record in open_images)]
        path = f"api/projects/{project_id}/import?return_task_ids=true"
        task_ids = self._connector.client.request_json("POST", path, json=tasks)["task_ids"]
        self._open_tasks = list(zip(task_ids[_FINISHED_TASK_COUNT:], open_images, strict=True))
        self._connector.register_backend(project_id, preannotate=True)
        training_queue = JobQueue(self.project, "train")
        training_queue.enqueue(JobRequest())
        while not training_queue.read_progress():
            backend.check_running()
            time.sleep(0.5)

    def submit_tasks(self, deadline: float) -> None:
        """Each submit requests a detector update. `deadline` is a value of `time.monotonic()`."""
        for task_id, record in self._open_tasks:
            self._connector.client.request_json(
                "POST", f"api/tasks/{task_id}/annotations/", json=_build_annotation(record)
            )
            if not _sleep_until_next_action(deadline):
                return

    def search_images(self, deadline: float) -> None:
        """Search one image after another for objects like its first, polling as the editor script does."""
        with httpx.Client(base_url=self._backend.url, timeout=60) as client:
            for index, record in enumerate(cycle(record for record in self._test_images if record.instances)):
                example = _build_annotation(record)["result"][0] | {"type": "polygon", "role": "example"}
                body = {
                    "tasks": [{"id": index, "data": self._build_data(record)}],
                    "label_config": LABELING_CONFIG,
                    "params": {"context": {"fourclick": {"search": {"id": str(index), "shapes": [example]}}}},
                }
                with record_latency("Search for similar objects"):
                    while client.post("/predict", json=body).raise_for_status().json()["results"][0]["result"] is None:
                        pass
                if not _sleep_until_next_action(deadline):
                    return

    def _build_data(self, image_record: ImageRecord) -> dict[str, str]:
        return {"image": f"{self._image_server_url}/{image_record.path.name}"}


def _sleep_until_next_action(deadline: float) -> bool:
    """Return False at once if the next action would start after `deadline`."""
    if time.monotonic() + _INTERVAL_SECONDS > deadline:
        return False
    time.sleep(_INTERVAL_SECONDS)
    return True


def _build_annotation(image_record: ImageRecord) -> dict[str, Any]:
    shapes = (shapely.simplify(mask_to_polygons(instance.decode_mask()), 0.5) for instance in image_record.instances)
    rings = (np.reshape(ring, (-1, 2)) for shape in shapes for ring in to_flat_rings(shape)[:1])
    values = (
        {"points": (ring * 100 / (image_record.width, image_record.height)).tolist(), "polygonlabels": [_CLASS_NAME]}
        for ring in rings
    )
    result = [{"from_name": "poly", "to_name": "image", "type": "polygonlabels", "value": value} for value in values]
    return {"result": result, "lead_time": _INTERVAL_SECONDS}
