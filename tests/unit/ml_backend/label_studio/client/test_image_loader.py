import base64

import pytest

from ml_backend.errors import InputError
from ml_backend.label_studio.client.image_loader import ImageLoader, resolve_file_route
from ml_backend.settings import read_settings
from tests.support import synthetic_image

BASE_URL = "https://studio.example/labeling"
TASK_ID = 7


@pytest.mark.parametrize(
    ("image_url", "expected_route"),
    [
        ("/data/upload/1/a.jpg", "data/upload/1/a.jpg"),
        ("/labeling/data/upload/1/a.jpg", "data/upload/1/a.jpg"),
        (f"{BASE_URL}/data/local-files/?d=a b/ä.png", "data/local-files/?d=a%20b/%C3%A4.png"),
        ("upload/1/a.jpg", "storage-data/uploaded/?filepath=upload%2F1%2Fa.jpg"),
        ("gs://b/k", "tasks/7/presign/?fileuri=Z3M6Ly9iL2s%3D"),
        ("https://public.example/data/local-files/?d=a/b.png", "data/local-files/?d=a/b.png"),
        ("http://public.example:81/team/data/local-files/?d=a.png", "data/local-files/?d=a.png"),
        ("https://studio.example/team/data/local-files/?d=a.png", "data/local-files/?d=a.png"),
        ("https://public.example/storage-data/uploaded/?filepath=a.png", "storage-data/uploaded/?filepath=a.png"),
        ("/team/data/upload/1/a.jpg", "data/upload/1/a.jpg"),
        ("https://images.example/data/upload/1/a.jpg", None),
        ("https://images.example/resize?url=/data/local-files/?d=a.png", None),
        ("https://studio.example/data/a.jpg", None),
        ("https://studio.example:444/labeling/data/a.jpg", None),
        ("http://studio.example/labeling/data/a.jpg", None),
        ("https://studio.example.other.example/labeling/data/a.jpg", None),
        (f"{BASE_URL}/api/projects", None),
    ],
)
def test_resolve_file_route_matches_only_label_studio_file_routes(image_url, expected_route):
    assert resolve_file_route(image_url, TASK_ID, BASE_URL) == expected_route


@pytest.mark.parametrize(
    "image_url",
    ["/etc/a.png", "file:///data/a.png", "a.png", "//other.example/data/a", "/data/../api/x", "/data/%2e%2e/x"],
)
def test_resolve_file_route_rejects_other_paths(image_url):
    with pytest.raises(InputError, match="nothing from its own disk"):
        resolve_file_route(image_url, TASK_ID, BASE_URL)


def test_load_image_decodes_data_url():
    image_url = f"data:image/png;base64,{base64.b64encode(synthetic_image.encode_image()).decode()}"
    assert ImageLoader(read_settings()).load_image(image_url, TASK_ID).size == synthetic_image.SIZE
