"""Generates the Nuclio functions that connect a self-hosted CVAT to the backend."""

import json
import shlex
from pathlib import Path
from typing import Any

import yaml

from fourclick.cvat import nuclio_handler
from ml_backend.errors import InputError
from ml_backend.preannotation.detector_router import ClassAliases
from ml_backend.settings import MEGABYTE, Settings

_INTERACTOR_ANNOTATIONS = {"type": "interactor", "version": "2", "spec": "[]", "min_neg_points": "0"}
_ANNOTATIONS_BY_ROUTE = {
    "extreme": _INTERACTOR_ANNOTATIONS
    | {
        "name": "fourclick: four extreme points",
        "min_pos_points": "4",
        "help_message": "Click the leftmost, topmost, rightmost and lowest points. "
        "Then left-click to add, and right-click to remove.",
    },
    "points": _INTERACTOR_ANNOTATIONS
    | {
        "name": "fourclick: points and box",
        "min_pos_points": "1",
        "startswith_box_optional": "true",
        "help_message": "Left-click inside the object, and right-click on what does not belong to it.",
    },
    "detect": {"name": "fourclick: detector", "type": "detector"},
    "similar": _INTERACTOR_ANNOTATIONS
    | {
        "name": "fourclick: similar objects",
        "min_pos_points": "0",
        "startswith_box": "true",
        "help_message": "Draw a box around one object. Then left-click a missed object, and right-click a wrong one.",
    },
}


def write_functions(
    output_directory: Path,
    settings: Settings,
    backend_url: str,
    project_id: int | None,
    classes: ClassAliases,
    first_port: int,
) -> list[str]:
    """Write one directory per function, and return `nuctl` commands that create CVAT's project and deploy them.

    The commands read the credentials from the environment, so no file contains them. If `classes` is empty, the
    detector function is omitted.
    """
    routes = [route for route in _ANNOTATIONS_BY_ROUTE if classes or route != "detect"]
    for directory in (output_directory / route for route in routes):
        if any(directory.glob("*")) and not (directory / "forward.json").exists():
            raise InputError(f"{directory} contains files that fourclick did not write. Choose another --out.")
    query, name_suffix = ("", "") if project_id is None else (f"?project={project_id}", f"-{project_id}")
    commands = ["nuctl create project cvat --platform local"]
    for port, route in enumerate(routes, first_port):
        annotations, extra_fields = _ANNOTATIONS_BY_ROUTE[route], {}
        if route == "detect":
            labels = [{"id": label_id, "name": name, "type": "polygon"} for label_id, name in enumerate(classes)]
            annotations = annotations | {"spec": json.dumps(labels)}
            extra_fields = {"classes": dict(classes)}
        forward_config = {"url": f"{backend_url}/cvat/{route}{query}", "adds": extra_fields}
        function_config = _build_function_config(f"fourclick-{route}{name_suffix}", annotations, port, settings)
        directory = output_directory / route
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "forward.json").write_text(json.dumps(forward_config, indent=1))
        (directory / "function.yaml").write_text(yaml.safe_dump(function_config, sort_keys=False))
        (directory / "main.py").write_bytes(Path(nuclio_handler.__file__).read_bytes())
        commands.append(
            f"nuctl deploy --project-name cvat --platform local --path {shlex.quote(str(directory))} "
            """--platform-config '{"attributes": {"network": "cvat_cvat"}}' """
            '--env BASIC_AUTH_USER="$BASIC_AUTH_USER" --env BASIC_AUTH_PASS="$BASIC_AUTH_PASS"'
        )
    return commands


def _build_function_config(name: str, annotations: dict[str, str], port: int, settings: Settings) -> dict[str, Any]:
    """Return the content of `function.yaml`."""
    trigger_attributes = {"port": port, "maxRequestBodySize": int(settings.fourclick_max_body_mb * MEGABYTE)}
    return {
        "metadata": {"name": name, "namespace": "cvat", "annotations": annotations},
        "spec": {
            "description": annotations["name"],
            "runtime": "python:3.11",
            "handler": "main:handler",
            "eventTimeout": "120s",
            "build": {"image": f"cvat.{name}", "baseImage": "python:3.11-slim"},
            "triggers": {
                "http": {
                    "kind": "http",
                    "numWorkers": 2,
                    "workerAvailabilityTimeoutMilliseconds": 10000,
                    "attributes": trigger_attributes,
                }
            },
            "platform": {"attributes": {"restartPolicy": {"name": "always"}, "mountMode": "volume"}},
        },
    }
