"""A project's directory under MODEL_DIR, which several processes may share.

A version directory is complete before `project.json` refers to it, and `project.json` is replaced atomically.
"""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ml_backend.errors import BusyError, InputError, WeightsError
from ml_backend.modeling.checkpoint import ModelBundle, load_model
from ml_backend.projects.schemas import (
    BASE_VERSION,
    FORMAT_VERSION,
    DetectorUpdate,
    ProjectRecord,
    TrainingRun,
    split_version,
)
from ml_backend.utils.files import write_atomic

MAX_STORED_VERSIONS = 5
"""Pruning keeps this many of the newest training runs' versions, plus the active version and its predecessor."""
MAX_STORED_UPDATES = 2
"""It also keeps this many of the newest detector updates, so that one is not deleted while a process loads it."""
MAX_STORED_RUNS = 100


@dataclass(frozen=True)
class ProjectStore:
    store_directory: Path
    id: int

    @property
    def directory(self) -> Path:
        return self.store_directory / "projects" / str(self.id)

    @property
    def export_directory(self) -> Path:
        return self.directory / "export"

    @property
    def job_history_directory(self) -> Path:
        return self.directory / "jobs"

    @property
    def detector_directory(self) -> Path:
        return self.directory / "detector"

    @property
    def exists(self) -> bool:
        return self._record_path.exists()

    @property
    def _record_path(self) -> Path:
        return self.directory / "project.json"

    def read_record(self) -> ProjectRecord:
        """Read `project.json`. A missing file gives the default record, and an invalid one raises WeightsError."""
        path = self._record_path
        try:
            document = json.loads(path.read_bytes())
            if document["format"] != FORMAT_VERSION:
                raise WeightsError(
                    f"{path} has format {document['format']!r}, expected {FORMAT_VERSION}. Upgrade fourclick."
                )
            return ProjectRecord.model_validate(document)
        except (FileNotFoundError, NotADirectoryError):
            return ProjectRecord()
        except OSError as error:
            raise WeightsError(f"{path} cannot be read: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise WeightsError(f"{path} is corrupt. Restore it, or delete it and promote a version.") from error

    @contextmanager
    def edit_record(self) -> Iterator[ProjectRecord]:
        """Yield the record under the project lock, and write it back if it changed."""
        with self.get_lock("project"):
            record = self.read_record()
            original_record = record.model_copy(deep=True)
            yield record
            if record != original_record or not self.exists:
                write_atomic(self._record_path, record.to_json().encode())

    def get_lock(self, name: str) -> FileLock:
        self.directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.directory / f"{name}.lock")

    def update_identity(self, title: str, created_at: str) -> None:
        """Store the title. A different `created_at` means that the id was reused, so the old state is archived."""
        with self.edit_record() as record:
            if record.created_at not in ("", created_at):
                archive_directory = self.directory / f"former-{time.time_ns()}"
                archive_directory.mkdir()
                shutil.copy(self._record_path, archive_directory)
                directories = (
                    self.directory / "versions",
                    self.export_directory,
                    self.job_history_directory,
                    self.detector_directory,
                )
                for path in filter(Path.exists, directories):
                    path.rename(archive_directory / path.name)
                record.history = [BASE_VERSION]
                record.runs = []
                record.consumed_task_count = 0
                record.refresh_state = None
                record.detector_updates = []
                record.is_detector_pinned = False
            record.title, record.created_at = title, created_at

    def get_version_directory(self, version: str) -> Path:
        return self.directory / "versions" / version

    def list_versions(self) -> list[str]:
        """Return the stored versions, oldest first."""
        record = self.read_record()
        entries: list[TrainingRun | DetectorUpdate] = [*record.runs, *record.detector_updates]
        entries.sort(key=lambda entry: entry.time)
        indices = {entry.version: index for index, entry in enumerate(entries)}
        versions = (path.name for path in self.directory.glob("versions/*/"))
        return sorted(versions, key=lambda version: indices.get(version, -1))

    def load_version(self, version: str) -> ModelBundle:
        model = load_model(self.get_version_directory(version))
        if model.version != version:
            raise WeightsError(f"{model.directory} is corrupt: expected version {version}, got {model.version}.")
        return model

    def add_run(
        self, run: TrainingRun, staging_directory: Path | None = None, initial_history: list[str] | None = None
    ) -> None:
        """Record a training run, promote its version if a component passed the gate, and prune old versions.

        Args:
            run: The finished run.
            staging_directory: Holds the files of `run.version`. It is moved into the store.
            initial_history: `history` at the start of the run. If the active version has changed since, the gate
                compared against the wrong version, so the results in `run` are set to rejected.
        """
        with self.edit_record() as record:
            if initial_history and initial_history[-1] != record.active_version:
                for result in run.gate_results:
                    if result.passed:
                        result.passed = False
                        result.reason = f"The active version changed during the run. {result.reason}"
            if staging_directory and run.version:
                self._install_version(run.version, staging_directory)
                if run.was_promoted:
                    record.history.append(run.version)
            record.runs = [*record.runs, run][-MAX_STORED_RUNS:]
            record.consumed_task_count = run.task_count
        self._prune_versions()

    def add_detector_update(
        self, update: DetectorUpdate, staging_directory: Path, initial_version: str, replaces_active: bool
    ) -> None:
        """Store and activate a detector update, and prune old versions.

        Args:
            update: The finished update.
            staging_directory: Holds the files of `update.version`. It is moved into the store.
            initial_version: The active version at the start of the update.
            replaces_active: Replace the active version in `history`, so that a rollback undoes the last promotion
                instead of one update.

        Raises:
            BusyError: The active version has changed since the start of the update. Nothing is stored.
        """
        with self.edit_record() as record:
            if record.active_version != initial_version or record.is_detector_pinned:
                raise BusyError(f"The active version changed to {record.active_version} during the detector update.")
            self._install_version(update.version, staging_directory)
            if replaces_active and len(record.history) > 1:
                record.history.pop()
            record.history.append(update.version)
            earlier_updates = [entry for entry in record.detector_updates if entry.version != update.version]
            record.detector_updates = [*earlier_updates, update]
        self._prune_versions()

    def promote_version(self, version: str) -> None:
        """Activate a stored version or BASE_VERSION. If that changes the detector, detector updates are paused."""
        with self.edit_record() as record:
            if version != BASE_VERSION:
                if version not in self.list_versions():
                    raise InputError(f"Project {self.id} has no version {version!r}. See `fourclick models list`.")
                self.load_version(version)
            if record.active_version != version:
                record.is_detector_pinned |= _have_different_detectors(record.active_version, version)
                record.history.append(version)

    def roll_back(self) -> str:
        """Activate the previously active version, and return its name. It pauses updates as `promote_version` does."""
        with self.edit_record() as record:
            if len(record.history) == 1:
                raise InputError(f"Project {self.id} has no previous version to roll back to.")
            removed_version = record.history.pop()
            record.is_detector_pinned |= _have_different_detectors(removed_version, record.active_version)
            return record.active_version

    def resume_detector_updates(self) -> None:
        with self.edit_record() as record:
            record.is_detector_pinned = False

    def _install_version(self, version: str, staging_directory: Path) -> None:
        version_directory = self.get_version_directory(version)
        version_directory.parent.mkdir(exist_ok=True)
        try:
            self.load_version(version)  # Succeeds only if an earlier run produced identical weights.
        except WeightsError:
            shutil.rmtree(version_directory, ignore_errors=True)
            staging_directory.rename(version_directory)

    def _prune_versions(self) -> None:
        with self.edit_record() as record:
            update_versions = [update.version for update in record.detector_updates]
            run_versions = [version for version in self.list_versions() if version not in update_versions]
            expired_versions = {*run_versions[:-MAX_STORED_VERSIONS], *update_versions[:-MAX_STORED_UPDATES]}
            expired_versions -= set(record.history[-2:])
            record.detector_updates = [
                update for update in record.detector_updates if update.version not in expired_versions
            ]
            record.history = [version for version in record.history if version not in expired_versions]
        # Delete only after the record is written, so that a crash never leaves it referring to a missing directory.
        with self.edit_record() as record:
            for version in expired_versions - set(record.history):
                shutil.rmtree(self.get_version_directory(version), ignore_errors=True)


def _have_different_detectors(first_version: str, second_version: str) -> bool:
    return split_version(first_version)[1] != split_version(second_version)[1]


def list_projects(store_directory: Path) -> list[ProjectStore]:
    """Return the projects that have a directory, in order of id."""
    project_ids = sorted(int(path.name) for path in store_directory.glob("projects/*/") if path.name.isdecimal())
    return [ProjectStore(store_directory, project_id) for project_id in project_ids]
