import json

import numpy as np
import shapely
from PIL import Image

from tests.support.cli import run_cli
from tests.support.in_process_cli import invoke_cli
from tests.support.synthetic_image import ELLIPSE, compute_extreme_points, polygon_iou, render_pixels


def test_segment_command_prints_geojson_offline(pipeline, synthetic_image_path, tmp_path):
    overlay_path = tmp_path / "overlay.png"
    click_options = [f"--extreme={x},{y}" for x, y in compute_extreme_points(ELLIPSE)]
    process = run_cli("segment", synthetic_image_path, *click_options, "--overlay", overlay_path, HF_HUB_OFFLINE="1")
    assert polygon_iou(shapely.from_geojson(process.stdout), ELLIPSE) > 0.97
    assert 0.8 < json.loads(process.stdout)["properties"]["score"] <= 1
    assert (np.asarray(Image.open(overlay_path)) != render_pixels()).any()


def test_segment_command_reports_missing_image():
    exit_code, output = invoke_cli("segment", "missing.png", "--positive", "1,1")
    assert exit_code == 1
    assert "missing.png cannot be read" in output
