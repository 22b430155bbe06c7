import pytest

from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from tests.support.model_versions import add_placeholder_version, add_version, stage_servable_version
from tests.support.predict_requests import build_extreme_clicks, build_predict_request
from tests.support.synthetic_image import ELLIPSE


@pytest.fixture
def project():
    return ProjectStore(read_settings().store_directory, 1)


@pytest.fixture
def replicas(make_client):
    return [make_client(), make_client()]


@pytest.fixture
def get_served_versions(replicas, image_server):
    """A function that returns the set of versions in all replicas' responses and region metadata."""

    def get_versions(project_id=1):
        project_field = {"project": f"{project_id}.17"}
        body = build_predict_request(f"{image_server.url}/scene.png", build_extreme_clicks(ELLIPSE)) | project_field
        versions = set()
        for replica in replicas:
            (prediction,) = replica.post("/predict", json=body).json["results"]
            versions.add(prediction["model_version"])
            versions.add(prediction["result"][0]["meta"]["fourclick"]["model"])
            versions.add(replica.post("/setup", json=project_field).json["model_version"])
        return versions

    return get_versions


def test_replicas_serve_promoted_version(project, replicas, get_served_versions, pipeline):
    assert get_served_versions() == {pipeline.model.version}
    version = add_version(project, stage_servable_version(project))
    assert get_served_versions() == {version}
    assert get_served_versions(project_id=2) == {pipeline.model.version}
    assert replicas[0].get("/versions").json["versions"][0] == version
    project.promote_version("base")
    assert get_served_versions() == {pipeline.model.version}


def test_replicas_skip_corrupt_version(project, replicas, get_served_versions):
    valid_version = add_version(project, stage_servable_version(project))
    corrupt_version = add_placeholder_version(project, 1)
    (project.get_version_directory(corrupt_version) / "model.safetensors").write_bytes(b"truncated")
    assert get_served_versions() == {valid_version}
    assert f"{corrupt_version} cannot be loaded" in replicas[0].get("/status").text


def test_replicas_serve_base_model_if_record_is_corrupt(project, replicas, get_served_versions, pipeline):
    add_version(project, stage_servable_version(project))
    (project.directory / "project.json").write_text("{")
    assert get_served_versions() == {pipeline.model.version}
    assert "project.json is corrupt" in replicas[0].get("/status").text
