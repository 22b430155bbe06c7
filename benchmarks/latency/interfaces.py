"""Time the search for similar objects and the detector through Python, HTTP and the command line.

python -m benchmarks.latency.interfaces

The images are scikit-image's 24 coins at two sizes.
"""

import base64
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
from PIL import Image, ImageOps

from benchmarks.support.http_client import latencies_ms, record_latency
from benchmarks.support.tables import print_table
from fourclick import Segmenter, to_coco
from fourclick.demo.environment import get_sample_image_path
from fourclick.processes import find_free_port, start_backend

_SCALES = {"0.1 MP": 1, "12 MP": 10}
_EXAMPLE_BOX = np.array([304, 15, 366, 73])  # one coin, at scale 1


def main() -> None:
    for size_name, scale in _SCALES.items():
        with tempfile.TemporaryDirectory() as name:
            _time_interfaces(Path(name), scale)
        rows = [[f"{step}, {size_name}", f"{durations[-1] / 1000:.1f}"] for step, durations in latencies_ms.items()]
        print_table("Nothing cached|Seconds", rows)
        latencies_ms.clear()


def _time_interfaces(directory: Path, scale: int) -> None:
    labeled_path, image_path = directory / "labels/images/coins.jpg", directory / "unlabeled/coins.jpg"
    model_directory, box = directory / "model", (scale * _EXAMPLE_BOX).tolist()
    image = ImageOps.scale(Image.open(get_sample_image_path("coins.png")), scale)
    for path, pixels in ((labeled_path, image), (image_path, ImageOps.flip(image))):
        path.parent.mkdir(parents=True)
        pixels.save(path)

    segmenter = Segmenter()
    segmenter.find_similar(np.zeros((64, 64, 3), np.uint8), [(9, 9, 30, 30)])  # loads the networks
    with record_latency("Search: Python"):
        example = segmenter.segment(labeled_path, box=box)
        outlines = [example, *segmenter.find_similar(labeled_path, [example])]
    _run_command("Search", "segment", labeled_path, "--similar", "--box", ",".join(map(str, box)))

    document = {
        "images": [{"id": 1, "file_name": labeled_path.name, "width": image.width, "height": image.height}],
        "categories": [{"id": 1, "name": "Coin"}],
        "annotations": to_coco([replace(item, label="Coin") for item in outlines], 1, {"Coin": 1}),
    }
    (directory / "labels/annotations.json").write_text(json.dumps(document))
    _run_command("Fit to one image", "train", directory / "labels", "--detector-only", "--out", model_directory)

    segmenter = Segmenter(model_directory)
    segmenter.detect(np.zeros((64, 64, 3), np.uint8))
    with record_latency("Detection: Python"):
        detections = segmenter.detect(image_path)
    print(f"Of 24 coins, the search gives {len(outlines)} and the detector {len(detections)}.")
    output_path = directory / "predictions.json"
    _run_command("Detection", "preannotate", image_path.parent, "--model", model_directory, "--out", output_path)

    with start_backend(directory, find_free_port(), {}, "--model", str(model_directory)) as backend:
        backend.wait_until_healthy()
        for step, route, path, fields in (
            ("Search: HTTP, the server's first", "similar", labeled_path, {"obj_bbox": [box[:2], box[2:]]}),
            ("Detection: HTTP", "detect", image_path, {}),
        ):
            body = {"image": base64.b64encode(path.read_bytes()).decode(), **fields}
            with httpx.Client(trust_env=False, timeout=300) as client, record_latency(step):
                client.post(f"{backend.url}/cvat/{route}", json=body).raise_for_status()


def _run_command(step: str, *arguments: object) -> None:
    with record_latency(f"{step}: command line"):
        subprocess.run([sys.executable, "-m", "fourclick", *map(str, arguments)], check=True, capture_output=True)


if __name__ == "__main__":
    main()
