"""Thread counts that follow the cgroup's CPU quota and a Ray worker's share.

OpenVINO, PyTorch and OpenBLAS see every core of the host, and more threads than the quota allows get throttled. This
module imports only the standard library, so that it can run before they are loaded.
"""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
# PyTorch, MKL and OpenBLAS read the first variable.
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_cpu_share = math.inf


def get_thread_limit() -> int | None:
    """Return the CPU quota or the share, rounded up. Return None if neither is below the number of usable cores."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    thread_limit = math.ceil(min(core_count, _cpu_share, *_iter_cpu_quotas()))
    return thread_limit if thread_limit < core_count else None


def apply_thread_limit(cpu_share: float = math.inf) -> None:
    """Limit libraries that are imported later, also in subprocesses. A variable that is already set is kept.

    Args:
        cpu_share: The number of CPUs that a scheduler has assigned to this process.
    """
    global _cpu_share
    _cpu_share = cpu_share
    if thread_limit := get_thread_limit():
        for name in _THREAD_COUNT_VARIABLES:
            os.environ.setdefault(name, str(thread_limit))
        if opencv := sys.modules.get("cv2"):  # A Ray worker imports it before the share is known.
            opencv.setNumThreads(int(os.environ["OPENCV_FOR_THREADS_NUM"]))


def _iter_cpu_quotas() -> Iterator[float]:
    """Yield each quota, in CPUs, of this process's cgroup and its ancestors.

    A container may have its own cgroup mounted as the root. The listed path then does not exist, and the root applies.
    """
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
            _, controllers, cgroup_name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Version 2 lists no controllers.
            filenames = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            mount_directory = CGROUP_ROOT / "cpu" if controllers else CGROUP_ROOT
            cgroup_path = PurePosixPath(cgroup_name.lstrip("/"))
            for directory in (mount_directory / path for path in (cgroup_path, *cgroup_path.parents)):
                with suppress(OSError):
                    quota, period = " ".join((directory / name).read_text() for name in filenames).split()
                    if quota not in ("max", "-1"):
                        yield int(quota) / int(period)
