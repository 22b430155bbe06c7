"""Several backend replicas that share one MODEL_DIR."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import httpx
import shapely

from fourclick.processes import ChildProcess, find_free_port, start_backend
from ml_backend.modeling.checkpoint import copy_component
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from tests.support.e2e import CREDENTIALS, skip_unless
from tests.support.model_versions import add_version
from tests.support.predict_requests import build_click, build_extreme_clicks, build_predict_request
from tests.support.synthetic_image import ELLIPSE, RECTANGLE, encode_image, parse_polygon, polygon_iou
from tests.support.waiting import wait_until

NEGATIVE_POINTS = [(635, 75), (825, 205)]
DEPLOYMENT_GUIDE_PATH = Path(__file__).parents[2] / "docs" / "deploying.md"


def start_nginx(directory, replicas):
    """Start nginx with the configuration in docs/deploying.md."""
    guide = DEPLOYMENT_GUIDE_PATH.read_text(encoding="utf-8")
    http_config, port = re.search(r"```nginx\n(upstream.*?)```", guide, re.DOTALL)[1], find_free_port()
    addresses = iter([*(replica.url.removeprefix("http://") for replica in replicas), f"127.0.0.1:{port}"])
    http_config = re.sub(r"[\d.]+:9090", lambda _: next(addresses), http_config)
    temp_paths = "".join(f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {} "
        f"http {{ access_log off; {temp_paths} {http_config} }}"
    )
    command = [shutil.which("nginx"), "-p", str(directory), "-c", "nginx.conf", "-e", "stderr"]
    proxy = ChildProcess("nginx", command, {}, port, directory / "nginx.log")
    proxy.url += "/p1"
    return proxy


def test_nginx_routes_project_to_one_replica_and_fails_over(mock_label_studio, tmp_path):
    skip_unless(shutil.which("nginx"), "nginx is not on the PATH.")
    mock_label_studio.files["scene.png"] = encode_image()
    environment = CREDENTIALS | {"MODEL_DIR": str(tmp_path / "models")}
    with ExitStack() as stack:
        replicas = []
        for name in ("first", "second"):
            (tmp_path / name).mkdir()
            replicas.append(stack.enter_context(start_backend(tmp_path / name, find_free_port(), environment)))
        for replica in replicas:
            replica.wait_until_healthy()
        proxy = stack.enter_context(start_nginx(tmp_path, replicas))
        proxy.wait_until_healthy()
        client = stack.enter_context(httpx.Client(base_url=proxy.url, auth=tuple(CREDENTIALS.values()), timeout=60))

        def post_predict(clicks, **options):
            response = client.post("predict", json=build_predict_request("/data/scene.png", clicks, **options))
            return response.json()["results"][0]["result"][0]

        # The padding exceeds nginx's default body size limit.
        first_region = post_predict(build_extreme_clicks(RECTANGLE), padding="x" * 2**21)
        second_region = post_predict([build_click(NEGATIVE_POINTS[0], positive=False)], draft=[first_region])
        assert second_region["id"] == first_region["id"]

        (active_replica,) = (replica for replica in replicas if "/predict" in client.get(f"{replica.url}/metrics").text)
        active_replica.process.terminate()
        assert active_replica.process.wait() == 0
        third_region = post_predict([build_click(NEGATIVE_POINTS[1], positive=False)], draft=[second_region])
        assert third_region["id"] == first_region["id"]
        assert third_region["meta"]["fourclick"]["clicks"] == 6
        assert polygon_iou(parse_polygon(third_region), RECTANGLE) > 0.6
        assert not parse_polygon(third_region).intersects(shapely.MultiPoint(NEGATIVE_POINTS))

        task_ids = [mock_label_studio.add_notched_disc_task(seed, finished=False) for seed in range(2)]
        body = build_predict_request("", None) | {"tasks": [mock_label_studio.tasks[task_id] for task_id in task_ids]}
        assert client.post("predict", json=body).json() == {"results": [[], []]}
        wait_until(lambda: mock_label_studio.count_fourclick_predictions() == [1, 1])
        assert mock_label_studio.project["title"] in client.get("status").text


def test_replicas_compile_and_serve_trained_segmenter(trained_model, make_client, image_server, tmp_path):
    body = build_predict_request(f"{image_server.url}/scene.png", build_extreme_clicks(ELLIPSE))
    (base_prediction,) = make_client().post("/predict", json=body).json["results"]
    copy_component(trained_model.directory, tmp_path / "staging", "model")
    version = add_version(ProjectStore(read_settings().store_directory, 1), tmp_path / "staging")
    for replica in (make_client(), make_client()):
        (prediction,) = replica.post("/predict", json=body).json["results"]
        assert prediction["model_version"] == version
        assert prediction["result"][0]["value"] != base_prediction["result"][0]["value"]
