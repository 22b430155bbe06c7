import shutil

import pytest
from typer.testing import CliRunner

from fourclick.cli import app
from ml_backend.errors import InputError, WeightsError
from ml_backend.modeling.checkpoint import load_model
from ml_backend.projects.model_registry import load_active_model
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from tests.support.model_versions import add_placeholder_version, stage_servable_version


@pytest.fixture
def project():
    return ProjectStore(read_settings().store_directory, 1)


@pytest.fixture
def versions(project):
    """The names of a promoted and a rejected version."""
    return add_placeholder_version(project, 1), add_placeholder_version(project, 2, passed=False)


def run_models_command(*arguments):
    result = CliRunner().invoke(app, ["models", *arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def list_version_states():
    lines = run_models_command("list").splitlines()
    return dict(line.split()[:2] for line in lines if line.startswith("  ") and line[2] != " ")


def test_models_list_shows_states(versions):
    assert list(list_version_states().items()) == [
        ("base", "previous"),
        (versions[0], "active"),
        (versions[1], "rejected"),
    ]


def test_models_list_shows_corrupt_version(project, versions):
    (project.get_version_directory(versions[0]) / "model.safetensors").write_bytes(b"truncated")
    assert list_version_states()[versions[0]] == "corrupt"


def test_models_promote_rejects_unknown_version(versions):
    with pytest.raises(InputError, match=r"no version '\.\./x'"):
        run_models_command("promote", "../x")


def test_models_rollback_reverts_promote(project, versions):
    run_models_command("promote", versions[1])
    assert project.read_record().active_version == versions[1]
    assert versions[0] in run_models_command("rollback", "--project", "1")
    assert project.read_record().active_version == versions[0]


def test_models_import_activates_copy_of_model(project):
    model_directory = stage_servable_version(project)
    expected_version = load_model(model_directory).version
    for _ in range(2):
        run_models_command("import", str(model_directory), "--project", "1")
    shutil.rmtree(model_directory)
    assert load_active_model(project, None).version == expected_version
    assert project.read_record().history == ["base", expected_version]


def test_models_import_rejects_corrupt_model(project):
    model_directory = stage_servable_version(project)
    (model_directory / "detector.safetensors").write_bytes(b"truncated")
    with pytest.raises(WeightsError, match=r"detector\.safetensors is corrupt"):
        run_models_command("import", str(model_directory), "--project", "1")
    assert not project.exists
