"""Runs the application under gunicorn, with one multi-threaded worker, because the caches are per process."""

import logging
import socket
import sys
from ipaddress import ip_address
from pathlib import Path

from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter

from ml_backend.errors import FourclickError, InputError
from ml_backend.server.app import MAX_CONCURRENT_REQUESTS, start_app
from ml_backend.settings import Settings
from ml_backend.utils.http_client import disable_system_proxy_lookup

log = logging.getLogger(__name__)
_RESERVED_THREADS = 8
"""Threads for requests that do not count toward MAX_CONCURRENT_REQUESTS."""


def run_server(settings: Settings, host: str, port: int, model_directory: Path | None) -> None:
    """Serve until terminated. A `host` other than loopback requires basic authentication."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, socket.AF_INET6 if ":" in host else socket.AF_INET)[0]
        if not ip_address(address[0]).is_loopback and settings.credentials is None:
            raise InputError(
                f"--host {host} is reachable from other machines: set BASIC_AUTH_USER and BASIC_AUTH_PASS."
            )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    options = {
        "bind": f"fd://{listener.detach()}",
        "worker_class": "gthread",
        "threads": MAX_CONCURRENT_REQUESTS + _RESERVED_THREADS,
        "timeout": 0,  # The first start downloads and converts the encoder.
        "keepalive": 75,  # The default of 2 s closes the connection at about the time of an annotator's next click.
        "graceful_timeout": 5,
        "loglevel": settings.log_level,
        "control_socket_disable": True,
    }

    class GunicornApplication(BaseApplication):
        def load_config(self) -> None:
            for name in options.keys() & self.cfg.settings.keys():
                self.cfg.set(name, options[name])

        def load(self) -> Flask:
            try:
                return start_app(settings, model_directory)
            except FourclickError as error:
                log.error("%s", error)
                sys.exit(Arbiter.WORKER_BOOT_ERROR)

    disable_system_proxy_lookup()
    GunicornApplication().run()
