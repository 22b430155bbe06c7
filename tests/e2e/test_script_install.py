"""`fourclick script install` on a real Label Studio."""

import subprocess

import pytest

from fourclick.demo.environment import get_environment_directory, get_executable_path
from fourclick.label_studio.diagnostics import check_editor_script
from fourclick.processes import LOOPBACK, ChildProcess, build_label_studio_environment, find_free_port
from tests.support.in_process_cli import invoke_cli


@pytest.fixture
def environment_directory(tmp_path, monkeypatch):
    """A disposable virtual environment whose packages are symlinks to those of the demo's environment."""
    directory = tmp_path / "environment"
    (source_directory,) = get_environment_directory().glob("lib/*/site-packages")
    subprocess.run([get_executable_path("python"), "-m", "venv", "--without-pip", directory], check=True)
    (target_directory,) = directory.glob("lib/*/site-packages")
    for path in source_directory.iterdir():
        if path.name != "__pycache__":
            (target_directory / path.name).symlink_to(path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user-data"))
    return directory


def test_installed_script_runs_under_enforced_csp_until_uninstalled(
    make_data_directory, environment_directory, browser
):
    assert invoke_cli("script", "install", environment_directory)[0] == 0
    data_directory, port = make_data_directory(), find_free_port()
    environment = build_label_studio_environment(data_directory) | {
        "DJANGO_SETTINGS_MODULE": "core.settings.label_studio",  # As in Label Studio's Docker image.
        "LS_CSP_REPORT_ONLY": "false",
    }
    command = [environment_directory / "bin/python", "-m", "label_studio.server", "start", "--no-browser"]
    command += ["--internal-host", LOOPBACK, "--port", str(port)]
    with (
        ChildProcess("Label Studio", command, environment, port, data_directory / "label-studio.log") as label_studio,
        browser.new_context() as context,
    ):
        label_studio.wait_until_healthy()
        page = context.new_page()
        response = page.goto(f"{label_studio.url}/user/login/")
        assert response.text().rstrip().endswith("</html>")
        assert "nonce-" in response.headers["content-security-policy"]
        assert page.evaluate("Boolean(window.fourclick)")
        assert "active and current" in check_editor_script(label_studio.url).message

        assert invoke_cli("script", "uninstall", environment_directory)[0] == 0
        page.reload()
        assert not page.evaluate("Boolean(window.fourclick)")
        assert "not active" in check_editor_script(label_studio.url).message


def test_middleware_leaves_uploaded_html_unchanged(connector, make_project):
    document = b"<html><head></head><body>Text</body></html>"
    project_id = make_project(files={"page.html": document})
    (upload,) = connector.client.request_json("GET", f"api/projects/{project_id}/file-uploads", params={"all": True})
    response = connector.client.send_request(connector.client.build_url(f"data/{upload['file']}"))
    assert response.read() == document
