import json
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import takewhile

import httpx
import pytest

from fourclick.processes import find_free_port


@contextmanager
def start_demo(data_directory):
    """Yield an authenticated client of the demo's Label Studio. On exit, check that signals stop both servers."""
    label_studio_port, backend_port = find_free_port(), find_free_port()
    options = [f"--folder={data_directory}", f"--port={label_studio_port}", f"--backend-port={backend_port}"]
    command = [sys.executable, "-m", "fourclick", "demo", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            welcome_message = "".join(takewhile(lambda line: "Ctrl-C" not in line, process.stdout))
            account = json.loads((data_directory / "login.json").read_text())
            assert account["password"] in welcome_message
            label_studio_url = re.search(r"(http://\S+)/projects", welcome_message)[1]
            headers = {"Authorization": f"Token {account['token']}"}
            with httpx.Client(base_url=label_studio_url, headers=headers, timeout=60) as client:
                yield client
        finally:
            # `timeout uv run` repeats a stop signal, which must not abort the shutdown.
            for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGTERM):
                process.send_signal(signal_number)
                time.sleep(0.05)
    assert process.returncode == 0
    for port in (label_studio_port, backend_port):
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"http://127.0.0.1:{port}/health")


def test_demo_keeps_project_and_annotations_across_restart(make_data_directory):
    data_directory = make_data_directory()
    with start_demo(data_directory) as client:
        client.post("/api/tasks/1/annotations/", json={"result": []}).raise_for_status()
    with start_demo(data_directory) as client:
        project, coin_project = client.get("/api/projects/", params={"ordering": "created_at"}).json()["results"]
        backends = client.get("/api/ml/", params={"project": project["id"]}).json()
    assert (project["task_number"], coin_project["task_number"]) == (5, 6)
    assert project["total_annotations_number"] == 1
    assert [backend["state"] for backend in backends] == ["CO"]
    assert json.loads(backends[0]["extra_params"]) == {"preannotate": True}
