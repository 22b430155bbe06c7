"""CVAT functions with a trained detector."""

import base64
import json
import runpy
from types import SimpleNamespace

import numpy as np
import shapely
import yaml
from cvat_sdk.auto_annotation import DetectionFunctionSpec
from PIL import Image

from fourclick.cvat import detect
from fourclick.processes import find_free_port, start_backend
from tests.support import notched_discs
from tests.support.cli import run_cli
from tests.support.cvat_masks import compute_cvat_mask_iou
from tests.support.synthetic_image import compute_extreme_points, encode_image, polygon_iou

CREDENTIALS = {"BASIC_AUTH_USER": "team", "BASIC_AUTH_PASS": "pässword"}
PIXELS, EXPECTED_SHAPE = notched_discs.generate_notched_disc(77)
FRAME = {"image": base64.b64encode(encode_image(Image.fromarray(PIXELS))).decode()}


def call_handler(function_directory, body):
    """Call a generated handler as Nuclio does, and return the status code and the JSON body."""
    handler = runpy.run_path(function_directory / "main.py")["handler"]
    response = handler(SimpleNamespace(Response=SimpleNamespace), SimpleNamespace(body=body))
    return response.status_code, json.loads(response.body)


def compute_polygon_iou(flat_points):
    return polygon_iou(shapely.Polygon(np.reshape(flat_points, (-1, 2))), EXPECTED_SHAPE)


def generate_functions(output_directory, model_directory, *options):
    return run_cli("cvat", "--out", output_directory, "--model", model_directory, *options, **CREDENTIALS).stdout


def test_nuclio_handlers_forward_to_backend(trained_model, tmp_path, monkeypatch):
    with start_backend(tmp_path, find_free_port(), CREDENTIALS, "--model", str(trained_model.directory)) as backend:
        generate_functions(tmp_path, trained_model.directory, "--backend-url", backend.url)
        backend.wait_until_healthy()
        assert call_handler(tmp_path / "points", FRAME)[0] == 401
        for name, value in CREDENTIALS.items():
            monkeypatch.setenv(name, value)
        points_by_route = {
            "extreme": compute_extreme_points(EXPECTED_SHAPE),
            "points": [EXPECTED_SHAPE.point_on_surface().coords[0]],
        }
        for route, points in points_by_route.items():
            (mask,) = call_handler(tmp_path / route, json.dumps(FRAME | {"pos_points": points}).encode())[1]["shapes"]
            assert compute_cvat_mask_iou(mask["points"], EXPECTED_SHAPE, notched_discs.SIZE) > 0.7
        box_corners = np.reshape(EXPECTED_SHAPE.bounds, (2, 2)).tolist()
        example = call_handler(tmp_path / "similar", FRAME | {"obj_bbox": box_corners})[1]["shapes"][0]
        assert compute_cvat_mask_iou(example["points"], EXPECTED_SHAPE, notched_discs.SIZE) > 0.7
        (polygon,) = call_handler(tmp_path / "detect", FRAME)[1]
        assert polygon["label"] == notched_discs.LABEL
        assert compute_polygon_iou(polygon["points"]) > 0.7
        assert call_handler(tmp_path / "detect", FRAME | {"threshold": 1}) == (200, [])
    assert call_handler(tmp_path / "detect", FRAME)[0] == 502


def test_cvat_command_writes_function_configs_without_credentials(trained_model, tmp_path):
    commands = generate_functions(tmp_path, trained_model.directory).splitlines()[1:]
    assert [command.split(" --")[0] for command in commands] == ["nuctl create project cvat"] + ["nuctl deploy"] * 4
    configs = {path.parent.name: yaml.safe_load(path.read_text()) for path in tmp_path.glob("*/function.yaml")}
    annotations = {route: config["metadata"]["annotations"] for route, config in configs.items()}
    assert [label["name"] for label in json.loads(annotations["detect"]["spec"])] == [notched_discs.LABEL]
    assert (annotations["extreme"]["min_pos_points"], annotations["extreme"]["version"]) == ("4", "2")
    assert len({config["spec"]["triggers"]["http"]["attributes"]["port"] for config in configs.values()}) == 4
    assert not any("ssword" in path.read_text() for path in tmp_path.glob("*/*.[jy]*"))


def test_detection_function_returns_labeled_polygon(trained_model):
    function = detect.create(model=str(trained_model.directory))
    (polygon,) = function.detect(SimpleNamespace(conf_threshold=None), Image.fromarray(PIXELS))
    assert isinstance(function.spec, DetectionFunctionSpec)
    assert function.spec.labels[polygon.label_id].name == notched_discs.LABEL
    assert compute_polygon_iou(polygon.points) > 0.7
