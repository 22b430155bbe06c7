import time

_POLL_SECONDS = 0.05


def wait_until(condition, timeout_seconds=240):
    """Call `condition` until it returns a true value, and return that value."""
    start_time = time.monotonic()
    while not (value := condition()):
        elapsed = time.monotonic() - start_time
        assert elapsed < timeout_seconds, f"The condition was still false after {timeout_seconds} s."
        time.sleep(min(max(_POLL_SECONDS, elapsed / 10), 1))
    return value
