"""Label Studio requests, an image server and latency recording for the HTTP benchmarks."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import shapely

from benchmarks.support.tables import print_table
from fourclick.label_studio.config_builder import build_labeling_config
from fourclick.processes import LOOPBACK, ChildProcess
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.structures.prompts import Click, ClickType, Prompt
from training.datasets.structures import ImageRecord
from training.evaluation.evaluator import EvaluationSample, select_samples

LABELING_CONFIG = build_labeling_config(["Object"])
latencies_ms: dict[str, list[float]] = defaultdict(list)


@contextmanager
def record_latency(name: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    latencies_ms[name].append(1000 * (time.perf_counter() - start_time))


class _SilentFileHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


def serve_files(directory: Path) -> str:
    server = ThreadingHTTPServer((LOOPBACK, 0), partial(_SilentFileHandler, directory=str(directory)))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{LOOPBACK}:{server.server_port}"


def build_predict_request(
    task_id: int, image_url: str, prompts: tuple[Prompt, ...], size: np.ndarray
) -> dict[str, Any]:
    """Build a /predict body for clicks in pixels of an image of `size` (width, height).

    Empty `prompts` give the request that Label Studio sends when a task is opened.
    """
    context = (
        {"result": [_build_keypoint(prompt, size) for prompt in prompts if isinstance(prompt, Click)]}
        if prompts
        else None
    )
    return {
        "tasks": [{"id": task_id, "data": {"image": image_url}}],
        "label_config": LABELING_CONFIG,
        "params": {"context": context},
    }


def set_correction_target(request: dict[str, Any], response: dict[str, Any]) -> None:
    """Make the inside clicks of `request` correct the polygon of `response`, as the editor script does."""
    context = request["params"]["context"]
    prompts = [item | {"prompt_type": "positive" if item["is_positive"] else "negative"} for item in context["result"]]
    interaction = {"id": prompts[0]["id"], "prompts": prompts, "target": response["results"][0]["result"]}
    context["fourclick"] = {"interaction": interaction}


def select_one_sample_per_image(image_records: list[ImageRecord], count: int) -> list[EvaluationSample]:
    return list({sample.image_record.path: sample for sample in select_samples(image_records, 0, 1000)}.values())[
        :count
    ]


def _build_keypoint(click: Click, size: np.ndarray) -> dict[str, Any]:
    x, y = (np.array(click.points[0]) * 100 / size).tolist()
    return {
        "id": f"{click.click_type} {x} {y}",
        "from_name": "outline" if click.click_type == ClickType.EXTREME else "inside",
        "to_name": "image",
        "type": "keypoint",
        "is_positive": click.click_type != ClickType.NEGATIVE,
        "value": {"x": x, "y": y, "labels": ["Object"]},
    }


def print_median_latencies() -> None:
    print_table("Median|ms", [[name, f"{statistics.median(values):,.1f}"] for name, values in latencies_ms.items()])


def parse_response_mask(response: dict[str, Any], size: np.ndarray) -> np.ndarray:
    """Rasterize the polygon of a /predict response to a bool (H, W) mask. `size` is (W, H)."""
    (prediction,) = response["results"]
    points = prediction["result"][0]["value"]["points"] if prediction and prediction["result"] else []
    return rasterize_shape(shapely.Polygon(np.reshape(points, (-1, 2)) * size / 100), *size)


def get_resident_memory_gb(backend: ChildProcess) -> float:
    process = psutil.Process(backend.process.pid)
    return sum(member.memory_info().rss for member in (process, *process.children())) / 1e9
