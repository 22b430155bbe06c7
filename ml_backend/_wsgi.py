"""Conventional ML backend entry point, for `label-studio-ml start ml_backend` and `gunicorn _wsgi:app`.

`label-studio-ml` runs this file with its own interpreter, where fourclick may not be installed, so `main` uses only
the standard library. Both commands put this directory on `sys.path`: none of its children may have the name of a
standard-library module or of a dependency.
"""

import argparse
import importlib.metadata
import os
import shutil
import sys
from pathlib import Path

_ENVIRONMENT_FLAGS = ("log-level", "model-dir", "basic-auth-user", "basic-auth-pass")
"""Flags that set the environment variable of the same name."""


def _find_fourclick_command() -> list[str]:
    if any(importlib.metadata.distributions(name="fourclick")):
        # Without -P, a package in the working directory could shadow `ml_backend` or `training`.
        return [sys.executable, "-P", "-m", "fourclick"]
    checkout_directory = Path(__file__).resolve().parent.parent
    executable = shutil.which("fourclick", path=checkout_directory / ".venv" / "bin") or shutil.which("fourclick")
    if executable is None:
        sys.exit(f"The `fourclick` executable is not in .venv or on PATH. Run `uv sync` in {checkout_directory}.")
    return [executable]


def main() -> None:
    parser = argparse.ArgumentParser(description="Run `fourclick serve`.")
    parser.add_argument("-p", "--port", default=os.environ.get("PORT") or "9090")
    parser.add_argument("--host", help="Default: 0.0.0.0 if BASIC_AUTH_PASS is set, otherwise 127.0.0.1.")
    parser.add_argument("-d", "--debug", action="store_const", const="DEBUG", dest="log_level")
    for flag in _ENVIRONMENT_FLAGS:
        parser.add_argument(f"--{flag}")
    options = vars(parser.parse_args())
    for name in (flag.replace("-", "_") for flag in _ENVIRONMENT_FLAGS):
        if options[name]:
            os.environ[name.upper()] = options[name]
    host = options["host"] or ("0.0.0.0" if os.environ.get("BASIC_AUTH_PASS") else "127.0.0.1")
    command = [*_find_fourclick_command(), "serve", "--host", host, "--port", options["port"]]
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
else:
    from ml_backend.utils.cpu_limit import apply_thread_limit

    apply_thread_limit()

    from ml_backend.server.lazy_app import LazyWsgiApp

    app = LazyWsgiApp()
