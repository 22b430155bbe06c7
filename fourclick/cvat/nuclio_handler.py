"""Nuclio function that forwards CVAT's requests to fourclick. It uses only the standard library.

`forward.json`, in the same directory, holds the backend's `url`, and in `adds` the fields to add to each request body.
"""

import base64
import json
import os
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

_TIMEOUT_SECONDS = 110  # CVAT's own timeout is 120 s.


def handler(context: Any, event: Any) -> Any:
    config = json.loads(Path(__file__).with_name("forward.json").read_bytes())
    body = event.body
    if isinstance(body, dict) or config["adds"]:
        fields = body if isinstance(body, dict) else json.loads(body)
        body = json.dumps(fields | config["adds"]).encode()
    request = Request(config["url"], body, {"Content-Type": "application/json"})
    if user := os.environ.get("BASIC_AUTH_USER"):
        credentials = base64.b64encode(f"{user}:{os.environ.get('BASIC_AUTH_PASS', '')}".encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_SECONDS) as response:
            status_code, content = response.status, response.read()
    except HTTPError as error:
        status_code, content = error.code, error.read()
    except OSError as error:
        message = f"fourclick is unreachable at {config['url']}: {error}"
        status_code, content = 502, json.dumps({"error": message}).encode()
    return context.Response(body=content.decode(), headers={}, content_type="application/json", status_code=status_code)
