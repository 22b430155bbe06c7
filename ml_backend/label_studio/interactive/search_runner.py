"""Runs searches for similar objects in the background, since one can outlast Label Studio's request timeout."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from ml_backend.engines.base import InferenceCancelledError
from ml_backend.errors import BusyError
from ml_backend.inference.pipeline import MAX_CONCURRENT_INFERENCES
from ml_backend.label_studio.schemas import ResultItem
from ml_backend.utils.progress import ProgressCallback

MAX_SEARCHES = 16
"""Limit on searches that are running, queued, or finished but not yet collected."""
POLL_WAIT_SECONDS = 1
"""A poll occupies one of Label Studio's workers for this long."""
LEASE_SECONDS = 10
"""A search is cancelled this long after its last poll, as happens when the browser tab is closed."""

SearchFunction = Callable[[ProgressCallback, Callable[[], bool]], list[ResultItem]]
"""Called with `report_progress` and `should_stop`."""


@dataclass
class _Search:
    lease_deadline: float
    progress: float = 0
    future: Future[list[ResultItem]] = field(init=False)

    def set_progress(self, stage: str, fraction: float) -> None:
        self.progress = fraction

    def is_expired(self) -> bool:
        return time.monotonic() > self.lease_deadline


class SearchRunner:
    """Thread-safe."""

    def __init__(self) -> None:
        self._searches: dict[Hashable, _Search] = {}
        # One inference slot always remains for clicks.
        self._executor = ThreadPoolExecutor(MAX_CONCURRENT_INFERENCES - 1, "similar-search")
        self._lock = threading.Lock()

    def poll_search(self, key: Hashable, function: SearchFunction) -> tuple[list[ResultItem] | None, float]:
        """Start `function` unless the search `key` exists, and wait for up to POLL_WAIT_SECONDS.

        Returns:
            The result, or None if there is none yet, and the completed fraction.

        Raises:
            BusyError: There are MAX_SEARCHES other searches. An exception of `function` is also raised here.
        """
        search = self._get_or_start_search(key, function)
        if not wait([search.future], POLL_WAIT_SECONDS).done:
            return None, search.progress
        self.cancel_search(key)
        try:
            return search.future.result(), 1
        except InferenceCancelledError:
            return None, 0

    def cancel_search(self, key: Hashable) -> None:
        """Stop the search `key` at its next step, and discard its result. An unknown key is ignored."""
        with self._lock:
            if search := self._searches.pop(key, None):
                search.lease_deadline = -math.inf

    def _get_or_start_search(self, key: Hashable, function: SearchFunction) -> _Search:
        with self._lock:
            self._searches = {other: search for other, search in self._searches.items() if not search.is_expired()}
            lease_deadline = time.monotonic() + POLL_WAIT_SECONDS + LEASE_SECONDS
            if search := self._searches.get(key):
                search.lease_deadline = lease_deadline
                return search
            if len(self._searches) >= MAX_SEARCHES:
                raise BusyError(f"The backend is busy with {MAX_SEARCHES} searches. Retry shortly.")
            search = self._searches[key] = _Search(lease_deadline)
            search.future = self._executor.submit(_run_search, search, function)
            return search


def _run_search(search: _Search, function: SearchFunction) -> list[ResultItem]:
    if search.is_expired():
        raise InferenceCancelledError
    return function(search.set_progress, search.is_expired)
