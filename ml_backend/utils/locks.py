"""Exclusive file locks that reject a concurrent run."""

from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from ml_backend.errors import InputError


def acquire_lock(path: Path, conflict_message: str) -> AcquireReturnProxy:
    """Lock `path` without blocking, and return a context manager that releases the lock.

    Raises:
        InputError: The lock is already held. The error's text is `conflict_message`.
    """
    try:
        return FileLock(path, blocking=False).acquire()
    except Timeout:
        raise InputError(conflict_message) from None
