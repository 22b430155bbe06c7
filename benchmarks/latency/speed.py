"""Click latency over HTTP, start-up time and memory, compared with the official pipeline in the same run.

python -m benchmarks.latency.speed DATASET
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
import typer
from PIL import Image

from benchmarks.latency.sam_reference import OpenVinoReferenceSam, ReferenceSam
from benchmarks.support.http_client import (
    build_predict_request,
    get_resident_memory_gb,
    latencies_ms,
    parse_response_mask,
    print_median_latencies,
    record_latency,
    select_one_sample_per_image,
    serve_files,
    set_correction_target,
)
from fourclick import Segmenter
from fourclick.processes import find_free_port, start_backend
from ml_backend.engines.pytorch import has_bf16
from ml_backend.modeling.pretrained import SAM_LARGE, SAM_TINY
from ml_backend.structures.prompts import Prompt
from training.datasets import read_dataset
from training.evaluation.evaluator import EvaluationSample

LARGE_PIXELS = 48e6


def main(dataset: Path, images: int = 30, reference_images: int = 5) -> None:
    samples = select_one_sample_per_image(read_dataset(dataset).images, images)
    measure_server_latency(samples, {})
    _time_other_interfaces(samples)
    _time_references(samples[:reference_images])
    print_median_latencies()
    fourth_click_ms = np.array(latencies_ms["Fourth click, clicks 1 s apart"])
    is_prefetched = (
        fourth_click_ms
        < (np.median(latencies_ms["Correction"]) + np.median(latencies_ms["First polygon, nothing cached"])) / 2
    )
    print(f"Fourth clicks closer to a correction's latency than to a first polygon's: {is_prefetched.mean():.0%}")


def measure_server_latency(samples: list[EvaluationSample], settings: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        image_server_url = serve_files(directory)
        with start_backend(directory, find_free_port(), settings) as first_start:
            first_start.wait_until_healthy()
        with (
            start_backend(directory, find_free_port(), settings) as backend,
            httpx.Client(base_url=backend.url) as client,
        ):
            with record_latency("Second start, until /health responds"):
                backend.wait_until_healthy()
            for index, sample in enumerate(samples + samples[:5]):
                image, suffix = Image.open(sample.image_record.path).convert("RGB"), ""
                if index >= len(samples):
                    scale, suffix = (LARGE_PIXELS / image.width / image.height) ** 0.5, ", 48 MP"
                    image = image.resize((round(scale * image.width), round(scale * image.height)))
                for copy_index in (0, 1):  # the two files differ, so they share no cache entry
                    image.save(directory / f"{index}-{copy_index}.jpg", quality=92 + copy_index)
                _annotate(client, f"{image_server_url}/{index}", sample, suffix)
            print(f"Resident after all requests: {get_resident_memory_gb(backend):.2f} GB")


def _annotate(client: httpx.Client, url_prefix: str, sample: EvaluationSample, suffix: str) -> None:
    size = np.array([sample.image_record.width, sample.image_record.height])
    annotator = sample.create_annotator(jitter=0.005)

    responses: list[dict[str, Any]] = []

    def post_predict(
        name: str, prompts: tuple[Prompt, ...], copy_index: int = 0, corrects_last_polygon: bool = False
    ) -> np.ndarray:
        body = build_predict_request(sample.seed, f"{url_prefix}-{copy_index}.jpg", prompts, size)
        if corrects_last_polygon:
            set_correction_target(body, responses[-1])
        with record_latency(name + suffix):
            response = client.post("/predict", json=body)
        responses.append(response.raise_for_status().json())
        return parse_response_mask(responses[-1], size)

    prompts = annotator.sample_extreme_clicks()
    pred_mask = post_predict("First polygon, nothing cached", prompts)
    for _ in range(3):
        if prompt := annotator.sample_deepest_click(pred_mask, prompts):
            prompts += (prompt,)
            pred_mask = post_predict("Correction", prompts)
    if prompt := annotator.sample_deepest_click(pred_mask, prompts):
        post_predict("Correction of an accepted polygon", (prompt,), corrects_last_polygon=True)
    post_predict("Opening a task", (), 1)
    extremes = tuple(prompts[index] for index in annotator.rng.permutation(4))
    for count in (1, 2, 3, 4):
        time.sleep(1)
        post_predict("Fourth click, clicks 1 s apart" if count == 4 else "Clicks 1 to 3", extremes[:count], 1)
    if prompt := annotator.sample_deepest_click(np.zeros_like(pred_mask), ()):
        post_predict("One click inside, task opened before", (prompt,), 1)


def _time_other_interfaces(samples: list[EvaluationSample]) -> None:
    segmenter = Segmenter()
    for index, sample in enumerate(samples):
        points = [prompt.points[0] for prompt in sample.create_annotator().sample_extreme_clicks()]
        with record_latency("Python: first polygon"):
            segmenter.segment(sample.image_record.path, extreme=points)
        if index < 3:
            for arguments in (
                ["--help"],
                ["segment", str(sample.image_record.path), *(f"--extreme={x},{y}" for x, y in points)],
            ):
                with record_latency(f"`fourclick {arguments[0]}`"):
                    subprocess.run([sys.executable, "-m", "fourclick", *arguments], check=True, capture_output=True)


def _time_references(samples: list[EvaluationSample]) -> None:
    for name, create_reference in (
        ("Large in float32, as the official backend", lambda: ReferenceSam(SAM_LARGE, False)),
        ("tiny in torch", lambda: ReferenceSam(SAM_TINY, has_bf16(torch.device("cpu")))),
        ("tiny with its encoder on OpenVINO", lambda: OpenVinoReferenceSam(SAM_TINY)),
    ):
        reference = create_reference()
        for sample in samples:
            size = (sample.image_record.width, sample.image_record.height)
            point = sample.create_annotator().sample_extreme_clicks()[0].points[0]
            with record_latency(f"Reference: {name}, first mask"):
                embedding = reference.embed_image(sample.image_record.path)
                reference.predict_brush_rle(embedding, point, size)
            for _ in range(6 if name == "tiny in torch" else 0):
                with record_latency(f"Reference: {name}, decoder on a cached embedding"):
                    reference.predict_brush_rle(embedding, point, size)


if __name__ == "__main__":
    typer.run(main)
