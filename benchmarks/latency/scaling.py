"""HTTP click latency as a function of image size, object size, click count and draft size.

python -m benchmarks.latency.scaling DATASET
"""

import base64
import tempfile
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import typer
from PIL import Image

from benchmarks.support.http_client import (
    build_predict_request,
    get_resident_memory_gb,
    parse_response_mask,
    print_median_latencies,
    record_latency,
    select_one_sample_per_image,
    serve_files,
)
from fourclick.processes import find_free_port, start_backend
from ml_backend.structures.prompts import Click, ClickType, PromptSequence
from training.datasets import read_dataset
from training.evaluation.evaluator import EvaluationSample
from training.evaluation.mask_metrics import compute_distance_transform

BRUSH_CONFIG = """<View><Image name="image" value="$image"/>
<BrushLabels name="mask" toName="image"><Label value="Object"/></BrushLabels>
<KeyPoint name="inside" toName="image" smartOnly="true"/><KeyPoint name="outline" toName="image" smartOnly="true"/>
</View>"""
_IMAGE_AND_OBJECT_SIZES = ((0.3, 20), (0.3, 300), (12, 20), (12, 1000), (48, 5000), (100, 20), (100, 5000))
"""Pairs of megapixels and the object's longer side in pixels."""
_task_ids = count(1)


class ScaledImage:
    """The sample's image, scaled so that its object has `object_size` px, and padded or cropped to `megapixels`."""

    def __init__(
        self, sample: EvaluationSample, megapixels: float, object_size: int, directory: Path, image_server_url: str
    ) -> None:
        self.annotator, self.task_id = sample.create_annotator(), next(_task_ids)
        box = self.annotator.gt_box
        self.size = np.rint(np.array([4, 3]) * (megapixels * 1e6 / 12) ** 0.5).astype(int)
        self.scale = object_size / max(box.width, box.height)
        self.shift = np.rint(self.size / 2 - self.scale * np.mean(box.points, 0)).astype(int)
        source_image, image = Image.open(sample.image_record.path), Image.new("RGB", self.size.tolist(), "grey")
        image.paste(
            source_image.resize(np.rint(np.multiply(source_image.size, self.scale)).astype(int).tolist()),
            self.shift.tolist(),
        )
        self.path, self.url = directory / f"{self.task_id}.jpg", f"{image_server_url}/{self.task_id}.jpg"
        image.save(self.path, quality=90)

    def transform_clicks(self, prompts: PromptSequence) -> PromptSequence:
        points = (np.clip(np.array(prompt.points[0]) * self.scale + self.shift, 0, self.size) for prompt in prompts)
        return tuple(
            Click(click.click_type, *point.tolist())
            for click, point in zip(prompts, points, strict=True)
            if isinstance(click, Click)
        )

    def build_request(self, prompts: PromptSequence) -> dict[str, Any]:
        return build_predict_request(self.task_id, self.url, prompts, self.size)


def main(dataset: Path, images: int = 3) -> None:
    samples = select_one_sample_per_image(read_dataset(dataset).images, images)
    with tempfile.TemporaryDirectory() as name, start_backend(Path(name), find_free_port(), {}) as backend:
        directory, client = Path(name), httpx.Client(base_url=backend.url, timeout=120)
        image_server_url = serve_files(directory)
        backend.wait_until_healthy()
        for sample in samples:
            for megapixels, object_size in _IMAGE_AND_OBJECT_SIZES:
                _time_size(
                    client,
                    ScaledImage(sample, megapixels, object_size, directory, image_server_url),
                    f"{object_size} px in {megapixels} MP",
                )
            _time_many_clicks(client, ScaledImage(sample, 2, 600, directory, image_server_url))
            _time_many_regions(client, ScaledImage(sample, 12, 300, directory, image_server_url))
        print(f"Resident after all requests: {get_resident_memory_gb(backend):.2f} GB")
    print_median_latencies()


def _post_timed(client: httpx.Client, name: str, body: dict[str, Any], route: str = "/predict") -> dict[str, Any]:
    request = client.build_request("POST", route, json=body)
    with record_latency(name):
        response = client.send(request)
    return response.raise_for_status().json()


def _time_size(client: httpx.Client, scaled_image: ScaledImage, name: str) -> None:
    annotator = scaled_image.annotator
    prompts = annotator.sample_extreme_clicks()
    _post_timed(client, f"{name}: first polygon", scaled_image.build_request(scaled_image.transform_clicks(prompts)))
    for step, config in (("correction", None), ("correction", None), ("correction, as a brush", BRUSH_CONFIG)):
        prompts += tuple(filter(None, [annotator.sample_random_click(annotator.gt_mask, prompts)]))
        body = scaled_image.build_request(scaled_image.transform_clicks(prompts))
        _post_timed(client, f"{name}: {step}", body | {"label_config": config or body["label_config"]})
    frame = {"image": base64.b64encode(scaled_image.path.read_bytes()).decode()}
    points = [prompt.points[0] for prompt in scaled_image.transform_clicks(prompts[:4])]
    for step in ("first mask", "the same again"):
        _post_timed(client, f"{name}: CVAT, {step}", frame | {"pos_points": points, "neg_points": []}, "/cvat/extreme")


def _time_many_clicks(client: httpx.Client, scaled_image: ScaledImage) -> None:
    annotator = scaled_image.annotator
    prompts = annotator.sample_extreme_clicks()
    _post_timed(client, "Any other first polygon", scaled_image.build_request(scaled_image.transform_clicks(prompts)))
    while len(prompts) < 200:
        prompts += tuple(filter(None, [annotator.sample_random_click(annotator.gt_mask, prompts)]))
        name = f"Click {len(prompts)}" if len(prompts) in (5, 20, 200) else "Any other click up to 200"
        _post_timed(client, name, scaled_image.build_request(scaled_image.transform_clicks(prompts)))
    _post_timed(
        client,
        "200 clicks at once, none seen before",
        scaled_image.build_request(scaled_image.transform_clicks(prompts[:4] + prompts[:3:-1])),
    )


def _time_many_regions(client: httpx.Client, scaled_image: ScaledImage) -> None:
    """Time a negative click on one finished polygon in a draft with other polygons of 60 vertices."""
    response = _post_timed(
        client,
        "Any other first polygon",
        scaled_image.build_request(scaled_image.transform_clicks(scaled_image.annotator.sample_extreme_clicks())),
    )
    (target_region,), pred_mask = response["results"][0]["result"], parse_response_mask(response, scaled_image.size)
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    ring = 0.8 * np.stack([np.cos(angles), np.sin(angles)], 1) + 1
    others = [
        target_region
        | {
            "id": f"r{index}",
            "value": target_region["value"] | {"points": (ring + 2 * np.array(divmod(index, 50))).tolist()},
        }
        for index in range(499)
    ]
    near_edge = np.argwhere(np.rint(compute_distance_transform(pred_mask)) == 4)[:, ::-1]
    click_positions = near_edge[np.linspace(0, len(near_edge) - 1, 9).astype(int)].reshape(3, 3, 2).tolist()
    for region_count, clicks in zip((1, 50, 500), click_positions, strict=True):
        for x, y in clicks:
            body = scaled_image.build_request((Click(ClickType.NEGATIVE, x, y),))
            draft_items = [target_region, *others[: region_count - 1], *body["params"]["context"]["result"]]
            body["tasks"][0]["drafts"] = [{"user": "a", "result": draft_items}]
            if not _post_timed(client, f"Correcting one of {region_count} regions", body)["results"][0]["result"]:
                raise SystemExit("Expected a corrected polygon for the negative click, got no result.")


if __name__ == "__main__":
    typer.run(main)
