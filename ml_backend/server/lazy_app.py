"""WSGI application for an externally started server, which may fork after importing it."""

import json
import logging
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from ipaddress import ip_address
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Flask, Response

from ml_backend.errors import FourclickError
from ml_backend.server.app import start_app
from ml_backend.settings import read_settings
from ml_backend.utils.http_client import disable_system_proxy_lookup

LOAD_TIMEOUT_SECONDS = 20
"""How long a request waits for the model. By default gunicorn kills a worker that blocks for 30 s."""


class LazyWsgiApp:
    """Loads the model on the first request, which is after the server's last fork."""

    def __init__(self) -> None:
        self._settings = read_settings()
        disable_system_proxy_lookup()
        self._app_future: Future[Flask] | None = None
        self._lock = threading.Lock()
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("ml_backend").setLevel(self._settings.log_level)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._select_app(environ.get("REMOTE_ADDR", ""))(environ, start_response)

    def _select_app(self, client_address: str) -> WSGIApplication:
        # The server's bind address is unknown here, so the client's address is checked instead.
        if self._settings.credentials is None and not _is_loopback(client_address):
            return _build_error_response(403, "Remote clients require BASIC_AUTH_USER and BASIC_AUTH_PASS to be set.")
        with self._lock:
            if self._app_future is None:
                self._app_future = ThreadPoolExecutor(1).submit(start_app, self._settings, None)
            app_future = self._app_future
        try:
            return app_future.result(LOAD_TIMEOUT_SECONDS)
        except TimeoutError:
            return _build_error_response(503, "The model is loading. Retry shortly.")
        except FourclickError as error:
            self._app_future = None
            return _build_error_response(503, str(error))


def _is_loopback(client_address: str) -> bool:
    try:
        return ip_address(client_address.removeprefix("::ffff:")).is_loopback
    except ValueError:  # A Unix socket, which implies a reverse proxy.
        return False


def _build_error_response(status_code: int, message: str) -> Response:
    return Response(json.dumps({"error": message}), status_code, mimetype="application/json")
