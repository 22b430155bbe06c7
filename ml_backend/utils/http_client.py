"""HTTP clients that use the proxy variables of the environment, except for loopback hosts."""

import os
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx

from ml_backend.errors import InputError


def create_http_client(**client_options: Any) -> httpx.Client:
    """Create an `httpx.Client` that selects each request's proxy with `find_proxy`.

    httpx's own selection sends loopback requests to the proxy, and raises on a variable that no request would use.
    """
    return httpx.Client(transport=_ProxySelectingTransport(), **client_options)


def is_loopback_host(host: str) -> bool:
    """Whether the name or IP address `host` refers to this machine. No DNS query is made."""
    with suppress(ValueError):
        address = ip_address(host.removeprefix("::ffff:"))
        return address.is_loopback or address.is_unspecified
    return f".{host}".rstrip(".").endswith(".localhost")


def find_proxy(url: httpx.URL, proxies: Mapping[str, str] | None = None) -> tuple[str, str] | None:
    """Return the variable name and the URL of the proxy for `url`, or None for a direct connection.

    Args:
        url: The URL of the request.
        proxies: The result of `getproxies_environment`. The default is that of the current environment.
    """
    proxies = getproxies_environment() if proxies is None else proxies
    scheme = next((scheme for scheme in (url.scheme, "all") if scheme in proxies), None)
    if scheme is None or is_loopback_host(url.host) or _matches_no_proxy(url, proxies.get("no", "")):
        return None
    proxy_url = proxies[scheme]
    return f"{scheme.upper()}_PROXY", proxy_url if "://" in proxy_url else f"http://{proxy_url}"


def disable_system_proxy_lookup() -> None:
    """Make libraries read proxies only from the environment. Call it in a server whose workers are forked.

    On macOS, urllib queries the system configuration if no proxy variable is set, which crashes after `fork`.
    """
    if not getproxies_environment():
        os.environ["no_proxy"] = "*"


def _matches_no_proxy(url: httpx.URL, no_proxy: str) -> bool:
    """`no_proxy` is a comma-separated list of `*`, domains with an optional port, IP addresses and CIDR subnets."""
    for entry in map(str.strip, no_proxy.split(",")):
        with suppress(ValueError):
            if ip_address(url.host) in ip_network(entry, strict=False):
                return True
        if proxy_bypass_environment(url.netloc.decode(), {"no": entry}):
            return True
    return False


class _ProxySelectingTransport(httpx.BaseTransport):
    def __init__(self) -> None:
        self._proxies = getproxies_environment()
        self._direct_transport = httpx.HTTPTransport()
        self._proxy_transports: dict[tuple[str, str], httpx.HTTPTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        proxy = find_proxy(request.url, self._proxies)
        if proxy is None:
            return self._direct_transport.handle_request(request)
        from socksio import SOCKSError

        if proxy not in self._proxy_transports:
            self._proxy_transports.setdefault(proxy, _create_proxy_transport(*proxy))
        try:
            return self._proxy_transports[proxy].handle_request(request)
        except SOCKSError as error:  # httpx does not convert it.
            raise httpx.ProxyError(str(error)) from error

    def close(self) -> None:
        for transport in (self._direct_transport, *self._proxy_transports.values()):
            transport.close()


def _create_proxy_transport(variable_name: str, proxy_url: str) -> httpx.HTTPTransport:
    try:
        return httpx.HTTPTransport(proxy=proxy_url)
    except (ValueError, httpx.InvalidURL):  # The message quotes `proxy_url`, which may contain a password.
        raise InputError(f"{variable_name} must be an http://, https://, socks5:// or socks5h:// URL.") from None
