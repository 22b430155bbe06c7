"""Retries of requests that a host rejects with HTTP 429."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

import httpx

from ml_backend.errors import TransientUpstreamError

logger = logging.getLogger(__name__)
BATCH_RETRY_SECONDS = 300.0
"""The total delay that a command or a job accepts for one request."""
INTERACTIVE_RETRY_SECONDS = 2.0
"""The total delay that the server accepts for one request."""
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30.0
_MIN_LOGGED_DELAY_SECONDS = 5.0
ResultT = TypeVar("ResultT")


class RateLimitError(TransientUpstreamError):
    """The host of `url` responded with HTTP 429. `retry_after_seconds` is 0 without a valid Retry-After header."""

    def __init__(self, subject: str, response: httpx.Response) -> None:
        self.url = response.url
        self.retry_after_seconds = parse_retry_after(response.headers.get("retry-after", ""))
        retry_hint = f", and requests a delay of {self.retry_after_seconds:.0f} s" if self.retry_after_seconds else ""
        super().__init__(f"{subject} returned HTTP 429 (too many requests){retry_hint}.")


def parse_retry_after(header_value: str) -> float:
    """Convert a number of seconds or an HTTP date to the seconds from now. An invalid or past value gives 0."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(header_value)
        return max(0.0, mktime_tz(date) - time.time() if date else float(header_value))
    return 0.0


def check_rate_limit(response: httpx.Response, subject: str) -> httpx.Response:
    """Return `response`. If its status is 429, close it and raise RateLimitError, which starts with `subject`."""
    if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
        response.close()
        raise RateLimitError(subject, response)
    return response


def retry_on_rate_limit(send_request: Callable[[], ResultT], retry_seconds: float) -> ResultT:
    """Call `send_request` until it raises no RateLimitError.

    Each delay is the longer of Retry-After and an exponential backoff. If the next one would take the total beyond
    `retry_seconds`, the error is raised without that delay.
    """
    backoff_seconds = _INITIAL_BACKOFF_SECONDS
    while True:
        try:
            return send_request()
        except RateLimitError as error:
            delay_seconds = max(error.retry_after_seconds, backoff_seconds)
            if delay_seconds > retry_seconds:
                raise
            if delay_seconds >= _MIN_LOGGED_DELAY_SECONDS:
                logger.info("%s Retrying in %.0f s.", error, delay_seconds)
        time.sleep(delay_seconds)
        retry_seconds -= delay_seconds
        backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
