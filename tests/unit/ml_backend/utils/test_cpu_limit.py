import math
import os

import cv2
import pytest

from ml_backend.engines.openvino import OpenVinoEngine
from ml_backend.utils import cpu_limit
from ml_backend.utils.cpu_limit import apply_thread_limit, get_thread_limit

CORE_COUNT = 64
V1_MEMBERSHIP = "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n0::/"


def build_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": f"{quota}\n", f"{directory}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Simulate a host with CORE_COUNT cores. Return a function that writes its cgroup files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(CORE_COUNT), raising=False)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cpu_limit, "_cpu_share", math.inf)
    monkeypatch.setattr(cpu_limit, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu_limit, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")

    def write_files(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    opencv_thread_count = cv2.getNumThreads()
    yield write_files
    cv2.setNumThreads(opencv_thread_count)


@pytest.mark.parametrize(
    ("membership", "files", "expected_limit"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "25000 100000\n"}, 1),
        ("0::/", {"cpu.max": "125000 50000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/", {"cpu.max": "9900000 100000\n"}, None),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000\n", "pod/app/cpu.max": "800000 100000\n"}, 4),
        (V1_MEMBERSHIP, build_v1_files("cpu", 300000), 3),
        (V1_MEMBERSHIP, build_v1_files("cpu", -1) | build_v1_files("cpu/docker/abc", 500000), 5),
        (V1_MEMBERSHIP, build_v1_files("cpu", -1) | build_v1_files("cpu/other", 100000), None),
    ],
)
def test_get_thread_limit_reads_lowest_quota(write_cgroups, membership, files, expected_limit):
    write_cgroups(membership, files)
    assert get_thread_limit() == expected_limit


def test_get_thread_limit_is_none_without_cgroups(write_cgroups):
    assert get_thread_limit() is None


@pytest.mark.parametrize(("cpu_share", "expected_count"), [(1.0, 1), (8.0, 4)])
def test_apply_thread_limit_uses_lower_of_share_and_quota(write_cgroups, cpu_share, expected_count):
    write_cgroups("0::/", {"cpu.max": "400000 100000"})
    apply_thread_limit(cpu_share)
    assert os.environ["OMP_NUM_THREADS"] == str(expected_count)
    assert cv2.getNumThreads() == expected_count


def test_apply_thread_limit_keeps_configured_variable(write_cgroups):
    os.environ["OMP_NUM_THREADS"] = "7"
    apply_thread_limit(2)
    assert os.environ["OMP_NUM_THREADS"] == "7"


def test_openvino_engine_follows_quota(write_cgroups):
    write_cgroups("0::/", {"cpu.max": "100000 100000"})
    assert OpenVinoEngine().core.get_property("CPU", "INFERENCE_NUM_THREADS") == 1
