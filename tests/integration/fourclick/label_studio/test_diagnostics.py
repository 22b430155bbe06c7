import httpx
import pytest
from flask import Flask

from fourclick.label_studio.diagnostics import (
    check_editor_script,
    check_proxy,
    check_release,
    fetch_release,
)
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.editor_script import build_editor_script, get_script_version
from ml_backend.settings import read_settings
from tests.support.mock_proxy import clear_proxy_variables
from tests.support.servers import serve_app

CURRENT_SCRIPT = build_editor_script("https://example.com")
OUTDATED_SCRIPT = CURRENT_SCRIPT.replace(get_script_version(), "0123456789ab")
UNVERSIONED_SCRIPT = "// ==UserScript==\n// @name fourclick\n// ==/UserScript==\n"


@pytest.mark.parametrize(
    ("script_path", "script", "expected_level", "expected_message"),
    [
        ("fourclick/editor.js", CURRENT_SCRIPT, "ok", "active and current"),
        ("fourclick.js", CURRENT_SCRIPT, "ok", "active and current"),
        ("fourclick/editor.js", OUTDATED_SCRIPT, "warn", "Run `fourclick script install` again"),
        ("fourclick.js", UNVERSIONED_SCRIPT, "warn", "Replace the proxy's /fourclick.js"),
        ("fourclick.js", ("", 403), "warn", "HTTP 403 for /prefix/fourclick.js"),
        ("unrelated.js", "", "warn", "is not active"),
    ],
    ids=["installed", "proxy", "outdated", "outdated proxy", "forbidden", "missing"],
)
def test_check_editor_script_reports_state(script_path, script, expected_level, expected_message):
    app = Flask(__name__)
    app.add_url_rule("/prefix/user/login/", "page", lambda: f'<script src="/prefix/{script_path}"></script>')
    app.add_url_rule(f"/prefix/{script_path}", "script", lambda: script)
    with serve_app(app):
        result = check_editor_script(f"{app.url}/prefix/")
    assert result.level == expected_level
    assert expected_message in result.message


@pytest.mark.parametrize(
    ("response", "expected_level", "expected_message"),
    [
        ({"label-studio-os-package": {"version": "1.17.0"}}, "ok", "1.17 is supported"),
        ({"label-studio-os-package": {"version": "1.23.9"}}, "ok", "1.23 is supported"),
        ({"label-studio-os-package": {"version": "1.9.2"}}, "warn", "1.9 is untested"),
        ({"label-studio-os-package": {"version": "1.24.0.dev0"}}, "warn", "1.24 is untested"),
        ({"release": "2.0"}, "warn", "does not report"),
        (("", 404), "warn", "does not report"),
    ],
)
def test_check_release_compares_fetched_version(response, expected_level, expected_message):
    app = Flask(__name__)
    app.add_url_rule("/api/version/", "version", lambda: response)
    with serve_app(app):
        result = check_release(fetch_release(LabelStudioClient(read_settings(label_studio_url=app.url))))
    assert result.level == expected_level
    assert expected_message in result.message


@pytest.mark.parametrize(
    ("url", "expected_levels"),
    [("http://studio.example", ["warn"]), ("https://studio.example", []), ("http://localhost:8080", [])],
)
def test_check_proxy_warns_of_unencrypted_token(monkeypatch, url, expected_levels):
    clear_proxy_variables(monkeypatch)
    monkeypatch.setenv("ALL_PROXY", "http://proxy.example")
    assert [result.level for result in check_proxy(httpx.URL(url))] == expected_levels
