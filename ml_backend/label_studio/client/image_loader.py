"""Loading of the image that a task's data refers to."""

import base64
import hashlib
import re
from functools import cached_property
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import httpx

from ml_backend.errors import InputError
from ml_backend.formats.images import decode_input_image
from ml_backend.inference.pipeline import create_image_cache
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.settings import MEGABYTE, Settings
from ml_backend.structures.image import InputImage
from ml_backend.utils.cache import SizeBoundedCache
from ml_backend.utils.download import Downloader

_STORAGE_SCHEMES = ("s3://", "gs://", "azure-blob://")
# The token grants access to the entire API, so task data may direct it only to routes that serve files.
_FILE_ROUTE_PATTERN = re.compile(r"(data|storage-data|static|samples)/|(tasks|projects)/\d+/(resolve|presign)/")
# If LABEL_STUDIO_HOST is set, Label Studio prefixes these routes with it. They always require a token.
_PUBLIC_FILE_ROUTE_PATTERN = re.compile(r"[^?]*/((?:data/local-files/?\?d|storage-data/uploaded/\?filepath)=.*)")
# An upload's URL is relative, and starts with the path of LABEL_STUDIO_HOST.
_PREFIXED_UPLOAD_PATTERN = re.compile(r"/[^?]*/(data/upload/\d+/.*)")


def resolve_file_route(image_url: str, task_id: int | None, label_studio_url: str | None) -> str | None:
    """Return the image's route relative to `label_studio_url`, or None if it must be requested without the token.

    Raises:
        InputError: `image_url` is neither an absolute URL nor a file route of Label Studio.
    """
    if image_url.startswith(_STORAGE_SCHEMES):
        # The equivalent route `resolve/` does not exist before Label Studio 1.18.
        return f"tasks/{task_id}/presign/?" + urlencode({"fileuri": base64.urlsafe_b64encode(image_url.encode())})
    if image_url.startswith("upload/"):  # Label Studio is configured to store uploads in a bucket
        return "storage-data/uploaded/?" + urlencode({"filepath": image_url})
    url, base_url = httpx.URL(image_url), httpx.URL(label_studio_url or "")
    path, base_path = url.raw_path.decode(), base_url.raw_path.decode().rstrip("/") + "/"
    if not url.is_absolute_url:
        candidates = [
            path.removeprefix(base_path),
            path.removeprefix("/"),
            *_match_route(_PREFIXED_UPLOAD_PATTERN, path),
        ]
    elif (url.scheme, url.host, url.port) == (base_url.scheme, base_url.host, base_url.port):
        candidates = [path.removeprefix(base_path)]
    else:
        candidates = []
    if label_studio_url:
        candidates += _match_route(_PUBLIC_FILE_ROUTE_PATTERN, path)
    has_path_traversal = ".." in re.split(r"[/\\]", unquote(url.path))
    route = None if has_path_traversal else next(filter(_FILE_ROUTE_PATTERN.match, candidates), None)
    if not url.is_absolute_url and (route is None or url.scheme or url.host):
        raise InputError(
            "The task's image must be an http(s) URL, a cloud storage URI or a Label Studio file (/data/...). "
            "The backend reads nothing from its own disk."
        )
    return route


def _match_route(pattern: re.Pattern[str], path: str) -> tuple[str, ...]:
    """Return the route that `pattern` captures from `path`, or an empty tuple."""
    return match.groups() if (match := pattern.match(path)) else ()


def get_file_name(image_url: str) -> str:
    """Return the file path in `image_url`, without the host and the query, which may contain secrets."""
    if image_url.startswith("data:"):
        return ""
    parts = urlsplit(image_url)
    query = parse_qs(parts.query)
    return (query.get("d") or query.get("filepath") or [unquote(parts.path)])[0].lstrip("/")


class ImageLoader:
    def __init__(
        self, settings: Settings, cache: SizeBoundedCache[InputImage] | None = None, batch_mode: bool = False
    ) -> None:
        """With `batch_mode`, rate limits are waited out, and a host that repeatedly times out is skipped."""
        self._settings = settings
        self._downloader = Downloader(
            int(settings.fourclick_max_download_mb * MEGABYTE), settings.fourclick_download_seconds, batch_mode
        )
        self._cache = cache or create_image_cache(settings)

    @cached_property
    def _client(self) -> LabelStudioClient:
        """Created on first use, since external images need no LABEL_STUDIO_URL."""
        return LabelStudioClient(self._settings)

    def load_image(self, image_url: str, task_id: int | None) -> InputImage:
        """Return the decoded image, from the cache if possible."""

        def download_and_decode() -> InputImage:
            return decode_input_image(self.download_image(image_url, task_id), self._settings.fourclick_max_pixels)

        cache_key = (task_id, hashlib.sha256(image_url.encode()).digest())
        return self._cache.get_or_compute(cache_key, download_and_decode)

    def download_image(self, image_url: str, task_id: int | None) -> bytes:
        """Return the encoded image file, without caching it."""
        image_url = image_url.strip()
        try:
            if image_url.startswith("data:"):
                return base64.b64decode(image_url.partition(";base64,")[2])
            route = resolve_file_route(image_url, task_id, self._settings.label_studio_url)
        except InputError:  # a subclass of ValueError
            raise
        except (httpx.InvalidURL, ValueError) as error:
            raise InputError("The task's image URL is not well-formed.") from error
        if route is None:
            return self._downloader.download(httpx.URL(image_url))
        return self._downloader.download(self._client.build_url(route), self._client.send_request)
