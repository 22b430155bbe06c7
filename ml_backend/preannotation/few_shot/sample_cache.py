"""Training samples on disk: one file for each labeled image and view. Deleting any of them loses only time."""

import os
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import safetensors
import safetensors.numpy

from ml_backend.preannotation.few_shot.samples import Samples
from ml_backend.utils.files import write_atomic

SAMPLE_FORMAT_VERSION = 2
"""Increment this when features, descriptors or sampling change, so that older files are not read."""


class SampleCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read_samples(self, key: str, max_cell_count: int, max_proposal_count: int) -> Samples | None:
        """Read only the first rows of an entry. Return None if it is missing or corrupt."""
        path = self._get_path(key)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                arrays = []
                for field in fields(Samples):
                    rows = file.get_slice(field.name)
                    max_count = max_cell_count if field.name.startswith("cell_") else max_proposal_count
                    arrays.append(rows[:max_count] if rows.get_shape()[0] > max_count else file.get_tensor(field.name))
            os.utime(path)
        except (FileNotFoundError, safetensors.SafetensorError):
            return None
        return Samples(*arrays)

    def write_samples(self, key: str, samples: Samples) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        write_atomic(self._get_path(key), safetensors.numpy.save(vars(samples)))

    def evict_entries(self, max_entry_count: int) -> None:
        """Delete the least recently used entries."""
        with suppress(FileNotFoundError):  # Another process is evicting too.
            for path in sorted(self._directory.glob("*.samples"), key=os.path.getmtime)[:-max_entry_count]:
                path.unlink()

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{key}-v{SAMPLE_FORMAT_VERSION}.samples"
