"""Client for the Label Studio HTTP API. Only this module sends the token, and only to LABEL_STUDIO_URL."""

import threading
import time
from typing import Any

import httpx

from ml_backend.errors import InputError, TransientUpstreamError, UpstreamError
from ml_backend.settings import Settings
from ml_backend.utils.download import convert_transport_error, is_transient_failure
from ml_backend.utils.http_client import create_http_client
from ml_backend.utils.rate_limit import BATCH_RETRY_SECONDS, check_rate_limit, retry_on_rate_limit

_ACCESS_TOKEN_TTL_SECONDS = 240  # Label Studio's access tokens expire after 300 s


class HttpStatusError(UpstreamError):
    def __init__(self, message: str, response: httpx.Response) -> None:
        super().__init__(message)
        self.response = response


def is_api_response(response: httpx.Response) -> bool:
    """Distinguish Label Studio's JSON from the error page of a proxy or of another server."""
    return response.headers.get("content-type", "").startswith("application/json")


def _format_status_hint(response: httpx.Response) -> str:
    if is_transient_failure(response):
        return " It may be restarting or overloaded."
    if is_api_response(response):
        return ""
    return " Is it running? LABEL_STUDIO_URL must be its base URL, without a page path, and must not redirect."


class LabelStudioClient:
    def __init__(
        self, settings: Settings, timeout_seconds: float | None = None, retry_seconds: float = BATCH_RETRY_SECONDS
    ) -> None:
        """`retry_seconds` limits the total delay of one `request_json` call after responses with HTTP 429."""
        if settings.label_studio_url is None:
            raise InputError("Set LABEL_STUDIO_URL to Label Studio's base URL, such as http://localhost:8080.")
        self.base_url = httpx.URL(settings.label_studio_url + "/")
        self._api_key = settings.label_studio_api_key.get_secret_value() if settings.label_studio_api_key else None
        self._http_client = create_http_client(timeout=timeout_seconds or settings.fourclick_download_seconds)
        self._retry_seconds = retry_seconds
        self._access_token = ""
        self._access_token_expiry = 0.0
        self._token_lock = threading.Lock()

    def build_url(self, path: str) -> httpx.URL:
        return httpx.URL(f"{self.base_url}{path.lstrip('/')}")

    def request_json(self, method: str, path: str, **request_options: Any) -> Any:
        """Call an API route, and return the parsed response, or None if it is empty.

        Raises:
            RateLimitError: The status code is still 429 after the retries.
            HttpStatusError: The status code is any other but 2xx.
        """
        response = retry_on_rate_limit(
            lambda: self.send_request(self.build_url(path), method, stream=False, **request_options),
            self._retry_seconds,
        )
        if not response.is_success:
            message = f"Label Studio responded to {method} {path} with HTTP {response.status_code}."
            raise HttpStatusError(message + _format_status_hint(response), response)
        return self._parse_json(response) if response.content else None

    def send_request(
        self, url: httpx.URL, method: str = "GET", stream: bool = True, **request_options: Any
    ) -> httpx.Response:
        """Send an authenticated request, without following redirects. A rejected access token is refreshed once.

        Raises:
            RateLimitError: The request or the token refresh got HTTP 429. It is not retried here.
        """
        assert str(url).startswith(str(self.base_url))
        attempt_count = 2 if self._uses_personal_access_token else 1
        for _ in range(attempt_count):
            response = self._send(method, url, stream, headers=self._get_auth_headers(), **request_options)
            if response.status_code != httpx.codes.UNAUTHORIZED:
                return response
            response.close()
            self._access_token_expiry = 0
        raise self._create_authentication_error()

    @property
    def _uses_personal_access_token(self) -> bool:
        """A personal access token is a JWT refresh token. A legacy token is a hexadecimal string."""
        return self._api_key is not None and self._api_key.count(".") == 2

    def _get_auth_headers(self) -> dict[str, str]:
        if not self._uses_personal_access_token:
            return {"Authorization": f"Token {self._api_key}"} if self._api_key else {}
        with self._token_lock:
            if time.monotonic() > self._access_token_expiry:
                self._access_token = self._fetch_access_token()
                self._access_token_expiry = time.monotonic() + _ACCESS_TOKEN_TTL_SECONDS
            return {"Authorization": f"Bearer {self._access_token}"}

    def _fetch_access_token(self) -> str:
        url = self.build_url("api/token/refresh")
        response = self._send("POST", url, stream=False, json={"refresh": self._api_key})
        if response.status_code in (httpx.codes.BAD_REQUEST, httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise self._create_authentication_error()
        if not response.is_success:
            error_type = TransientUpstreamError if is_transient_failure(response) else UpstreamError
            message = f"Label Studio responded to the token refresh with HTTP {response.status_code}."
            raise error_type(message + _format_status_hint(response))
        return str(self._parse_json(response).get("access"))

    def _send(self, method: str, url: httpx.URL, stream: bool, **request_options: Any) -> httpx.Response:
        try:
            request = self._http_client.build_request(method, url, **request_options)
            return check_rate_limit(self._http_client.send(request, stream=stream), "Label Studio")
        except httpx.HTTPError as error:
            raise convert_transport_error(error, url, f"Label Studio at {self.base_url} (LABEL_STUDIO_URL)") from None

    def _parse_json(self, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise UpstreamError(
                f"{self.base_url} (LABEL_STUDIO_URL) is not a Label Studio API: its response is not JSON."
            ) from None

    def _create_authentication_error(self) -> UpstreamError:
        if self._api_key is None:
            cause = "Label Studio requires a token, and LABEL_STUDIO_API_KEY is not set."
        elif self._uses_personal_access_token:
            cause = "Label Studio rejected LABEL_STUDIO_API_KEY (HTTP 401): the token is revoked, expired or mistyped."
        else:
            cause = "Label Studio rejected LABEL_STUDIO_API_KEY (HTTP 401): it is mistyped, or legacy tokens are off."
        return UpstreamError(f"{cause} Set it to a Personal Access Token from Account & Settings.")
