"""Streaming parser for a Retrieve Predictions request that exceeds the body limit.

Label Studio sends all selected tasks, with their annotations and predictions, in one request. Only the ids are needed.
"""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from flask import request
from werkzeug.exceptions import RequestEntityTooLarge

from ml_backend.errors import InputError, TooLargeError
from ml_backend.label_studio.schemas import ProjectRequest

MAX_BATCH_TASKS = 1_000_000
MAX_BATCH_BODY_FACTOR = 128
"""The limit on the whole body, as a multiple of the usual limit."""
_RECEIVE_CHUNK_BYTES = 1 << 22
_PARSE_CHUNK_BYTES = 1 << 18
_MAX_PATH_LENGTH = 3
_JsonPath = tuple[str | None, ...]
"""The key in each enclosing object, or None for an array."""


@dataclass(frozen=True)
class BatchRequest:
    project_id: int | None
    task_ids: list[int]


def parse_oversized_batch_request() -> BatchRequest | None:
    """Parse the current /predict request if its Content-Length exceeds the limit, and otherwise return None.

    Raises:
        RequestEntityTooLarge: The body is oversized, and is not a request for several tasks without a context, or one
            task alone exceeds the limit.
        InputError: The client closed the connection before the end of the body.
    """
    max_task_bytes = request.max_content_length
    if max_task_bytes is None or (request.content_length or 0) <= max_task_bytes:
        return None
    request.max_content_length = MAX_BATCH_BODY_FACTOR * max_task_bytes
    # Label Studio applies its connect timeout of 1 s to sending the whole body, so parsing must not delay receiving.
    with tempfile.TemporaryFile() as body_file:
        shutil.copyfileobj(request.stream, body_file, _RECEIVE_CHUNK_BYTES)
        if body_file.tell() != request.content_length:
            raise InputError(
                f"The request was aborted after {body_file.tell():,} of {request.content_length:,} bytes, so no task "
                "was queued. Select fewer tasks, raise Label Studio's ML_CONNECTION_TIMEOUT, "
                "or run `fourclick preannotate`."
            )
        body_file.seek(0)
        return _parse_batch(body_file, max_task_bytes)


def _parse_batch(body_file: IO[bytes], max_task_bytes: int) -> BatchRequest:
    project, task_ids = None, []
    for path, event, value in _iter_json_values(body_file, max_task_bytes):
        if path == ("tasks", None, "id") and type(value) is int:
            task_ids.append(value)
            if len(task_ids) > MAX_BATCH_TASKS:
                raise TooLargeError(f"A request may have at most {MAX_BATCH_TASKS:,} tasks. Select fewer tasks.")
        elif path == ("project",):
            project = value
        elif path == ("params", "context") and event != "null":
            raise RequestEntityTooLarge
    if len(task_ids) < 2:
        raise RequestEntityTooLarge
    return BatchRequest(ProjectRequest(project=project).project, task_ids)


def _iter_json_values(stream: IO[bytes], max_task_bytes: int) -> Iterator[tuple[_JsonPath, str, Any]]:
    """Yield the path, the ijson event name and the value at the start of each value up to _MAX_PATH_LENGTH deep.

    Memory use is bounded, because at most about `max_task_bytes` are read between the starts of two tasks.
    """
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    path: list[str | None] = []
    task_bytes = 0
    try:
        while chunk := stream.read(_PARSE_CHUNK_BYTES):
            if task_bytes > max_task_bytes:
                raise RequestEntityTooLarge
            task_bytes += len(chunk)
            parser.send(chunk)
            for event, value in events:
                if event == "map_key":
                    path[-1] = value
                elif event in ("end_map", "end_array"):
                    path.pop()
                else:
                    if len(path) <= _MAX_PATH_LENGTH:
                        yield tuple(path), event, value
                        if path == ["tasks", None]:
                            task_bytes = 0
                    if event in ("start_map", "start_array"):
                        path.append(None)
            events.clear()
        parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError):
        raise RequestEntityTooLarge from None
