"""Assemble the editor script from its ES modules."""

import hashlib
import re
from functools import cache
from importlib.resources import files

_ENTRY_MODULE = "main.js"
_IMPORT_PATTERN = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)
_EXPORT_PATTERN = re.compile(r"^export ", re.MULTILINE)
_VERSION_PATTERN = re.compile(r"^// @version +(\S+)$", re.MULTILINE)
_TEMPLATE = """\
// ==UserScript==
// @name         fourclick
// @description  Extreme clicks, strokes and corrections in Label Studio's editor
// @version      {version}
// @match        {label_studio_url}/*
// @run-at       document-start
// @grant        none
// ==/UserScript==
(() => {{
"use strict";
{source}
startScript("{version}");
}})();
"""


def build_editor_script(label_studio_url: str) -> str:
    """Return the script as one file, for a user script manager or a <script> tag. The URL only fills `@match`."""
    return _TEMPLATE.format(version=get_script_version(), label_studio_url=label_studio_url, source=_bundle_modules())


def get_script_version() -> str:
    """Return a hash of the script's source."""
    return hashlib.sha256((_TEMPLATE + _bundle_modules()).encode()).hexdigest()[:12]


def parse_script_version(script: str) -> str | None:
    """Return the version in the header of `script`, or None if it has none, like the first release."""
    match = _VERSION_PATTERN.search(script)
    return match[1] if match else None


@cache
def _bundle_modules() -> str:
    """Concatenate the modules into one scope, dependencies first. Top-level names must therefore be unique."""
    sources: dict[str, str] = {}

    def add_module(name: str) -> None:
        source = files(__name__).joinpath(name).read_text(encoding="utf-8")
        for dependency in _IMPORT_PATTERN.findall(source):
            if dependency not in sources:
                add_module(dependency)
        sources[name] = _EXPORT_PATTERN.sub("", _IMPORT_PATTERN.sub("", source))

    add_module(_ENTRY_MODULE)
    return "\n".join(sources.values())
