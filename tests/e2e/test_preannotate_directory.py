"""`fourclick preannotate DIRECTORY` with a trained detector, locally and on a Ray cluster."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.support.cli import run_cli
from tests.support.notched_discs import LABEL
from tests.support.waiting import wait_until
from training.datasets import read_dataset
from training.evaluation.mask_metrics import compute_iou

IMAGE_COUNT = 6
CLUSTER_SCRIPT = """
import json, sys
from ray.cluster_utils import Cluster
cluster = Cluster()
options = {"object_store_memory": 200_000_000, "num_gpus": 0, "node_ip_address": "127.0.0.1"}
cluster.add_node(num_cpus=0, include_dashboard=False, **options)
nodes = [cluster.add_node(num_cpus=1, **options) for _ in range(2)]
print(json.dumps([cluster.address, [node.all_processes["raylet"][0].process.pid for node in nodes]]), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def local_run(notched_disc_dataset, trained_model, tmp_path_factory):
    """Pre-annotate IMAGE_COUNT of the dataset's images and one truncated file, without Ray."""
    directory = tmp_path_factory.mktemp("preannotation")
    (directory / "images").mkdir()
    for index in range(IMAGE_COUNT):
        shutil.copy(notched_disc_dataset / "images" / f"{index}.png", directory / "images")
    (directory / "images" / "truncated.png").write_bytes((directory / "images" / "0.png").read_bytes()[:999])
    # After so short a training run, false positives near the default threshold depend on the CPU's rounding.
    arguments = ["preannotate", str(directory), "--model", str(trained_model.directory), "--threshold", "0.5"]
    output_path = directory / "local.json"
    process = run_cli(*arguments, "--out", output_path)
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(arguments=arguments, output_path=output_path, process=process)


@pytest.fixture
def ray_cluster(tmp_path_factory):
    """Start a head node and two worker nodes on loopback."""
    # Without a cluster config in HOME, Ray would query cloud metadata services.
    home_directory = tmp_path_factory.mktemp("ray")
    (home_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = os.environ | {
        "HOME": str(home_directory),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # restricts Ray to loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    command = [sys.executable, "-c", CLUSTER_SCRIPT]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        address, raylet_pids = json.loads(process.stdout.readline())
        yield SimpleNamespace(address=address, raylets=list(map(psutil.Process, raylet_pids)), environment=environment)


def is_running_task(raylet):
    with suppress(psutil.NoSuchProcess):
        return any("ray::_process_requests" in " ".join(child.cmdline()) for child in raylet.children(recursive=True))
    return False


def test_preannotate_directory_reports_unreadable_image(local_run):
    assert "truncated.png: " in local_run.process.stderr
    assert "1 could not be read" in local_run.process.stdout


def test_preannotate_directory_writes_scored_coco_instances(local_run, notched_disc_dataset):
    gt_instances = {image.path.name: image.instances[0] for image in read_dataset(notched_disc_dataset).images}
    images = read_dataset(local_run.output_path).images
    assert [[instance.label for instance in image.instances] for image in images] == [[LABEL]] * IMAGE_COUNT
    for image in images:
        assert compute_iou(image.instances[0].decode_mask(), gt_instances[image.path.name].decode_mask()) > 0.7
    for annotation in json.loads(local_run.output_path.read_text())["annotations"]:
        assert 0 < annotation["score"] <= 1


def test_preannotate_directory_on_ray_matches_local_run_after_node_failure(local_run, ray_cluster, tmp_path):
    output_path = tmp_path / "ray.json"
    arguments = [*local_run.arguments, "--out", output_path, "--ray-address", ray_cluster.address]
    with subprocess.Popen([sys.executable, "-m", "fourclick", *arguments], env=ray_cluster.environment) as driver:
        try:
            wait_until(lambda: driver.poll() is not None or all(map(is_running_task, ray_cluster.raylets)), 90)
            assert driver.poll() is None
            failing_raylet = ray_cluster.raylets[0]
            for process in (*failing_raylet.children(recursive=True), failing_raylet):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            assert driver.wait(180) == 0
        finally:
            driver.kill()
    expected, actual = (json.loads(path.read_text()) for path in (local_run.output_path, output_path))
    assert len(actual["images"]) == IMAGE_COUNT
    np.testing.assert_allclose(
        [annotation["bbox"] for annotation in actual["annotations"]],
        [annotation["bbox"] for annotation in expected["annotations"]],
        atol=1,
    )
