import pytest

from ml_backend.errors import InputError
from tests.support import synthetic_image
from tests.support.dataset_documents import build_item, build_json_export, read_document


@pytest.fixture(autouse=True)
def isolated_cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def test_read_export_downloads_missing_image(image_server, tmp_path):
    tasks = build_json_export({"result": [build_item("a")]}, image_url=f"{image_server.url}/scene.png")
    (image,) = read_document(tmp_path, tasks).images
    assert image.instances[0].area == 360 * 300


def test_read_export_does_not_cache_invalid_download(image_server, tmp_path):
    tasks = build_json_export({"result": [build_item("a")]}, image_url=f"{image_server.url}/b.png")
    image_server.files["b.png"] = b"<html>"
    with pytest.raises(InputError, match="downloads failed"):
        read_document(tmp_path, tasks)
    image_server.files["b.png"] = synthetic_image.encode_image()
    assert read_document(tmp_path, tasks).images[0].width == synthetic_image.SIZE[0]
