"""Progress reporting on stderr for long-running commands."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

MIN_LINE_INTERVAL_SECONDS = 10
HEARTBEAT_SECONDS = 30

ProgressCallback = Callable[[str, float], None]
"""Called with the name of the current stage and its completed fraction, from 0 to 1."""


def ignore_progress(stage: str, fraction: float) -> None:
    pass


def show_progress_bars() -> AbstractContextManager[ProgressCallback]:
    """Yield a callback that draws one bar per stage if stderr is a terminal, and prints plain lines otherwise."""
    return _draw_bars() if sys.stderr.isatty() else _print_lines()


@contextmanager
def _draw_bars() -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import Progress, TaskID

    task_ids: dict[str, TaskID] = {}
    with Progress(console=Console(stderr=True)) as progress:

        def report_progress(stage: str, fraction: float) -> None:
            if stage not in task_ids:
                for finished_task_id in task_ids.values():
                    progress.update(finished_task_id, completed=1)
                task_ids[stage] = progress.add_task(stage, total=1)
            progress.update(task_ids[stage], completed=fraction)

        yield report_progress


@contextmanager
def _print_lines() -> Iterator[ProgressCallback]:
    printer, stop_event = _ProgressLinePrinter(), threading.Event()

    def run_heartbeat() -> None:
        while not stop_event.wait(printer.get_seconds_until_heartbeat()):
            printer.print_heartbeat_if_due()

    heartbeat_thread = threading.Thread(target=run_heartbeat, name="progress-heartbeat", daemon=True)
    heartbeat_thread.start()
    try:
        yield printer.report_progress
    finally:
        stop_event.set()
        heartbeat_thread.join()


class _ProgressLinePrinter:
    """Prints when a stage starts or reaches 100%, at a limited rate in between, and after any long silence."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start_time = self._last_print_time = time.monotonic()
        self._stage, self._percent = "Starting", 0
        self._printed_stage: str | None = None
        self._printed_percent = 0

    def report_progress(self, stage: str, fraction: float) -> None:
        with self._lock:
            self._stage, self._percent = stage, int(100 * fraction)
            is_due = self._percent == 100 or time.monotonic() - self._last_print_time >= MIN_LINE_INTERVAL_SECONDS
            if stage != self._printed_stage or (is_due and self._percent != self._printed_percent):
                self._print_line()

    def get_seconds_until_heartbeat(self) -> float:
        return self._last_print_time + HEARTBEAT_SECONDS - time.monotonic()

    def print_heartbeat_if_due(self) -> None:
        with self._lock:
            if self.get_seconds_until_heartbeat() <= 0:
                self._print_line()

    def _print_line(self) -> None:
        self._last_print_time = time.monotonic()
        self._printed_stage, self._printed_percent = self._stage, self._percent
        elapsed = timedelta(seconds=int(self._last_print_time - self._start_time))
        print(f"{self._stage}: {self._percent}% ({elapsed} elapsed)", file=sys.stderr, flush=True)
