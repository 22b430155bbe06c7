"""HTTP downloads from untrusted hosts, with SSRF protection and limits on size, time and redirects."""

import io
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

import httpx

from ml_backend.errors import InputError, TooLargeError, TransientUpstreamError, UpstreamError, UpstreamTimeoutError
from ml_backend.utils.http_client import create_http_client, find_proxy, is_loopback_host
from ml_backend.utils.rate_limit import (
    BATCH_RETRY_SECONDS,
    INTERACTIVE_RETRY_SECONDS,
    RateLimitError,
    check_rate_limit,
    retry_on_rate_limit,
)

MAX_REDIRECTS = 5
MAX_CONSECUTIVE_TIMEOUTS = 3
_MAX_REDACTED_URL_LENGTH = 200
# Cloud metadata services outside the link-local range.
_METADATA_ADDRESSES = frozenset(
    map(ip_address, ("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "fd20:ce::254"))
)
# IPv4-mapped and NAT64 prefixes: the low 32 bits are an IPv4 address.
_IPV4_EMBEDDING_NETWORKS = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))

SendRequest = Callable[..., httpx.Response]
"""Called as `send(url, timeout=seconds)`, and returns a streaming response."""


def is_allowed_address(address: str) -> bool:
    """Allow public, private and loopback IP addresses. Reject link-local, multicast and cloud metadata addresses."""
    ip = ip_address(address.partition("%")[0])
    if isinstance(ip, IPv6Address):
        embeds_ipv4 = any(ip in network for network in _IPV4_EMBEDDING_NETWORKS)
        ip = IPv4Address(int(ip) & 0xFFFFFFFF) if embeds_ipv4 else ip.sixtofour or ip
    return not (ip.is_link_local or ip.is_multicast or ip in _METADATA_ADDRESSES)


def redact_url(url: httpx.URL) -> str:
    """Format a URL for messages, without the credentials, query and fragment, which may contain secrets."""
    return str(url.copy_with(userinfo=b"", query=None, fragment=None))[:_MAX_REDACTED_URL_LENGTH]


def is_transient_failure(response: httpx.Response) -> bool:
    return response.is_server_error or response.status_code == httpx.codes.REQUEST_TIMEOUT


def convert_transport_error(error: Exception, url: httpx.URL, subject: str) -> UpstreamError:
    """Build an UpstreamError whose message starts with `subject`. httpx's message may quote the response: omit it."""
    proxy = find_proxy(url)
    hint = f" The request used the proxy in {proxy[0]}. NO_PROXY lists the hosts that bypass it." if proxy else ""
    if isinstance(error, httpx.TimeoutException):
        return UpstreamTimeoutError(f"{subject} did not respond in time (FOURCLICK_DOWNLOAD_SECONDS).{hint}")
    if not isinstance(error, httpx.ConnectError | httpx.ProxyError):
        error_class = TransientUpstreamError if isinstance(error, httpx.TransportError) else UpstreamError
        return error_class(f"{subject} returned a truncated or malformed response ({type(error).__name__}).{hint}")
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return UpstreamError(f"{subject} has a certificate that is not trusted. Set SSL_CERT_FILE to your CA bundle.")
    if is_loopback_host(url.host):
        hint = " Inside a container, localhost is that container: use the service's name or host.docker.internal."
    return TransientUpstreamError(f"{subject} cannot be reached.{hint}")


class Downloader:
    """Downloads image files.

    Args:
        max_bytes: The maximum size of one file.
        timeout_seconds: The total time for one file, including redirects.
        batch_mode: Retry after HTTP 429 for BATCH_RETRY_SECONDS instead of INTERACTIVE_RETRY_SECONDS. Skip a host
            after MAX_CONSECUTIVE_TIMEOUTS, so that a batch does not wait once per image. A rate limit that outlasts
            the retries counts as a timeout.
    """

    def __init__(self, max_bytes: int, timeout_seconds: float, batch_mode: bool = False) -> None:
        self.max_bytes = max_bytes
        self.timeout_seconds = timeout_seconds
        self._batch_mode = batch_mode
        # A compressed response could expand to any size before its length is checked.
        self._client = create_http_client(headers={"User-Agent": "fourclick", "Accept-Encoding": "identity"})
        self._timeouts_by_host: Counter[bytes] = Counter()

    def download(self, url: httpx.URL, send: SendRequest | None = None) -> bytes:
        """Return the response body. `send` replaces the first request only: redirects never carry credentials."""
        retry_seconds = BATCH_RETRY_SECONDS if self._batch_mode else INTERACTIVE_RETRY_SECONDS
        try:
            return retry_on_rate_limit(lambda: self._follow_redirects(url, send), retry_seconds)
        except RateLimitError as error:
            self._record_timeout(error.url)
            raise

    def _follow_redirects(self, url: httpx.URL, send: SendRequest | None) -> bytes:
        subject = f"The image {redact_url(url)}"
        deadline = time.monotonic() + self.timeout_seconds
        for _ in range(MAX_REDIRECTS + 1):
            if self._timeouts_by_host[url.netloc] >= MAX_CONSECUTIVE_TIMEOUTS:
                raise TransientUpstreamError(
                    f"{subject} was skipped, because its host timed out or returned HTTP 429 for "
                    f"{MAX_CONSECUTIVE_TIMEOUTS} images in a row."
                )
            with self._count_timeouts(url), _convert_transport_errors(url, subject):
                response = (send or self._send_anonymous)(url, timeout=self._require_time_left(subject, deadline))
                check_rate_limit(response, subject)
            with closing(response), _convert_transport_errors(url, subject):
                if not response.has_redirect_location:
                    return self._read_body(response, subject, deadline)
                url, send = url.join(response.headers["location"]), None
        raise UpstreamError(f"{subject} redirects more than {MAX_REDIRECTS} times.")

    @contextmanager
    def _count_timeouts(self, url: httpx.URL) -> Iterator[None]:
        try:
            yield
        except UpstreamTimeoutError:
            self._record_timeout(url)
            raise
        self._timeouts_by_host.pop(url.netloc, None)

    def _record_timeout(self, url: httpx.URL) -> None:
        if self._batch_mode:
            self._timeouts_by_host[url.netloc] += 1

    def _require_time_left(self, subject: str, deadline: float) -> float:
        """Return the seconds until `deadline`, or raise if it has passed."""
        if (remaining_seconds := deadline - time.monotonic()) <= 0:
            raise TransientUpstreamError(
                f"{subject} took more than {self.timeout_seconds:g} s (FOURCLICK_DOWNLOAD_SECONDS)."
            )
        return remaining_seconds

    def _send_anonymous(self, url: httpx.URL, timeout: float) -> httpx.Response:
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("An image must come from Label Studio, its storages, or an http(s) URL.")
        with suppress(socket.gaierror):  # a proxy may still resolve the host name
            for *_, socket_address in socket.getaddrinfo(url.raw_host, None):
                _require_allowed_address(str(socket_address[0]))
        request = self._client.build_request("GET", url, timeout=timeout, extensions={"trace": _check_peer_address})
        request.headers.pop("Cookie", None)
        return self._client.send(request, stream=True)

    def _read_body(self, response: httpx.Response, subject: str, deadline: float) -> bytes:
        if not response.is_success:
            error_class = TransientUpstreamError if is_transient_failure(response) else UpstreamError
            raise error_class(f"{subject} returned HTTP {response.status_code}.")
        content_length = int(response.headers.get("content-length", 0))
        body, chunks = io.BytesIO(), response.iter_bytes()
        # httpx's read timeout restarts with each chunk, so a timer enforces the total deadline.
        deadline_timer = threading.Timer(self._require_time_left(subject, deadline), _shutdown_socket, [response])
        deadline_timer.daemon = True
        deadline_timer.start()
        try:
            while max(content_length, body.tell()) <= self.max_bytes:
                if (chunk := next(chunks, None)) is None:
                    return body.getvalue()
                body.write(chunk)
        finally:
            deadline_timer.cancel()
            self._require_time_left(subject, deadline)  # a body that the timer truncated must not be returned
        raise TooLargeError(f"{subject} is larger than {self.max_bytes / 2**20:g} MB (FOURCLICK_MAX_DOWNLOAD_MB).")


@contextmanager
def _convert_transport_errors(url: httpx.URL, subject: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
        raise convert_transport_error(error, url, subject) from None


def _shutdown_socket(response: httpx.Response) -> None:
    with suppress(OSError):
        response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)


def _check_peer_address(event_name: str, event_info: dict[str, Any]) -> None:
    """An httpcore trace hook against DNS rebinding: it checks the connected address before the request is sent."""
    if event_name == "connection.connect_tcp.complete":
        _require_allowed_address(event_info["return_value"].get_extra_info("server_addr")[0])


def _require_allowed_address(address: str) -> None:
    if not is_allowed_address(address):
        raise InputError("The image's host has a link-local, multicast or cloud metadata address, which is blocked.")
