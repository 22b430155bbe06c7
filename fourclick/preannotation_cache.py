"""The results of an unfinished `fourclick preannotate DIRECTORY`, from which the next run resumes."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ml_backend.formats.coco import CocoFields
from ml_backend.preannotation.executor import ImageRequest, WorkerConfig
from ml_backend.utils.files import write_atomic
from ml_backend.utils.locks import acquire_lock

CocoEntry = tuple[CocoFields, list[tuple[str, CocoFields]]]
"""One image's fields, and the class and fields of each of its annotations."""


@dataclass(frozen=True)
class PreannotationCache:
    directory: Path
    worker_config: WorkerConfig

    def compute_key(self, request: ImageRequest) -> str:
        """Hash everything that the prediction depends on."""
        config = self.worker_config
        inputs = (config.model.version, config.threshold, config.polygon_options, dict(request.classes))
        return hashlib.sha256(repr(inputs).encode() + request.content).hexdigest()

    def read_entry(self, key: str) -> CocoEntry | None:
        path = self.directory / f"{key}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_entry(self, key: str, entry: CocoEntry) -> None:
        write_atomic(self.directory / f"{key}.json", json.dumps(entry).encode())


@contextmanager
def open_preannotation_cache(output_path: Path, worker_config: WorkerConfig) -> Iterator[PreannotationCache]:
    """Lock the cache beside `output_path`, and delete it if the block exits without an exception."""
    directory = output_path.with_name(f".{output_path.name}.unfinished")
    directory.mkdir(exist_ok=True)
    with acquire_lock(directory / "lock", f"Another process is writing to {output_path}."):
        yield PreannotationCache(directory, worker_config)
        shutil.rmtree(directory)
