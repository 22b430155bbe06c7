"""Label Studio project setup and backend registration."""

import json
from collections.abc import Callable
from ipaddress import ip_address, ip_network
from typing import Any

import httpx

from fourclick.label_studio.config_builder import add_prompt_tools, build_labeling_config, diff_configs
from fourclick.model_selection import filter_supported_classes, parse_class_names
from ml_backend.errors import InputError, UpstreamError
from ml_backend.label_studio.client.session import HttpStatusError, LabelStudioClient
from ml_backend.label_studio.client.tasks import fetch_project
from ml_backend.label_studio.converters.predictions import QUEUED_VERSION
from ml_backend.label_studio.labeling_config import collect_class_aliases, parse_labeling_config
from ml_backend.label_studio.schemas import UNCERTAINTY_SAMPLING, parse_project_options
from ml_backend.modeling.checkpoint import ModelBundle
from ml_backend.preannotation.detector_router import ClassAliases
from ml_backend.settings import Settings, parse_base_url

BACKEND_TITLE = "fourclick"
_SEQUENTIAL_SAMPLING = "Sequential sampling"
_MIN_TITLE_LENGTH = 3
_MAX_TITLE_LENGTH = 50
# The subnets that Label Studio's SSRF protection blocks by default.
_DEFAULT_BANNED_SUBNETS = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
    192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
    ::/127 ::ffff:0:0/96 ::ffff:0:0:0/96 64:ff9b::/96 64:ff9b:1::/48 100::/64 2001::/32 2001:20::/28
    2001:db8::/32 2002::/16 fc00::/7 fe80::/10 ff00::/8
"""


def build_ssrf_settings(allowed_address: str) -> dict[str, str]:
    """Return Label Studio environment variables that unblock one IP address and no other reserved address."""
    allowed_network: Any = ip_network(ip_address(allowed_address))
    banned_subnets: list[Any] = []
    for subnet in map(ip_network, _DEFAULT_BANNED_SUBNETS.split()):
        if allowed_network.network_address in subnet:
            banned_subnets += sorted(subnet.address_exclude(allowed_network))
        else:
            banned_subnets.append(subnet)
    return {
        "USE_DEFAULT_BANNED_SUBNETS": "false",
        "USER_ADDITIONAL_BANNED_SUBNETS": ",".join(map(str, banned_subnets)),
    }


def format_ssrf_hint(backend_url: str) -> str:
    host = httpx.URL(backend_url).host
    try:
        assignments = "\n".join(f"{name}={value}" for name, value in build_ssrf_settings(host).items())
    except ValueError:
        return f"Pass --backend-url with an IP address instead of {host} to get the settings that allow it."
    return f"Restart Label Studio with these environment variables, which allow only {host}:\n{assignments}"


def format_unreachable_backend_message(backend_url: str) -> str:
    return (
        f"Label Studio gets no response from a backend at {backend_url}. Check that `fourclick serve` is running "
        "with the same BASIC_AUTH_USER and BASIC_AUTH_PASS as this command. --backend-url must be the URL as seen "
        "from Label Studio: inside a container, localhost is that container."
    )


def validate_backend_url(backend_url: str) -> str:
    try:
        return parse_base_url(backend_url)
    except ValueError as error:
        raise InputError(f"--backend-url is invalid: {error}.") from None


def fetch_project_classes(settings: Settings, project_id: int, model: ModelBundle) -> ClassAliases:
    """Return the classes of the project's labeling config that a detector supports."""
    project_info = fetch_project(LabelStudioClient(settings), project_id)
    classes = collect_class_aliases(parse_labeling_config(project_info.label_config))
    return filter_supported_classes(model, classes)


class Connector:
    """Configures Label Studio projects to use the backend at `backend_url`."""

    def __init__(self, settings: Settings, backend_url: str) -> None:
        self.client = LabelStudioClient(settings)
        self._credentials = settings.credentials
        self._backend_url = validate_backend_url(backend_url)

    def create_project(self, title: str, class_list: str, strokes: bool) -> int:
        """Create a project with the recommended labeling config, and return its ID."""
        labeling_config = build_labeling_config(parse_class_names(class_list), strokes)
        title_length = len(title.strip())
        if not _MIN_TITLE_LENGTH <= title_length <= _MAX_TITLE_LENGTH:
            raise InputError(
                f"--title must have {_MIN_TITLE_LENGTH} to {_MAX_TITLE_LENGTH} characters, got {title_length}."
            )
        body = {"title": title, "label_config": labeling_config}
        return int(self.client.request_json("POST", "api/projects/", json=body)["id"])

    def add_tools(self, project_id: int, strokes: bool, confirm_change: Callable[[str], None]) -> None:
        """Add the missing prompt tools to a project's labeling config.

        `confirm_change` is called with the unified diff before anything is written, and raises to cancel.
        """
        current_config = fetch_project(self.client, project_id).label_config
        updated_config = add_prompt_tools(current_config, strokes)
        if updated_config == current_config:
            return
        confirm_change(diff_configs(current_config, updated_config))
        if fetch_project(self.client, project_id).label_config != current_config:
            raise InputError(
                f"The labeling config of project {project_id} was modified concurrently. Run the command again."
            )
        self._update_project(project_id, label_config=updated_config)

    def register_backend(self, project_id: int, **options: Any) -> None:
        """Create or update the project's ML backend entry. Project `options` that are None keep their stored value."""
        existing_backend = self._find_existing_backend(project_id)
        title = existing_backend["title"] if existing_backend else BACKEND_TITLE
        body: dict[str, Any] = {
            "project": project_id,
            "title": title,
            "url": self._backend_url,
            "is_interactive": True,
            "auth_method": "BASIC_AUTH" if self._credentials else "NONE",
        }
        if self._credentials:
            body["basic_auth_user"], body["basic_auth_pass"] = self._credentials
        if changed_options := {name: value for name, value in options.items() if value is not None}:
            stored_options = parse_project_options(existing_backend and existing_backend.get("extra_params"))
            # Label Studio's settings page edits `extra_params` as a JSON string, not as an object.
            body["extra_params"] = json.dumps(stored_options.model_dump(exclude_defaults=True) | changed_options)
        self._save_backend(body, existing_backend["id"] if existing_backend else None)

        active_learning, project_info = options.get("active_learning"), fetch_project(self.client, project_id)
        if active_learning:
            self._update_project(project_id, sampling=UNCERTAINTY_SAMPLING, show_collab_predictions=True)
        elif active_learning is False and project_info.uses_uncertainty_sampling:
            self._update_project(project_id, sampling=_SEQUENTIAL_SAMPLING, model_version=title)
        elif active_learning is False and project_info.model_version == QUEUED_VERSION:  # The user changed `sampling`.
            self._update_project(project_id, model_version=title)
        elif options.get("preannotate") and not project_info.uses_uncertainty_sampling:
            # Label Studio shows only predictions of `model_version`, which an import can have set to another model.
            self._update_project(project_id, model_version=title, show_collab_predictions=True)

    def _find_existing_backend(self, project_id: int) -> dict[str, Any] | None:
        """Return the project's entry for this backend, matched by title or URL.

        Raises:
            InputError: If another backend of the project is interactive.
        """
        backends = self.client.request_json("GET", "api/ml/", params={"project": project_id})
        existing_backend = next(
            (
                backend
                for backend in backends
                if backend["title"] == BACKEND_TITLE or backend["url"] == self._backend_url
            ),
            None,
        )
        for backend in backends:
            if backend is not existing_backend and backend["is_interactive"]:
                raise InputError(
                    f"Project {project_id} already has the interactive backend {backend['title']!r}. Disable its "
                    "interactive preannotations under Settings > Model, "
                    f"and run `fourclick connect --project {project_id}`."
                )
        return existing_backend

    def _save_backend(self, body: dict[str, Any], backend_id: int | None) -> None:
        try:
            if backend_id is None:
                self.client.request_json("POST", "api/ml/", json=body)
            else:
                self.client.request_json("PATCH", f"api/ml/{backend_id}", json=body)
        except HttpStatusError as error:
            if error.response.status_code == httpx.codes.FORBIDDEN:
                message = f"Label Studio blocks backends on local addresses. {format_ssrf_hint(self._backend_url)}"
            elif error.response.status_code == httpx.codes.BAD_REQUEST:
                message = format_unreachable_backend_message(self._backend_url)
            else:
                raise
            raise UpstreamError(f"{message}\nThen run `fourclick connect --project {body['project']}`.") from None

    def _update_project(self, project_id: int, **fields: Any) -> None:
        self.client.request_json("PATCH", f"api/projects/{project_id}/", json=fields)
