"""Format an evaluation summary as text or as a self-contained HTML page."""

import base64
import io
from html import escape
from typing import Any

import numpy as np
import shapely
from PIL import Image

from ml_backend.formats.images import read_image
from ml_backend.formats.visualization import MAGENTA, draw_overlay
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.prompts import Click
from ml_backend.transforms.crop_selection import MASK_CROP_MARGIN
from training.evaluation.evaluator import CORRECTION_COUNT, EvaluationSample

_WORST_SAMPLE_COUNT = 12
_THUMBNAIL_SIZE = 420
_CURVE_COLORS = ("#1565c0", "#e65100", "#2e7d32", "#6a1b9a", "#c62828", "#00838f", "#827717", "#4e342e", "#37474f")
_METRIC_LABELS = {
    "objects": "Objects",
    "iou": "IoU from four extreme clicks",
    "dice": "Dice",
    "boundary_iou": "Boundary IoU",
    "median_vertices": "Vertices, median",
    "noc85": "Positive and negative clicks to IoU 0.85",
    "noc90": "Positive and negative clicks to IoU 0.90",
    "clicks": "Clicks to IoU 0.90, extreme ones first",
    "hand_clicks": "Clicks to draw by hand",
    "speed_up": "Times fewer clicks than by hand",
    "score_rank_correlation": "Rank correlation of score and IoU",
}
_STYLESHEET = """body{font:15px system-ui,sans-serif;max-width:1100px;margin:2em auto;padding:0 1em;color:#222}
td{padding:3px 24px 3px 0;border-bottom:1px solid #ddd}figure{display:inline-block;margin:6px;width:340px}
img{width:340px;height:260px;object-fit:contain;background:#eee}figcaption{overflow-wrap:anywhere}"""


def format_text_report(summary: dict[str, Any]) -> str:
    lines = [f"{label:44}{value}" for label, value in _format_metric_rows(summary)]
    if curves := summary["iou_after_corrections"]:
        lines += [
            "",
            f"{'IoU after corrections':22}" + "".join(f"{count:7}" for count in range(CORRECTION_COUNT + 1)),
        ]
        lines += [f"{policy:22}" + "".join(f"{value:7.3f}" for value in curve) for policy, curve in curves.items()]
    return "\n".join(lines)


def format_html_report(
    dataset_name: str, summary: dict[str, Any], samples: list[EvaluationSample], task_url_prefix: str | None = None
) -> str:
    """Render the metrics, the IoU curves, and overlays of the samples with the lowest IoU.

    Each overlay links to `task_url_prefix` followed by its task id, if both are known.
    """
    rows = [
        *_format_metric_rows(summary),
        *((note.capitalize(), str(count)) for note, count in summary["notes"].items()),
    ]
    table = "".join(f"<tr><td>{escape(label)}<td>{escape(value)}" for label, value in rows)
    curves = summary["iou_after_corrections"]
    worst_samples = sorted(samples, key=lambda sample: sample.scores["iou"])[:_WORST_SAMPLE_COUNT]
    title = escape(dataset_name)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLESHEET}</style>'
        f"<h1>{escape(summary['model'])} on {title}</h1><table>{table}</table>"
        + (f"<h2>IoU after each correction</h2>{_render_iou_chart(curves)}" if curves else "")
        + "<h2>Worst cases</h2><p>Green is the polygon, magenta the ground truth, and yellow the four clicks.</p>"
        + "".join(_render_sample_figure(sample, task_url_prefix) for sample in worst_samples)
    )


def _format_metric_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    metrics = ((label, summary[key]) for key, label in _METRIC_LABELS.items() if summary.get(key) is not None)
    rows = [(label, f"{value:.3g}" if isinstance(value, float) else str(value)) for label, value in metrics]
    for threshold, result in summary.get("vertex_corrections", {}).items():
        speed_up = f", {result['speed_up']:.3g} times fewer than by hand" if result["speed_up"] else ""
        value = f"IoU {result['iou']:.3g}, {result['clicks']:.3g} clicks{speed_up}"
        rows.append((f"Vertices corrected at T = {threshold}", value))
    for class_name, result in summary["classes"].items():
        clicks = f", clicks to IoU 0.90: {result['clicks']:.3g}" if "clicks" in result else ""
        rows.append((f"Class {class_name} ", f"objects: {result['objects']}, IoU: {result['iou']:.3g}{clicks}"))
    return rows


def _render_iou_chart(curves: dict[str, list[float]]) -> str:
    """Plot IoU against the correction count as inline SVG, with one line per policy."""
    min_iou = np.min(list(curves.values())) - 0.005
    max_iou = np.max(list(curves.values())) + 0.005

    def to_svg_coords(count: float, iou: float) -> tuple[int, int]:
        return round(60 + 480 * count / CORRECTION_COUNT), round(260 - 240 * (iou - min_iou) / (max_iou - min_iou))

    elements = []
    for count in range(CORRECTION_COUNT + 1):
        x, _ = to_svg_coords(count, min_iou)
        elements.append(f'<text x="{x - 4}" y="284">{count}</text>')
    for iou in np.linspace(min_iou, max_iou, 5):
        _, y = to_svg_coords(0, iou)
        elements.append(f'<path d="M60 {y}H540" stroke="#ddd"/><text x="4" y="{y + 5}">{iou:.3f}</text>')
    for index, ((policy, curve), color) in enumerate(zip(curves.items(), _CURVE_COLORS, strict=False)):
        points = " ".join("{},{}".format(*to_svg_coords(*point)) for point in enumerate(curve))
        elements.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2"/>')
        elements.append(f'<text x="560" y="{30 + 22 * index}" fill="{color}">{escape(policy)}</text>')
    return f'<svg viewBox="0 0 700 290" width="700" role="img">{"".join(elements)}</svg>'


def _render_sample_figure(sample: EvaluationSample, task_url_prefix: str | None) -> str:
    record = sample.image_record
    gt_shape = mask_to_polygons(sample.instance.decode_mask())
    crop = CropRegion.from_box(
        Box(*shapely.GeometryCollection([gt_shape, sample.shape]).bounds), MASK_CROP_MARGIN, record.width, record.height
    )
    size = np.array([crop.width, crop.height]) * _THUMBNAIL_SIZE // max(crop.width, crop.height) + 1

    def to_thumbnail_coords(points: np.ndarray) -> np.ndarray:
        return crop.normalize_coords(points) * size

    thumbnail = np.asarray(Image.fromarray(read_image(record.path)[crop.slices]).resize(size.tolist()))
    clicks = tuple(
        Click(prompt.click_type, *to_thumbnail_coords(np.array([prompt.x, prompt.y])))
        for prompt in sample.prompts
        if isinstance(prompt, Click)
    )
    thumbnail = draw_overlay(thumbnail, shapely.transform(gt_shape, to_thumbnail_coords), (), MAGENTA)
    thumbnail = draw_overlay(thumbnail, shapely.transform(sample.shape, to_thumbnail_coords), clicks)
    buffer = io.BytesIO()
    Image.fromarray(thumbnail).save(buffer, "JPEG", quality=88)
    caption = escape(f"IoU {sample.scores['iou']:.2f}: {sample.instance.label} in {record.path.name}")
    data_url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    link = ""
    if task_url_prefix and record.task_id is not None:
        link = f' (<a href="{escape(task_url_prefix)}{record.task_id}">task {record.task_id}</a>)'
    return f'<figure><img alt="{caption}" src="{data_url}"><figcaption>{caption}{link}</figcaption></figure>'
