"""Latency from mouse release to the drawn polygon, in a real Label Studio in Chromium.

python -m benchmarks.latency.editor DATASET [--images N] [--model DIR] [--screenshots DIR]
"""

import secrets
import shutil
import tempfile
from pathlib import Path

import numpy as np
import typer
from playwright.sync_api import sync_playwright

from benchmarks.support.editor_driver import ANNOTATION_JS, EditorDriver, launch_chromium
from benchmarks.support.http_client import latencies_ms, print_median_latencies, select_one_sample_per_image
from fourclick.label_studio.connect import Connector
from fourclick.processes import Account, find_free_port, start_backend, start_label_studio
from ml_backend.settings import read_settings
from training.datasets import read_dataset

_CLICK_INTERVAL_MS = 800
_MEASUREMENT_NAMES = (None, None, None, "Fourth click", "Correction")
# `window.latency` resolves at the frame after the one in which the suggestion's points change, or after 5 s.
_START_TIMER_JS = f"""() => {{
    const serialize = () => JSON.stringify([...{ANNOTATION_JS}.suggestions.values()].map(r => r.points?.map(p => p.x)));
    const initialPoints = serialize();
    window.latency = new Promise(resolve => addEventListener("pointerup", event => {{
        const poll = () => requestAnimationFrame(
            [initialPoints, "[]"].includes(serialize()) && performance.now() < event.timeStamp + 5000
                ? poll : () => resolve(performance.now() - event.timeStamp));
        poll();
    }}, {{once: true, capture: true}}));
}}"""


def main(dataset: Path, images: int = 8, model: Path | None = None, screenshots: Path | None = None) -> None:
    account = Account("benchmark@example.com", secrets.token_urlsafe(12), secrets.token_hex(20))
    with (
        tempfile.TemporaryDirectory() as directory,
        start_label_studio(Path(directory), find_free_port(), account, True) as label_studio,
    ):
        url = label_studio.url
        settings = read_settings(label_studio_url=url, label_studio_api_key=account.token, model_dir=directory)
        options = ["--model", str(model.resolve())] if model else []
        with (
            start_backend(Path(directory), find_free_port(), settings.to_environment(), *options) as backend,
            sync_playwright() as playwright,
        ):
            label_studio.wait_until_healthy()
            backend.wait_until_healthy()
            connector = Connector(settings, backend.url)
            browser = launch_chromium(playwright, shutil.which("chromium"))
            for sample in select_one_sample_per_image(read_dataset(dataset).images, images):
                record, annotator = sample.image_record, sample.create_annotator()
                project_id = _create_project(connector, record.path)
                editor = EditorDriver(browser, url, account, project_id, script=True, auto_accept=False)
                clicks = annotator.sample_extreme_clicks()
                clicks += tuple(filter(None, [annotator.sample_spread_contour_click(annotator.gt_mask, clicks)]))
                for click, measurement_name in zip(clicks, _MEASUREMENT_NAMES, strict=True):
                    editor.page.wait_for_timeout(_CLICK_INTERVAL_MS)
                    if measurement_name:
                        editor.page.evaluate(_START_TIMER_JS)
                    editor.click(np.clip(click.points[0], 2, (record.width - 2, record.height - 2)).tolist())
                    if measurement_name:
                        latencies_ms[measurement_name].append(editor.evaluate("window.latency"))
                if screenshots:
                    editor.page.screenshot(path=screenshots / f"{sample.seed}.png")
                editor.page.context.close()
    print_median_latencies()


def _create_project(connector: Connector, image_path: Path) -> int:
    project_id = connector.create_project("Benchmark", "Object", False)
    files = {image_path.name: (image_path.name, image_path.read_bytes())}
    connector.client.request_json("POST", f"api/projects/{project_id}/import", files=files)
    connector.register_backend(project_id)
    return project_id


if __name__ == "__main__":
    typer.run(main)
