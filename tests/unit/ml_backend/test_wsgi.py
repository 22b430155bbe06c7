import importlib.metadata
import os
import pkgutil
import runpy
import sys

import ml_backend

WSGI_PATH = os.path.join(ml_backend.__path__[0], "_wsgi.py")


def test_ml_backend_children_shadow_no_importable_module():
    """Both `_wsgi` commands put ml_backend/ first on sys.path."""
    child_names = {module.name for module in pkgutil.iter_modules(ml_backend.__path__)}
    assert "server" in child_names
    assert not child_names & {*sys.stdlib_module_names, *importlib.metadata.packages_distributions()}


def test_main_excludes_working_directory_from_sys_path(monkeypatch):
    commands = []
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command))
    monkeypatch.setattr(sys, "argv", ["_wsgi.py", "-p", "9191"])
    runpy.run_path(WSGI_PATH, run_name="__main__")
    assert commands == [[sys.executable, "-P", "-m", "fourclick", "serve", "--host", "127.0.0.1", "--port", "9191"]]
