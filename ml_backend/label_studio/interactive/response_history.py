"""Recent responses per image. They cover the up to 5 s by which the stock editor's draft lags behind the canvas."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass

from ml_backend.label_studio.schemas import Region
from ml_backend.utils.cache import SizeBoundedCache

_MAX_RESPONSES_PER_IMAGE = 64
_MAX_BYTES = 32 << 20
_BYTES_PER_RECORD = 2000
_BYTES_PER_VERTEX = 300


@dataclass(frozen=True)
class ResponseRecord:
    interaction_id: str
    prompt_keys: frozenset[str]
    """`RegionPrompt.key` of each prompt that was used."""
    polygon: Region | None
    """The suggested polygon. None for a brush mask."""


class ResponseHistory:
    def __init__(self) -> None:
        self._responses = SizeBoundedCache[tuple[ResponseRecord, ...]](_MAX_BYTES, _estimate_bytes)
        self._latest_requests = SizeBoundedCache[object](_MAX_BYTES, lambda _: _BYTES_PER_RECORD)
        self._lock = threading.Lock()

    def get_responses(self, image_key: Hashable) -> tuple[ResponseRecord, ...]:
        """Return the latest response of each interaction, oldest first."""
        return self._responses.peek(image_key) or ()

    def add_response(self, image_key: Hashable, response: ResponseRecord) -> None:
        with self._lock:
            records = self.get_responses(image_key)
            others = (record for record in records if record.interaction_id != response.interaction_id)
            self._responses.put(image_key, (*others, response)[-_MAX_RESPONSES_PER_IMAGE:])

    def register_request(self, interaction_key: Hashable) -> object:
        """Supersede the interaction's earlier requests, whose responses the editor discards, and return a token."""
        token = object()
        self._latest_requests.put(interaction_key, token)
        return token

    def is_superseded(self, interaction_key: Hashable, token: object) -> bool:
        return self._latest_requests.peek(interaction_key) is not token


def _estimate_bytes(records: tuple[ResponseRecord, ...]) -> int:
    vertex_count = sum(len(record.polygon.value.points) for record in records if record.polygon)
    prompt_count = sum(len(record.prompt_keys) for record in records)
    return _BYTES_PER_RECORD * len(records) + _BYTES_PER_VERTEX * (vertex_count + prompt_count)
