"""An adapter for backends that are built on `label-studio-ml` 1.0.9 or 2.x.

That package's pinned dependencies conflict with fourclick's, so this module does not import fourclick: it forwards
requests to a running `fourclick serve`. It reads FOURCLICK_URL, and BASIC_AUTH_USER and BASIC_AUTH_PASS if that
backend requires basic authentication.
"""

from __future__ import annotations

import os
from typing import Any

import flask
import requests
from label_studio_ml.model import LabelStudioMLBase

_DEFAULT_BACKEND_URL = "http://127.0.0.1:9091"
_TIMEOUT_SECONDS = 95  # Below Label Studio's timeout of 100 s.


def _post_json(route: str, body: dict[str, Any]) -> Any:
    backend_url = os.environ.get("FOURCLICK_URL") or _DEFAULT_BACKEND_URL
    credentials: Any = tuple(os.environ.get(name, "").encode() for name in ("BASIC_AUTH_USER", "BASIC_AUTH_PASS"))
    try:
        response = requests.post(
            f"{backend_url.rstrip('/')}/{route}",
            json=body,
            auth=credentials,
            timeout=_TIMEOUT_SECONDS,
            proxies=dict.fromkeys(("http", "https", "all"), ""),  # A proxy would receive the credentials.
        )
        response_body = response.json()
    except (requests.RequestException, ValueError) as error:
        raise RuntimeError(f"No JSON response from `fourclick serve` at {backend_url} (FOURCLICK_URL).") from error
    if not response.ok:
        raise RuntimeError(f"fourclick: {response_body.get('error')}")
    return response_body


def _get_request_body() -> dict[str, Any]:
    """Return the JSON body of the current Flask request, or an empty dict.

    Version 1.0.9 shares one model instance between projects, so only the request has the project's labeling config.
    """
    return (flask.request.get_json(silent=True) or {}) if flask.has_request_context() else {}


class FourclickModel(LabelStudioMLBase):
    TRAIN_EVENTS = (*LabelStudioMLBase.TRAIN_EVENTS, "START_TRAINING", "ANNOTATIONS_DELETED", "TASKS_CREATED")
    _is_initialized = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_initialized = True

    def get(self, key: str) -> Any:
        """Forward /setup. Version 2.x builds its response to that route from `get("model_version")`."""
        request_body = _get_request_body()
        if key == "model_version" and self._is_initialized and "schema" in request_body:
            setup_body = {name: request_body.get(name) for name in ("project", "schema", "extra_params")}
            return _post_json("setup", setup_body)[key]
        return super().get(key)

    def predict(self, tasks: list[dict[str, Any]], context: Any = None, **kwargs: Any) -> list[Any]:
        request_body = _get_request_body()
        predict_body = {
            "tasks": tasks,
            "project": request_body.get("project") or getattr(self, "project_id", None),
            "label_config": request_body.get("label_config") or self.label_config,
            "params": {"context": context or None},
        }
        return list(_post_json("predict", predict_body)["results"])

    def fit(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Forward a webhook. Version 2.x calls `fit(event, data)`, and 1.0.9 calls `fit((), event=..., data=...)`."""
        arguments = dict(zip(("event", "data"), args, strict=False)) | kwargs
        return dict(_post_json("webhook", {"action": arguments["event"], "project": arguments["data"].get("project")}))
