"""The checks of `fourclick doctor`, which follow a request from Label Studio to the backend and back."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import httpx

from fourclick.label_studio.connect import format_ssrf_hint, format_unreachable_backend_message
from fourclick.label_studio.script_hook import SCRIPT_URL_PATH
from ml_backend.errors import FourclickError, InputError, UpstreamError
from ml_backend.label_studio.client.session import HttpStatusError, LabelStudioClient
from ml_backend.label_studio.client.tasks import fetch_project
from ml_backend.label_studio.editor_script import get_script_version, parse_script_version
from ml_backend.label_studio.labeling_config import ImageTag, parse_labeling_config
from ml_backend.label_studio.schemas import ProjectInfo
from ml_backend.settings import Settings
from ml_backend.utils.http_client import create_http_client, find_proxy

_MAX_SEARCHED_PROJECTS = 20
# Values of an ML backend's `state` in Label Studio's API.
_STATE_CONNECTED = "CO"
_STATE_DISCONNECTED = "DI"
_PAGE_TIMEOUT_SECONDS = 30
_PROXY_SCRIPT_URL_PATH = "fourclick.js"  # As in the nginx example of docs/deploying.md.
_Release = tuple[int, int]
"""Label Studio's major and minor version."""
_OLDEST_RELEASE, _NEWEST_RELEASE = (1, 17), (1, 23)


class CheckResult(NamedTuple):
    """The result of a check that does not stop the diagnostics. A failed check raises FourclickError instead."""

    level: Literal["ok", "warn"]
    message: str


def run_diagnostics(settings: Settings, project_id: int | None) -> bool:
    """Print one line per check, stop at the first failure, and return whether no check failed."""
    try:
        for level, message in _run_checks(settings, project_id):
            print(f"{level:<6}{message}", flush=True)
    except FourclickError as error:
        print(f"FAIL  {error}")
        return False
    return True


def _run_checks(settings: Settings, project_id: int | None) -> Iterator[CheckResult]:
    client = LabelStudioClient(settings)
    yield from check_proxy(client.base_url)
    user = client.request_json("GET", "api/current-user/whoami")
    yield CheckResult(
        "ok", f"Label Studio responds at {client.base_url}, and accepts the token of {user.get('email')}."
    )
    yield check_release(fetch_release(client))
    yield check_editor_script(str(client.base_url))

    project_info = fetch_project(client, project_id or _find_default_project_id(client))
    image_tag = _find_interactive_image_tag(project_info)
    tool_names = ", ".join(control.name for control in image_tag.smart_keypoint_controls) or "the rectangle"
    output_name = image_tag.output_control.name
    yield CheckResult(
        "ok", f"Project {project_info.id} takes prompts from {tool_names}, and results go to {output_name}."
    )
    yield from check_class_tags(image_tag, project_info.id)

    backend = _fetch_connected_backend(client, project_info.id)
    yield CheckResult("ok", f"Label Studio reaches the backend at {backend['url']} ({backend.get('model_version')}).")

    tasks = client.request_json("GET", "api/tasks/", params={"project": project_info.id, "page_size": 1})["tasks"]
    if not tasks:
        raise InputError(f"Project {project_info.id} has no task to test with. Import an image, and run this again.")
    _check_prediction(client, backend, image_tag, tasks[0]["id"])
    yield CheckResult("ok", f"The backend reads the image of task {tasks[0]['id']}, and segments an object in it.")


def check_proxy(label_studio_url: httpx.URL) -> Iterator[CheckResult]:
    """Warn if a proxy can read the token."""
    if label_studio_url.scheme == "http" and (proxy := find_proxy(label_studio_url)):
        message = f"The token is sent unencrypted through the proxy in {proxy[0]}."
        yield CheckResult("warn", f"{message} Add {label_studio_url.host} to NO_PROXY, or use an https:// URL.")


def fetch_release(client: LabelStudioClient) -> _Release | None:
    """Return the version of the open-source package, on which other editions are built, or None if it is hidden."""
    try:
        version = client.request_json("GET", "api/version/")["label-studio-os-package"]["version"]
    except (HttpStatusError, KeyError):
        return None
    match = re.match(r"(\d+)\.(\d+)", str(version))
    return (int(match[1]), int(match[2])) if match else None


def check_release(release: _Release | None) -> CheckResult:
    supported_range = f"{_format_release(_OLDEST_RELEASE)} to {_format_release(_NEWEST_RELEASE)}"
    if release is None:
        return CheckResult("warn", f"Label Studio does not report its version. fourclick supports {supported_range}.")
    if _OLDEST_RELEASE <= release <= _NEWEST_RELEASE:
        return CheckResult("ok", f"Label Studio {_format_release(release)} is supported.")
    return CheckResult(
        "warn", f"Label Studio {_format_release(release)} is untested. fourclick supports {supported_range}."
    )


def _format_release(release: _Release) -> str:
    return ".".join(map(str, release))


def check_editor_script(label_studio_url: str) -> CheckResult:
    """Check that Label Studio's pages load the editor script, and that it is the script of this fourclick version."""
    # No token is sent: the login page and the script are public, and the page redirects an authenticated user.
    headers = {"Connection": "close"}  # uWSGI closes each connection unannounced, so reusing one can fail.
    with create_http_client(base_url=label_studio_url, headers=headers, timeout=_PAGE_TIMEOUT_SECONDS) as client:
        try:
            page_html = client.get("user/login/").raise_for_status().text
            url_paths = [path for path in (SCRIPT_URL_PATH, _PROXY_SCRIPT_URL_PATH) if f'/{path}"' in page_html]
            served_script = client.get(url_paths[0]).raise_for_status().text if url_paths else None
        except httpx.HTTPError as error:
            cause = type(error).__name__
            if isinstance(error, httpx.HTTPStatusError):
                cause = f"HTTP {error.response.status_code}"
            return CheckResult("warn", f"The editor script was not checked: {cause} for {error.request.url.path}.")

    if served_script is None:
        return CheckResult(
            "warn",
            "The editor script is not active, unless annotators have it in a browser extension. "
            "Run `fourclick script install` on Label Studio's machine, and restart Label Studio.",
        )
    if parse_script_version(served_script) == get_script_version():
        return CheckResult("ok", f"The editor script is active and current ({get_script_version()}).")
    if url_paths[0] == SCRIPT_URL_PATH:
        fix = "Run `fourclick script install` again."
    else:
        fix = f"Replace the proxy's /{_PROXY_SCRIPT_URL_PATH} with the output of `fourclick script`."
    return CheckResult("warn", f"The editor script is active, but is from another version of fourclick. {fix}")


def check_class_tags(image_tag: ImageTag, project_id: int) -> Iterator[CheckResult]:
    """Warn of classes that are in only one of the tag that selects a class and the tags that store it."""
    if image_tag.class_selector is None:
        return
    selector_name = repr(image_tag.class_selector.name)
    output_names = ", ".join(repr(control.name) for control in image_tag.class_controls)
    fix = f"Run `fourclick connect --project {project_id}`, or add the labels to the labeling config."
    if class_names := image_tag.unselectable_classes:
        message = f"Annotators cannot select {class_names}: defined in {output_names}, but not in {selector_name}."
        yield CheckResult("warn", f"{message} {fix}")
    if class_names := image_tag.unstorable_classes:
        message = f"Prompts for {class_names} get no region: defined in {selector_name}, but not in {output_names}."
        yield CheckResult("warn", f"{message} {fix}")


def _find_default_project_id(client: LabelStudioClient) -> int:
    """Return the ID of the newest project that has a backend, or else of the newest project."""
    query = {"ordering": "-created_at", "page_size": _MAX_SEARCHED_PROJECTS}
    project_ids = [
        int(project["id"]) for project in client.request_json("GET", "api/projects/", params=query)["results"]
    ]
    if not project_ids:
        raise InputError("Label Studio has no project. Create one with `fourclick connect --classes Cat,Dog`.")
    return next((project_id for project_id in project_ids if _fetch_backends(client, project_id)), project_ids[0])


def _find_interactive_image_tag(project_info: ProjectInfo) -> ImageTag:
    for image_tag in parse_labeling_config(project_info.label_config).values():
        prompt_controls = image_tag.smart_keypoint_controls + image_tag.find_controls("rectangle", "rectanglelabels")
        if any(control.smart for control in prompt_controls):
            return image_tag
    raise InputError(
        f"Project {project_info.id} has no smart keypoint tool on an image. "
        f"`fourclick connect --project {project_info.id}` adds the tools."
    )


def _fetch_backends(client: LabelStudioClient, project_id: int) -> list[dict[str, Any]]:
    """List the project's ML backends. Label Studio refreshes each one's `state` by calling /health and /setup."""
    return list(client.request_json("GET", "api/ml/", params={"project": project_id}))


def _fetch_connected_backend(client: LabelStudioClient, project_id: int) -> dict[str, Any]:
    backend = next((backend for backend in _fetch_backends(client, project_id) if backend["is_interactive"]), None)
    connect_command = f"fourclick connect --project {project_id}"
    if backend is None:
        raise InputError(f"Project {project_id} has no interactive backend. Run `{connect_command}`.")
    backend_url = backend["url"]
    if backend["state"] == _STATE_DISCONNECTED:
        raise UpstreamError(
            f"{format_unreachable_backend_message(backend_url)} If that is correct: {format_ssrf_hint(backend_url)}"
        )
    if backend["state"] != _STATE_CONNECTED:
        raise UpstreamError(
            "The backend rejects Label Studio's requests, most likely because of wrong credentials. Set the backend's "
            "BASIC_AUTH_USER and BASIC_AUTH_PASS in this shell, "
            f"and run `{connect_command} --backend-url {backend_url}`."
        )
    return backend


def _check_prediction(client: LabelStudioClient, backend: dict[str, Any], image_tag: ImageTag, task_id: int) -> None:
    """Request a prediction for a box and a click at the image's center.

    The request has the editor script's `context.fourclick` key. Without it the response omits the backend's error.
    """
    class_control = image_tag.class_control
    class_names = [label.result_value for label in class_control.labels[:1]] if class_control else []
    box = {
        "id": "doctor",
        "type": "rectangle",
        "to_name": image_tag.name,
        "value": {"x": 25, "y": 25, "width": 50, "height": 50, "labels": class_names},
    }
    click = {
        "id": "click",
        "type": "keypoint",
        "to_name": image_tag.name,
        "is_positive": True,
        "value": {"x": 50, "y": 50},
    }
    body = {"task": task_id, "context": {"result": [box, click], "fourclick": {}}}
    response_body = client.request_json("POST", f"api/ml/{backend['id']}/interactive-annotating", json=body)
    prediction = response_body.get("data") or {}
    if prediction.get("error"):
        raise UpstreamError(f"The backend, with its own settings, fails on task {task_id}: {prediction['error']}")
    if not prediction.get("result"):
        raise UpstreamError(f"The backend at {backend['url']} returned no region for task {task_id}. See its log.")
