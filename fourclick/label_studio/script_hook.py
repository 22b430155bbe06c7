"""Django middleware that adds fourclick's editor script to Label Studio's pages.

`fourclick script install` copies this module into Label Studio's Python environment, and `fourclick script uninstall`
removes it. It is imported whenever that interpreter starts, so its top level imports only small standard modules.

The middleware is added by an import hook, not by a settings module, so that it works with any DJANGO_SETTINGS_MODULE
and has no effect on other programs in the environment.
"""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

SCRIPT_URL_PATH = "fourclick/editor.js"
# Each of Label Studio's settings modules takes MIDDLEWARE from this one.
_BASE_SETTINGS_MODULE = "core.settings.base"
_BASE_SETTINGS_PATH_SUFFIX = os.path.join("label_studio", "core", "settings", "base.py")
_SCRIPT_FILE_PATH = os.path.splitext(os.path.abspath(__file__))[0] + ".js"


class EditorScriptMiddleware:
    """Serves the script file, and references it from each HTML page.

    The file is read for each request, so an update needs no restart. It is not inlined, because Label Studio's
    Content Security Policy allows same-origin scripts but no inline script without a nonce.
    """

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self._get_response = get_response

    def __call__(self, request: Any) -> Any:
        from django.http import HttpResponse
        from django.urls import get_script_prefix

        if not os.path.exists(_SCRIPT_FILE_PATH):  # Uninstalled since Label Studio started.
            return self._get_response(request)
        if request.path_info == f"/{SCRIPT_URL_PATH}":
            with open(_SCRIPT_FILE_PATH, "rb") as file:
                headers = {"Cache-Control": "no-cache"}
                return HttpResponse(file.read(), content_type="text/javascript; charset=utf-8", headers=headers)

        response = self._get_response(request)
        # Uploaded files and exports are streamed, so an HTML document among them is never modified.
        if not response.streaming and response.get("Content-Type", "").startswith("text/html"):
            script_tag = f'<script src="{get_script_prefix()}{SCRIPT_URL_PATH}"></script>'
            response.content = response.content.replace(b"</head>", f"{script_tag}</head>".encode(), 1)
            response["Content-Length"] = len(response.content)  # An inner middleware has set the old length.
        return response


class _BaseSettingsLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.MIDDLEWARE.append(f"{__name__}.{EditorScriptMiddleware.__name__}")


class _BaseSettingsFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _BASE_SETTINGS_MODULE else None
        # Other Django projects may have a module of the same name.
        if spec is None or not spec.origin or not os.path.abspath(spec.origin).endswith(_BASE_SETTINGS_PATH_SUFFIX):
            return None
        spec.loader = _BaseSettingsLoader(name, spec.origin)
        return spec


def register_import_hook() -> None:
    sys.meta_path.insert(0, _BaseSettingsFinder())
