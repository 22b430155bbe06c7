import sys
import threading
from types import SimpleNamespace

import pytest

from ml_backend.utils import progress
from ml_backend.utils.progress import show_progress_bars


def test_show_progress_bars_prints_rate_limited_lines_when_redirected(capsys, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    with show_progress_bars() as report_progress:
        for step in range(101):
            clock.seconds = step / 4
            report_progress("Encoding", step / 100)
        report_progress("Training", 0)
        output = capsys.readouterr()
    assert output.out == ""
    assert output.err.splitlines() == [
        "Encoding: 0% (0:00:00 elapsed)",
        "Encoding: 40% (0:00:10 elapsed)",
        "Encoding: 80% (0:00:20 elapsed)",
        "Encoding: 100% (0:00:25 elapsed)",
        "Training: 0% (0:00:25 elapsed)",
    ]


def test_show_progress_bars_prints_heartbeat_during_silent_stage(monkeypatch):
    heartbeat_printed = threading.Event()

    def write(text):
        if text.startswith("Training: 25%"):
            heartbeat_printed.set()

    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(isatty=lambda: False, write=write, flush=lambda: None))
    with show_progress_bars() as report_progress:
        report_progress("Training", 0)
        report_progress("Training", 0.25)  # suppressed by the rate limit
        assert heartbeat_printed.wait(10)


def test_show_progress_bars_stops_heartbeat_after_exception(capsys):
    with pytest.raises(KeyError), show_progress_bars():
        raise KeyError
    assert "progress-heartbeat" not in [thread.name for thread in threading.enumerate()]


def test_show_progress_bars_draws_bar_on_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with show_progress_bars() as report_progress:
        report_progress("Training", 0.5)
    assert "━" in capsys.readouterr().err
