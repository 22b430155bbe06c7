"""Names that users' programs and stored files depend on. `public_contract.json` lists those that are released.

Many are derived from Python identifiers, so a rename can change one unnoticed. Adding a name needs no change here.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import typer
from typer.main import get_command

import fourclick
from fourclick.cli import app as cli_app
from ml_backend.label_studio.converters.regions import Provenance
from ml_backend.label_studio.interactive.schemas import EditorState
from ml_backend.modeling.checkpoint import CheckpointMetadata
from ml_backend.projects.job_queue import JobProgress, JobRequest
from ml_backend.projects.schemas import ProjectRecord
from ml_backend.server.app import create_app
from ml_backend.settings import read_settings
from training.calibration import calibrate_encoder

CONTRACT = json.loads(Path(__file__).with_name("public_contract.json").read_bytes())
JSON_MODELS = {
    "model.json": CheckpointMetadata,
    "project.json": ProjectRecord,
    "queued request": JobRequest,
    "job progress": JobProgress,
    "meta.fourclick": Provenance,
    "context.fourclick": EditorState,
}


def list_cli_flags(command_name):
    command = get_command(cli_app)
    for name in command_name.split():
        command = command.commands[name]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    return {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


def list_key_paths(schema, definitions, prefix=""):
    """Yield the dotted path of each object key in a JSON schema."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for key, value in schema.get("properties", {}).items():
        yield prefix + key
        yield from list_key_paths(value, definitions, f"{prefix}{key}.")
    for member in (*schema.get("anyOf", []), *filter(None, [schema.get("items")])):
        yield from list_key_paths(member, definitions, prefix)


def list_json_keys(model, mode):
    schema = model.model_json_schema(mode=mode)
    return set(list_key_paths(schema, schema.get("$defs", {})))


@pytest.fixture
def authenticated_app(pipeline):
    return create_app(read_settings(basic_auth_user="team", basic_auth_pass="secret"), pipeline)


@pytest.mark.parametrize(("command_name", "expected_flags"), CONTRACT["commands"].items())
def test_cli_command_keeps_flags(command_name, expected_flags):
    assert list_cli_flags(command_name) >= set(expected_flags)


@pytest.mark.parametrize(("route", "expected_status"), CONTRACT["status_without_credentials"].items())
def test_route_keeps_path_and_authentication(authenticated_app, route, expected_status):
    method, path = route.split()
    assert authenticated_app.url_map.bind("localhost").test(path, method)
    assert authenticated_app.test_client().open(path, method=method, json={}).status_code == expected_status


def test_metrics_keep_names(authenticated_app):
    text = authenticated_app.test_client().get("/metrics", auth=("team", "secret")).text
    assert {line.split()[2] for line in text.splitlines() if line.startswith("# TYPE")} >= set(CONTRACT["metrics"])


def test_settings_keep_environment_variables():
    assert set(read_settings().to_environment()) >= set(CONTRACT["environment"])


@pytest.mark.parametrize("mode", ["validation", "serialization"])
@pytest.mark.parametrize(("document", "expected_keys"), CONTRACT["json_keys"].items())
def test_json_document_keeps_keys(document, expected_keys, mode):
    assert list_json_keys(JSON_MODELS[document], mode) >= set(expected_keys)


@pytest.mark.parametrize(("name", "expected_parameters"), CONTRACT["python"].items())
def test_python_name_keeps_parameters(name, expected_parameters):
    module_name, attribute_path = name.split(":")
    target = importlib.import_module(module_name)
    for attribute in attribute_path.split("."):
        target = getattr(target, attribute)
    assert list(inspect.signature(target).parameters)[: len(expected_parameters)] == expected_parameters


def test_calibration_keeps_windows_flag():
    app = typer.Typer(add_completion=False)
    app.command()(calibrate_encoder)
    assert "--windows" in {flag for parameter in get_command(app).params for flag in parameter.opts}


def test_package_keeps_exported_names():
    assert set(fourclick.__all__) >= {"FourclickError", "Outline", "Segmenter"}
