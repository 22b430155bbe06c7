"""In-memory log of recent errors for the status page. Label Studio does not show backend errors to annotators."""

import logging
import threading
from dataclasses import dataclass
from datetime import UTC, datetime

log = logging.getLogger(__name__)
MAX_RECORDS = 200
MAX_TEXT_LENGTH = 600


@dataclass(frozen=True)
class ErrorRecord:
    project_id: int | None
    text: str
    time: datetime
    """Time of the latest occurrence."""
    count: int


class ErrorLog:
    """Thread-safe. Repeats of a message in one project share a record, and only the first is logged."""

    def __init__(self) -> None:
        self._records: dict[tuple[int | None, str], ErrorRecord] = {}
        self._lock = threading.Lock()

    def record_error(self, project_id: int | None, text: str) -> None:
        text = text[:MAX_TEXT_LENGTH]
        with self._lock:
            previous_record = self._records.pop((project_id, text), None)
            count = previous_record.count + 1 if previous_record else 1
            self._records[project_id, text] = ErrorRecord(project_id, text, datetime.now(UTC), count)
            if len(self._records) > MAX_RECORDS:
                del self._records[next(iter(self._records))]
        if previous_record is None:
            log.warning("%s%s", "" if project_id is None else f"Project {project_id}: ", text)

    def list_recent(self) -> list[ErrorRecord]:
        """Return the records, newest first."""
        with self._lock:
            return list(reversed(self._records.values()))
