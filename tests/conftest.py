import os
from pathlib import Path

import pytest
from hypothesis import settings
from PIL import Image

from ml_backend.engines import create_engine
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.preannotation import executor
from ml_backend.server.app import create_app
from ml_backend.settings import Settings, read_settings
from tests.support import predict_requests, servers, synthetic_image
from tests.support.mock_label_studio import MockLabelStudio
from tests.support.notched_discs import write_dataset

MAX_WORKER_COUNT = 4  # Each worker loads the networks, in about 2 GB.
pytest.register_assert_rewrite("tests.support.editor_walk")
pytest_plugins = ["tests.support.training_fixtures"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
for name in Settings.model_fields:
    os.environ.pop(name.upper(), None)


def pytest_xdist_auto_num_workers(config):
    """Run only the default selection in parallel. Slow tests use every core, and a single file needs no workers."""
    is_default_selection = config.option.markexpr.startswith("not slow") and not config.option.file_or_dir
    worker_count = min(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(), MAX_WORKER_COUNT
    )
    return worker_count if is_default_selection and worker_count > 1 else 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).with_name("e2e")):
            item.add_marker("slow")
        if "make_data_directory" in item.fixturenames:
            item.add_marker("label_studio")


@pytest.fixture(autouse=True)
def isolated_model_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MODEL_DIR", str(tmp_path_factory.mktemp("store")))


@pytest.fixture(scope="session")
def pipeline():
    return SegmentationPipeline(create_engine())


@pytest.fixture(scope="session")
def synthetic_image_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("synthetic_image") / "scene.png"
    Image.fromarray(synthetic_image.render_pixels()).save(path)
    return path


@pytest.fixture
def image_server():
    with servers.serve_images() as app:
        yield app


@pytest.fixture(scope="session")
def notched_disc_dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("notched_discs"), range(16), 4)


@pytest.fixture
def make_client(pipeline):
    return lambda **settings: create_app(read_settings(**settings), pipeline).test_client()


@pytest.fixture
def make_post_predict(make_client, image_server):
    def make(**settings):
        client = make_client(**settings)

        def post_predict(clicks, **options):
            response = client.post(
                "/predict",
                json=predict_requests.build_predict_request(f"{image_server.url}/scene.png", clicks, **options),
            )
            assert response.status_code == 200, response.json
            return response.json["results"][0]["result"]

        return post_predict

    return make


@pytest.fixture
def post_predict(make_post_predict):
    """A function that posts clicks to /predict and returns the result items."""
    return make_post_predict()


@pytest.fixture
def mock_label_studio(monkeypatch):
    """A mock Label Studio that the settings point at."""
    with servers.serve_app(MockLabelStudio()) as app:
        for name, value in app.environment.items():
            monkeypatch.setenv(name, value)
        yield app


@pytest.fixture
def shared_pipeline_executor(pipeline, monkeypatch):
    """Make batch workers reuse the `pipeline` fixture."""
    monkeypatch.setattr(executor, "SegmentationPipeline", lambda *_, **__: pipeline)
