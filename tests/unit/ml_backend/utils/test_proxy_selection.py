from urllib.request import getproxies_environment

import httpx
import pytest

from ml_backend.utils.http_client import disable_system_proxy_lookup, find_proxy
from tests.support.mock_proxy import clear_proxy_variables

PROXIES = {"http": "proxy.example:3128", "all": "socks5://proxy.example"}
HTTP_PROXY = ("HTTP_PROXY", "http://proxy.example:3128")


@pytest.mark.parametrize(
    ("url", "no_proxy", "expected_proxy"),
    [
        ("http://localhost:8080", "", None),
        ("https://studio.localhost.", "", None),
        ("http://127.0.0.2", "", None),
        ("http://[::1]:8080", "", None),
        ("http://[::ffff:127.0.0.1]", "", None),
        ("http://0.0.0.0:8080", "", None),
        ("http://localhost.example", "", HTTP_PROXY),
        ("https://studio.example", "", ("ALL_PROXY", "socks5://proxy.example")),
        ("http://label-studio:8080", "other, label-studio", None),
        ("http://a.studio.example", ".studio.example", None),
        ("http://otherstudio.example", "studio.example", HTTP_PROXY),
        ("http://studio.example:81", "studio.example:82", HTTP_PROXY),
        ("http://192.0.2.7:8080", "2001:db8::/32,192.0.2.0/24", None),
        ("http://198.51.100.7", "192.0.2.0/24", HTTP_PROXY),
        ("http://[2001:db8::1]:8080", "2001:db8::1", None),
        ("http://studio.example", "other,*", None),
    ],
)
def test_find_proxy_skips_loopback_and_no_proxy_hosts(url, no_proxy, expected_proxy):
    assert find_proxy(httpx.URL(url), PROXIES | {"no": no_proxy}) == expected_proxy


@pytest.mark.parametrize(
    ("variables", "expected_proxies"),
    [({}, {"no": "*"}), ({"HTTPS_PROXY": "http://proxy.example"}, {"https": "http://proxy.example"})],
)
def test_disable_system_proxy_lookup_keeps_configured_proxy(monkeypatch, variables, expected_proxies):
    clear_proxy_variables(monkeypatch)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    disable_system_proxy_lookup()
    assert getproxies_environment() == expected_proxies  # On macOS, an empty result triggers the system lookup.
