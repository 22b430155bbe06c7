"""`connect` and `doctor` against a real Label Studio."""

import re
import socket
from contextlib import contextmanager
from functools import partial

import pytest

from fourclick.label_studio.config_builder import build_labeling_config
from ml_backend.label_studio.client.image_loader import ImageLoader
from ml_backend.settings import read_settings
from tests.support.in_process_cli import invoke_cli
from tests.support.synthetic_image import encode_image, render_pixels

CUSTOM_CONFIG = """<View>
  <!-- Ask before you change this -->
  <Image name="photo" value="$image"/>
  <PolygonLabels name="label" toName="photo"><Label value="R&amp;D &lt;b&gt;" hotkey="q"/></PolygonLabels>
</View>"""
POLYGON_VALUE = {"points": [[1, 1], [9, 1], [9, 9]], "polygonlabels": ["R&D <b>"]}
ANNOTATION_RESULT = [{"from_name": "label", "to_name": "photo", "type": "polygonlabels", "value": POLYGON_VALUE}]


@contextmanager
def reserve_closed_port(host):
    """Yield the URL of a bound socket that does not listen, so that connections to it are refused."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind((host, 0))
        yield f"http://{host}:{reserved_socket.getsockname()[1]}"


def fetch_first_task(client, project_id):
    return client.request_json("GET", "api/tasks/", params={"project": project_id})["tasks"][0]


def fetch_labeling_config(client, project_id):
    return client.request_json("GET", f"api/projects/{project_id}/")["label_config"]


@pytest.fixture
def client(connector):
    return connector.client


@pytest.fixture
def invoke_stack_cli(running_stack):
    return partial(invoke_cli, **running_stack[0])


@pytest.fixture
def invoke_connect(invoke_stack_cli, running_stack):
    return partial(invoke_stack_cli, "connect", "--backend-url", running_stack[1])


@pytest.fixture
def custom_project_id(client):
    """A project with CUSTOM_CONFIG, one annotated task and no backend."""
    body = {"title": "Custom", "label_config": CUSTOM_CONFIG}
    project_id = client.request_json("POST", "api/projects/", json=body)["id"]
    client.request_json("POST", f"api/projects/{project_id}/import", files={"a.png": ("a.png", encode_image())})
    task_id = fetch_first_task(client, project_id)["id"]
    client.request_json("POST", f"api/tasks/{task_id}/annotations/", json={"result": ANNOTATION_RESULT})
    return project_id


def test_connect_shows_diff_and_keeps_config_when_declined(invoke_connect, client, custom_project_id):
    exit_code, output = invoke_connect("--project", custom_project_id, stdin="n\n")
    assert exit_code == 1
    assert '+  <KeyPoint name="outline" toName="photo"' in output
    assert fetch_labeling_config(client, custom_project_id) == CUSTOM_CONFIG


def test_connect_is_idempotent_and_keeps_annotations(invoke_connect, invoke_stack_cli, client, custom_project_id):
    assert invoke_connect("--project", custom_project_id, stdin="y\n")[0] == 0
    assert invoke_connect("--project", custom_project_id)[0] == 0  # A confirmation prompt would abort.

    task_id = fetch_first_task(client, custom_project_id)["id"]
    assert "Ask before you change this" in fetch_labeling_config(client, custom_project_id)
    assert len(client.request_json("GET", "api/ml/", params={"project": custom_project_id})) == 1
    assert client.request_json("GET", f"api/tasks/{task_id}/annotations/")[0]["result"] == ANNOTATION_RESULT
    exit_code, output = invoke_stack_cli("doctor")
    assert exit_code == 0, output
    assert f"image of task {task_id}" in output
    assert "ok    Label Studio 1.23 is supported" in output
    assert "ok    The editor script is active and current" in output


@pytest.mark.parametrize(
    ("host", "expected_message"),
    [("127.0.0.2", "USER_ADDITIONAL_BANNED_SUBNETS="), ("127.0.0.1", "fourclick serve")],
    ids=["blocked", "stopped"],
)
def test_connect_reports_unreachable_backend(invoke_stack_cli, host, expected_message):
    with reserve_closed_port(host) as backend_url:
        _, output = invoke_stack_cli("connect", "--classes", 'Cat, "Dog, small"', "--backend-url", backend_url)
    assert expected_message in output


@pytest.mark.parametrize(("arguments", "expected_count"), [([], 0), (["--strokes"], 1)])
def test_connect_adds_stroke_labels_only_on_request(invoke_connect, client, arguments, expected_count):
    _, output = invoke_connect("--classes", "Cat", *arguments)
    project_id = re.match(r"Project (\d+) is connected", output)[1]
    assert fetch_labeling_config(client, project_id).count('value="Include"') == expected_count


def test_connect_reports_wrong_backend_password(invoke_connect):
    assert "BASIC_AUTH_PASS" in invoke_connect("--classes", "Cat", BASIC_AUTH_PASS="wrong")[1]


def test_connect_reports_unknown_project(invoke_connect):
    assert "has no project 9999" in invoke_connect("--project", 9999)[1]


def test_doctor_reports_missing_prompt_tools(invoke_stack_cli, custom_project_id):
    assert "no smart keypoint tool" in invoke_stack_cli("doctor", "--project", custom_project_id)[1]


@pytest.mark.parametrize(
    ("closing_tag", "expected_warning"),
    [
        ("</PolygonLabels>", "Annotators cannot select ['Bird']: defined in 'poly', but not in 'label'."),
        ("</Labels>", "Prompts for ['Bird'] get no region: defined in 'label', but not in 'poly'."),
    ],
)
def test_doctor_reports_class_mismatch_until_next_connect(
    invoke_stack_cli, invoke_connect, make_project, closing_tag, expected_warning
):
    config = build_labeling_config(["Cat", "Dog"]).replace(closing_tag, f'<Label value="Bird"/>{closing_tag}')
    project_id = make_project(config)
    assert f"warn  {expected_warning}" in invoke_stack_cli("doctor", "--project", project_id)[1]
    assert invoke_connect("--project", project_id, "--yes")[0] == 0
    exit_code, output = invoke_stack_cli("doctor", "--project", project_id)
    assert exit_code == 0
    assert "warn" not in output


def test_doctor_reports_invalid_token(invoke_stack_cli):
    assert "LABEL_STUDIO_API_KEY" in invoke_stack_cli("doctor", LABEL_STUDIO_API_KEY="0" * 40)[1]


def test_doctor_reports_unreachable_label_studio(invoke_stack_cli):
    with reserve_closed_port("127.0.0.1") as label_studio_url:
        assert "host.docker.internal" in invoke_stack_cli("doctor", "--url", label_studio_url)[1]


def test_doctor_reports_missing_image(invoke_stack_cli, make_project, client, image_server):
    task_id = fetch_first_task(client, make_project())["id"]
    client.request_json("PATCH", f"api/tasks/{task_id}/", json={"data": {"image": f"{image_server.url}/missing.png"}})
    exit_code, output = invoke_stack_cli("doctor")
    assert exit_code == 1
    assert "missing.png" in output
    assert "HTTP 404" in output


def test_load_image_reads_upload_with_personal_access_token(make_project, client, running_stack):
    task = fetch_first_task(client, make_project())
    token = client.request_json("POST", "api/token/")["token"]
    settings = read_settings(label_studio_url=running_stack[0]["LABEL_STUDIO_URL"], label_studio_api_key=token)
    image = ImageLoader(settings).load_image(task["data"]["image"], task["id"])
    assert (image.pixels == render_pixels()).all()
