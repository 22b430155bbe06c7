"""Exceptions with a known cause. Their messages are shown to the user verbatim, without a traceback."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class FourclickError(Exception):
    """Base class of all expected errors. The server responds with `status_code`."""

    status_code = 400


class InputError(FourclickError, ValueError):
    """A prompt, file, labeling config or setting is invalid."""


class TooLargeError(InputError):
    """The input exceeds a documented limit."""

    status_code = 413


class UpstreamError(FourclickError):
    """A request to Label Studio or an image host failed. The message never contains the response body."""

    status_code = 502


class TransientUpstreamError(UpstreamError):
    """The host is unreachable, slow or overloaded, so a retry may succeed."""


class UpstreamTimeoutError(TransientUpstreamError):
    """The host did not respond within the timeout."""


class BusyError(FourclickError):
    """A concurrency or time limit was reached, so a retry may succeed."""

    status_code = 503


class WeightsError(FourclickError):
    """Model weights are missing, corrupt or in an unsupported format."""

    status_code = 503


def format_validation_error(error: "ValidationError") -> str:
    """Format the first error as "field.path: reason". The input value is omitted, because it may be a secret."""
    first_error = error.errors()[0]
    field_path = ".".join(map(str, first_error["loc"]))
    reason = first_error["msg"].removeprefix("Value error, ")
    return f"{field_path}: {reason}" if field_path else reason
