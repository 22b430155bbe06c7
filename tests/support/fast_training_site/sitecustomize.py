"""With this directory on a backend's PYTHONPATH, its training jobs use the schedule of `fast_training`."""

import os
import sys

if "fourclick.job" in sys.orig_argv:
    # At idle priority, a job would make no progress while other tests keep the machine busy.
    os.nice = os.sched_setscheduler = lambda *_: None
    if "train" in sys.orig_argv:
        import pytest

        from tests.support.fast_training import SEGMENTER_SCHEDULE, apply_fast_schedule

        # The gain must be significant on five hold-out images. After 30 steps, rounding noise decides that.
        SEGMENTER_SCHEDULE["default_steps"] = 60
        apply_fast_schedule(pytest.MonkeyPatch())
