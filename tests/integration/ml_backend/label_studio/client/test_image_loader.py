import socket

import pytest

from ml_backend.errors import FourclickError, InputError, UpstreamError
from ml_backend.label_studio.client.image_loader import ImageLoader
from ml_backend.settings import read_settings
from tests.support import servers, synthetic_image

TASK_ID = 7


@pytest.fixture
def label_studio(image_server):
    with servers.serve_label_studio_under_subpath(image_server) as app:
        yield app


def create_loader(label_studio, token=servers.LEGACY_TOKEN, **settings):
    base_url = f"{label_studio.url}/labeling/"
    return ImageLoader(read_settings(label_studio_url=base_url, label_studio_api_key=token, **settings))


@pytest.mark.parametrize("token", [servers.LEGACY_TOKEN, servers.PERSONAL_TOKEN])
@pytest.mark.parametrize("image_url", ["/data/upload/1/a.png", "/data/local-files/?d=a/b.png", "s3://bucket/a b.png"])
def test_load_image_sends_token_only_to_label_studio(label_studio, image_server, token, image_url):
    loader = create_loader(label_studio, token)
    assert loader.load_image(image_url, TASK_ID).size == synthetic_image.SIZE
    assert loader.load_image(f"{image_server.url}/scene.png", TASK_ID).size == synthetic_image.SIZE
    assert {authorization for _, authorization in image_server.seen} == {None}


def test_load_image_refreshes_expired_access_token(label_studio):
    loader = create_loader(label_studio, servers.PERSONAL_TOKEN)
    loader.load_image("/data/a.png", TASK_ID)
    label_studio.access = "second"
    assert loader.load_image("/data/b.png", TASK_ID).size == synthetic_image.SIZE


def test_load_image_omits_token_after_redirect_to_label_studio(label_studio, image_server):
    image_url = f"{image_server.url}/go?to={label_studio.url}/labeling/data/a.png"
    with pytest.raises(UpstreamError, match="401"):
        create_loader(label_studio).load_image(image_url, TASK_ID)


@pytest.mark.parametrize("token", [None, "0" * 40, "a.b.c"])
def test_load_image_error_names_setting_for_invalid_token(label_studio, token):
    with pytest.raises(UpstreamError, match="LABEL_STUDIO_API_KEY"):
        create_loader(label_studio, token).load_image("/data/a.png", TASK_ID)


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [
        ("/missing.png?signature=private", r"missing\.png .* HTTP 404"),
        ("/go", "redirects more than"),
        ("/go?to=file:///a.png", "http"),
        ("/slow", "FOURCLICK_DOWNLOAD_SECONDS"),
        ("/silent", "did not respond in time"),
        ("/half?stall=5", "took more than 1 s"),
        ("/half", "RemoteProtocolError"),
        ("/endless", "FOURCLICK_MAX_DOWNLOAD_MB"),
        ("/page.png", "cannot be read"),
        ("/truncated.png", "truncated or corrupt"),
    ],
)
def test_load_image_error_names_cause_without_secrets(label_studio, image_server, path, expected_message):
    image_server.files["page.png"] = servers.UPSTREAM_BODY.encode()
    image_server.files["truncated.png"] = image_server.files["scene.png"][:5000]
    loader = create_loader(label_studio, fourclick_download_seconds=1, fourclick_max_download_mb=2)
    with pytest.raises(FourclickError, match=expected_message) as exception_info:
        loader.load_image(image_server.url + path, TASK_ID)
    assert servers.UPSTREAM_BODY not in str(exception_info.value)
    assert "private" not in str(exception_info.value)


def test_load_image_error_names_forbidden_local_file_route(label_studio):
    with pytest.raises(UpstreamError, match=r"labeling/data/local-files/ .* HTTP 403"):
        create_loader(label_studio).load_image("/data/local-files/?d=private/001.png", TASK_ID)


def test_load_image_does_not_cache_failure(image_server):
    loader = ImageLoader(read_settings())
    image_url = f"{image_server.url}/a.png"
    image_server.files["a.png"] = image_server.files["scene.png"][:5000]
    with pytest.raises(InputError, match="truncated"):
        loader.load_image(image_url, TASK_ID)
    image_server.files["a.png"] = image_server.files["scene.png"]
    assert loader.load_image(image_url, TASK_ID).size == synthetic_image.SIZE


def test_load_image_error_suggests_container_host_for_closed_loopback_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        settings = read_settings(label_studio_url=f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        with pytest.raises(UpstreamError, match=r"host\.docker\.internal"):
            ImageLoader(settings).load_image("/data/a.png", TASK_ID)
