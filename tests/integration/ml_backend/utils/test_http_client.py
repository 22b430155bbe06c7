import pytest

from ml_backend.errors import InputError, TransientUpstreamError
from ml_backend.label_studio.client.image_loader import ImageLoader
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.settings import read_settings
from tests.support.mock_proxy import clear_proxy_variables, serve_proxy

# Only the mock proxy receives requests for this reserved name.
REMOTE_URL = "http://studio.invalid"


@pytest.fixture
def proxy(monkeypatch):
    clear_proxy_variables(monkeypatch)
    with serve_proxy() as server:
        yield server


def request_remote_project():
    return LabelStudioClient(read_settings(label_studio_url=REMOTE_URL)).request_json("GET", "api/projects/1/")


@pytest.mark.parametrize(
    ("variable_name", "scheme"),
    [("HTTP_PROXY", "http"), ("all_proxy", "http"), ("ALL_PROXY", "socks5"), ("ALL_PROXY", "socks4")],
)
def test_loopback_requests_bypass_proxy(proxy, mock_label_studio, image_server, monkeypatch, variable_name, scheme):
    monkeypatch.setenv(variable_name, f"{scheme}://{proxy.address}")
    mock_label_studio.files["a.png"] = b"upload"
    settings = read_settings()
    image_loader = ImageLoader(settings)
    assert LabelStudioClient(settings).request_json("GET", "api/projects/1/") == mock_label_studio.project
    assert image_loader.download_image("/data/a.png", 1) == b"upload"
    assert image_loader.download_image(f"{image_server.url}/scene.png", 1) == image_server.files["scene.png"]
    assert proxy.request_lines == []


@pytest.mark.parametrize(
    ("scheme", "expected_target"), [("http", f"{REMOTE_URL}/api/projects/1/"), ("socks5", "/api/projects/1/")]
)
def test_remote_request_uses_proxy(proxy, monkeypatch, scheme, expected_target):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://{proxy.address}")
    assert request_remote_project() == "proxied"
    assert proxy.request_lines == [f"GET {expected_target} HTTP/1.1"]


def test_remote_request_error_names_unsupported_proxy_without_password(proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks4://user:secret@{proxy.address}")
    with pytest.raises(InputError, match="ALL_PROXY must be") as exception_info:
        request_remote_project()
    assert "secret" not in str(exception_info.value)


def test_remote_request_error_names_failing_proxy(proxy, monkeypatch):
    proxy.socks_greeting = b"not a SOCKS reply"
    monkeypatch.setenv("ALL_PROXY", f"socks5://{proxy.address}")
    with pytest.raises(TransientUpstreamError, match=r"cannot be reached.* ALL_PROXY"):
        request_remote_project()
