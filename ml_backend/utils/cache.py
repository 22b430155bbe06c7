"""A thread-safe LRU cache with a size limit, an optional TTL and single-flight computation."""

import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from cachetools import TTLCache

ValueT = TypeVar("ValueT")


class SizeBoundedCache(Generic[ValueT]):
    """Holds at most `max_bytes`, as measured by `size_of`. Entries expire `ttl_seconds` after insertion."""

    def __init__(self, max_bytes: int, size_of: Callable[[ValueT], int], ttl_seconds: float = math.inf) -> None:
        self._values: TTLCache[Hashable, ValueT] = TTLCache(max_bytes, ttl_seconds, getsizeof=size_of)
        self._pending: dict[Hashable, Future[ValueT]] = {}
        self._lock = threading.Lock()

    def get_or_compute(self, key: Hashable, compute: Callable[[], ValueT]) -> ValueT:
        """Return the cached value, or compute it. Concurrent callers with one key share the result or exception."""
        with self._lock:
            if (cached_value := self._values.get(key)) is not None:
                return cached_value
            own_future: Future[ValueT] = Future()
            future = self._pending.setdefault(key, own_future)
        if future is not own_future:
            return future.result()
        try:
            value = compute()
            self.put(key, value)
            own_future.set_result(value)
            return value
        except BaseException as error:
            own_future.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._pending[key]

    def peek(self, key: Hashable) -> ValueT | None:
        """Return the cached value or None, without waiting for a pending computation."""
        with self._lock:
            return self._values.get(key)

    def put(self, key: Hashable, value: ValueT) -> None:
        """Store `value`, unless it is larger than the whole cache."""
        with self._lock:
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values[key] = value
