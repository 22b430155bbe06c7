"""Click latency through each adapter and through Label Studio's route, on 1080p JPEG files.

python -m benchmarks.latency.adapters DATASET [--label-studio-ml PYTHON]
"""

import base64
import json
import runpy
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
import numpy as np
import typer
from PIL import Image

import fourclick
from benchmarks.support.http_client import (
    LABELING_CONFIG,
    build_predict_request,
    latencies_ms,
    record_latency,
    select_one_sample_per_image,
    serve_files,
)
from benchmarks.support.tables import print_table
from fourclick.cvat.nuclio import write_functions
from fourclick.processes import ChildProcess, find_free_port, start_backend
from ml_backend.settings import read_settings
from ml_backend.structures.prompts import Click, ClickType, PromptSequence
from training.datasets import read_dataset

FRAME_SIZE = (1920, 1080)
_ADAPTER_SERVER_CODE = """import sys
from label_studio_ml.api import init_app
from fourclick.label_studio.adapter import FourclickModel
init_app(model_class=FourclickModel).run("127.0.0.1", int(sys.argv[1]))"""


def _build_cvat_body(path: Path, prompts: PromptSequence, size: np.ndarray) -> bytes:
    clicks = [prompt for prompt in prompts if isinstance(prompt, Click)]
    points = [
        [
            (np.array(click.points[0]) * FRAME_SIZE / size).tolist()
            for click in clicks
            if (click.click_type == ClickType.NEGATIVE) == negative
        ]
        for negative in (False, True)
    ]
    return json.dumps(
        {"image": base64.b64encode(path.read_bytes()).decode(), "pos_points": points[0], "neg_points": points[1]}
    ).encode()


def main(dataset: Path, images: int = 15, label_studio_ml: Path | None = None) -> None:
    """--label-studio-ml is the Python executable of an environment that has that package."""
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as stack, httpx.Client(timeout=60) as client:
        directory = Path(temporary_directory)
        image_server_url = serve_files(directory)
        backend, mask_backend = (
            stack.enter_context(start_backend(directory, find_free_port(), {"FOURCLICK_CVAT_REPLY": response_format}))
            for response_format in ("shapes", "mask")
        )
        write_functions(directory, read_settings(), backend.url, None, {}, 1)
        handler = runpy.run_path(str(directory / "extreme" / "main.py"))["handler"]

        def post(url: str, body: bytes) -> None:
            client.post(url, content=body, headers={"Content-Type": "application/json"}).raise_for_status()

        def forward(body: bytes) -> None:
            response = handler(SimpleNamespace(Response=SimpleNamespace), SimpleNamespace(body=json.loads(body)))
            assert response.status_code == 200

        adapters: dict[str, Callable[[bytes], Any]] = {
            "Label Studio's route": partial(post, f"{backend.url}/predict"),
            "CVAT": partial(post, f"{backend.url}/cvat/extreme"),
            "CVAT, through the Nuclio handler": forward,
            "CVAT, the older `mask`": partial(post, f"{mask_backend.url}/cvat/extreme"),
        }
        backend.wait_until_healthy()
        mask_backend.wait_until_healthy()
        if label_studio_ml:
            port = find_free_port()
            settings = {"FOURCLICK_URL": backend.url, "PYTHONPATH": str(Path(fourclick.__file__).parent.parent)}
            adapter_server = stack.enter_context(
                ChildProcess(
                    "The label-studio-ml server",
                    [str(label_studio_ml), "-c", _ADAPTER_SERVER_CODE, str(port)],
                    settings,
                    port,
                    directory / "log",
                )
            )
            adapter_server.wait_until_healthy()
            client.post(
                f"{adapter_server.url}/setup", json={"project": "1.1", "schema": LABELING_CONFIG}
            ).raise_for_status()
            adapters["`label-studio-ml`"] = partial(post, f"{adapter_server.url}/predict")

        for sample, (index, adapter) in product(
            select_one_sample_per_image(read_dataset(dataset).images, images), enumerate(adapters)
        ):
            path = directory / f"{sample.seed}-{index}.jpg"
            size = np.array([sample.image_record.width, sample.image_record.height])
            Image.open(sample.image_record.path).convert("RGB").resize(FRAME_SIZE).save(
                path, quality=90, comment=adapter
            )
            annotator = sample.create_annotator()
            prompts = annotator.sample_extreme_clicks()
            correction = (*prompts, Click(ClickType.NEGATIVE, *annotator.gt_box.points[0]))
            for step, step_prompts in (("first", prompts), ("correction", correction)):
                predict_body = json.dumps(
                    build_predict_request(sample.seed, f"{image_server_url}/{path.name}", step_prompts, size)
                    | {"project": "1.1"}
                ).encode()
                body = _build_cvat_body(path, step_prompts, size) if adapter.startswith("CVAT") else predict_body
                with record_latency(f"{adapter} {step}"):
                    adapters[adapter](body)
    rows = [
        [adapter, *(f"{statistics.median(latencies_ms[f'{adapter} {step}']):.0f}" for step in ("first", "correction"))]
        for adapter in adapters
    ]
    print_table("Milliseconds|First prediction|Correction", rows)


if __name__ == "__main__":
    typer.run(main)
