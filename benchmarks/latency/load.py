"""Load test: each simulated annotator clicks every two seconds, on separate images.

python -m benchmarks.latency.load DATASET [--busy TRAINING_DATASET]

With --busy, the backend also retrains, updates the detector and pre-annotates for a project in a real Label Studio, and
searches for similar objects.
"""

import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import typer
from PIL import Image

from benchmarks.latency.background_load import BackgroundLoad
from benchmarks.support.http_client import (
    build_predict_request,
    get_resident_memory_gb,
    latencies_ms,
    parse_response_mask,
    record_latency,
    select_one_sample_per_image,
    serve_files,
)
from benchmarks.support.tables import print_table
from fourclick.processes import Account, ChildProcess, find_free_port, start_backend, start_label_studio
from ml_backend.projects.job_queue import JOB_NAMES, JobQueue
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from ml_backend.structures.prompts import PromptSequence
from training.datasets import read_dataset
from training.evaluation.evaluator import EvaluationSample

CLICK_INTERVAL_SECONDS = 2.0
_CLICK_NAMES = ("Clicks 1 to 3", "Fourth click", "Correction")
Exchange = tuple[dict[str, Any], dict[str, Any]]


def main(dataset: Path, annotators: int = 10, minutes: float = 10, busy: Path | None = None) -> None:
    samples = select_one_sample_per_image(read_dataset(dataset).images, 1000)
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        directory, settings = Path(name), read_settings()
        image_server_url = serve_files(directory)
        task_count = annotators * (int(minutes * 60 / CLICK_INTERVAL_SECONDS / 4) + 1)
        for index in range(task_count):
            Image.open(samples[index % len(samples)].image_record.path).save(
                directory / f"{index}.jpg", comment=str(index)
            )
        if busy:
            account = Account("benchmark@example.com", secrets.token_urlsafe(12), secrets.token_hex(20))
            label_studio = stack.enter_context(start_label_studio(directory, find_free_port(), account, False))
            label_studio.wait_until_healthy()
            settings = read_settings(label_studio_url=label_studio.url, label_studio_api_key=account.token)
        settings = settings.model_copy(update={"model_dir": directory / "models"})
        backend = stack.enter_context(start_backend(directory, find_free_port(), settings.to_environment()))
        backend.wait_until_healthy()
        load = BackgroundLoad(settings, backend, busy) if busy else None
        deadline = time.monotonic() + 60 * minutes

        def run_annotator(index: int) -> list[Exchange]:
            assigned = ((task_id, samples[task_id % len(samples)]) for task_id in range(index, task_count, annotators))
            return _annotate(backend, image_server_url, assigned, np.random.default_rng(index), deadline)

        with ThreadPoolExecutor(annotators + 2) as pool:
            futures = [pool.submit(work, deadline) for work in (load.submit_tasks, load.search_images)] if load else []
            results = pool.map(run_annotator, range(annotators))
            _monitor_backend(backend, load.project if load else None, deadline)
            for future in futures:
                future.result()
            exchanges = [exchange for assigned in results for exchange in assigned]
        _send_overload(backend, [body for body, _ in exchanges])
        stack.close()
        _compare_with_idle_backend(directory, exchanges)
    latencies_ms["Any click"] = [value for name in _CLICK_NAMES for value in latencies_ms[name]]
    rows = [
        [name, str(len(ms)), *(f"{v:.0f}" for v in np.percentile(ms, (50, 95, 100)))]
        for name, ms in latencies_ms.items()
    ]
    print_table("Milliseconds|Count|Median|95th percentile|Worst", rows)


def _annotate(
    backend: ChildProcess,
    image_server_url: str,
    tasks: Iterator[tuple[int, EvaluationSample]],
    rng: np.random.Generator,
    deadline: float,
) -> list[Exchange]:
    """Send four extreme clicks and two corrections for each task. Intervals vary by 20%, so that requests overlap."""
    exchanges: list[Exchange] = []
    with httpx.Client(base_url=backend.url, timeout=60) as client:
        time.sleep(rng.uniform(0, CLICK_INTERVAL_SECONDS))
        for task_id, sample in tasks:
            size = np.array([sample.image_record.width, sample.image_record.height])
            annotator = sample.create_annotator(jitter=0.005)
            client.post(
                "/predict", json=build_predict_request(task_id, f"{image_server_url}/{task_id}.jpg", (), size)
            ).raise_for_status()
            pending, next_click_time = list(annotator.sample_extreme_clicks()), time.monotonic()
            prompts: PromptSequence = ()
            while pending:
                next_click_time += CLICK_INTERVAL_SECONDS * rng.uniform(0.8, 1.2)
                time.sleep(max(0, next_click_time - time.monotonic()))
                if next_click_time > deadline:
                    return exchanges
                prompts += (pending.pop(rng.integers(len(pending))),)
                body = build_predict_request(task_id, f"{image_server_url}/{task_id}.jpg", prompts, size)
                with record_latency(_CLICK_NAMES[int(np.sign(len(prompts) - 4)) + 1]):
                    response = client.post("/predict", json=body).raise_for_status().json()
                if len(prompts) >= 4:
                    exchanges.append((body, response))
                if 4 <= len(prompts) < 6:
                    pending += filter(
                        None, [annotator.sample_deepest_click(parse_response_mask(response, size), prompts)]
                    )
    return exchanges


def _monitor_backend(backend: ChildProcess, project: ProjectStore | None, deadline: float) -> None:
    memory, stages = [], Counter[str]()
    with httpx.Client(base_url=backend.url) as client:
        while time.monotonic() < deadline:
            time.sleep(1)
            with record_latency("`/health`"):
                client.get("/health").raise_for_status()
            memory.append(get_resident_memory_gb(backend))
            stages.update(
                progress.stage
                for job_type in JOB_NAMES
                if project and (progress := JobQueue(project, job_type).read_progress())
            )
    print("Peak GB in each tenth of the run:", *(f"{interval.max():.2f}" for interval in np.array_split(memory, 10)))
    if project:
        print(f"Job stages in {len(memory)} samples: {dict(stages)}")


def _send_overload(backend: ChildProcess, bodies: list[dict[str, Any]]) -> None:
    """Send 100 concurrent requests for images that the caches have evicted."""
    with httpx.Client(base_url=backend.url, timeout=60) as client, ThreadPoolExecutor(100) as pool:

        def post_predict(body: dict[str, Any]) -> None:
            response = client.post("/predict", json=body)
            latencies_ms[f"Overload, HTTP {response.status_code}"].append(1000 * response.elapsed.total_seconds())

        futures = [pool.submit(post_predict, body) for body in bodies[:: max(1, len(bodies) // 100)][:100]]
        while not all(future.done() for future in futures):
            with record_latency("`/health` in overload"):
                client.get("/health").raise_for_status()
            time.sleep(0.1)
        for future in futures:
            future.result()


def _compare_with_idle_backend(directory: Path, exchanges: list[Exchange]) -> None:
    with start_backend(directory, find_free_port(), {}) as backend, httpx.Client(base_url=backend.url) as client:
        backend.wait_until_healthy()
        match_count = sum(client.post("/predict", json=body).json() == response for body, response in exchanges)
    print(f"{match_count} of {len(exchanges)} polygons equal those of a new, otherwise idle backend.")


if __name__ == "__main__":
    typer.run(main)
