"""Settings of glibc's malloc. They apply to the whole process, so only fourclick's own processes change them."""

import ctypes
import platform

# mallopt parameters, from malloc.h
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MAX_MMAP_THRESHOLD_BYTES = 32 << 20
_RETAINED_BYTES = 1 << 30


def use_single_arena() -> None:
    """With one arena per thread, fragmentation wastes twice the size of the server's cached arrays."""
    _set_malloc_parameter(_M_ARENA_MAX, 1)


def retain_freed_memory() -> None:
    """Reuse the pages of freed tensors. Otherwise every training step spends a fifth of its time on page faults."""
    _set_malloc_parameter(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD_BYTES)
    _set_malloc_parameter(_M_TRIM_THRESHOLD, _RETAINED_BYTES)


def _set_malloc_parameter(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)
