"""A background executor for speculative work, which runs only while no foreground request is in progress."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from ml_backend.engines.base import InferenceCancelledError, should_cancel

logger = logging.getLogger(__name__)
IdleTask = Callable[[], Sequence["IdleTask"]]
"""Returns its follow-up tasks. A task that raises InferenceCancelledError is retried."""
_MAX_QUEUES = 16
_QUEUE_TTL_SECONDS = 15


class _Queue(NamedTuple):
    deadline: float
    tasks: deque[IdleTask]
    is_low_priority: bool


class IdleExecutor:
    """Runs one task queue per key, round-robin, on a worker thread that exists only while there are tasks."""

    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, _Queue] = OrderedDict()
        self._foreground_count = 0
        self._has_worker = False
        self._condition = threading.Condition()

    def schedule(self, key: Hashable, task: IdleTask, is_low_priority: bool = False) -> None:
        """Start a queue with `task`, replacing any queue with the same `key`.

        Other queues preempt a queue with `is_low_priority`, as foreground requests preempt all.
        """
        with self._condition:
            self._queues[key] = _Queue(time.monotonic() + _QUEUE_TTL_SECONDS, deque([task]), is_low_priority)
            if len(self._queues) > _MAX_QUEUES:
                self._queues.popitem(last=False)
            if not self._has_worker:
                self._has_worker = True
                threading.Thread(target=self._run_worker, name="idle-executor").start()

    @contextmanager
    def preempt(self, key: Hashable) -> Iterator[None]:
        """Discard the queue of `key`, cancel the running task, and suspend all queues for the duration."""
        with self._condition:
            self._queues.pop(key, None)
            self._foreground_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._foreground_count -= 1
                self._condition.notify_all()

    def wait_for_foreground(self, timeout_seconds: float) -> None:
        """Block while a foreground request is in progress, for at most `timeout_seconds`."""
        with self._condition:
            self._condition.wait_for(lambda: not self._foreground_count, timeout_seconds)

    def wait_until_idle(self) -> None:
        """Block until no task is left."""
        with self._condition:
            self._condition.wait_for(lambda: not self._has_worker)

    def _run_worker(self) -> None:
        while queue := self._wait_for_next_queue():
            tasks = queue.tasks
            should_cancel.set(partial(self._is_preempted, queue))
            try:
                with suppress(InferenceCancelledError):
                    tasks.extend(tasks[0]())
                    tasks.popleft()
            except Exception:
                logger.debug("Prefetching failed. The next request will repeat the work.", exc_info=True)
                tasks.clear()

    def _is_preempted(self, queue: _Queue) -> bool:
        with self._condition:
            has_normal_queue = any(not other.is_low_priority for other in self._queues.values())
            return self._foreground_count > 0 or (queue.is_low_priority and has_normal_queue)

    def _wait_for_next_queue(self) -> _Queue | None:
        """Return None, and mark the worker as stopped, if every queue is empty or expired."""
        with self._condition:
            self._condition.wait_for(lambda: not self._foreground_count)
            for key, queue in sorted(self._queues.items(), key=lambda item: item[1].is_low_priority):
                if queue.tasks and time.monotonic() < queue.deadline:
                    self._queues.move_to_end(key)
                    return queue
                del self._queues[key]
            self._has_worker = False
            self._condition.notify_all()
            return None
