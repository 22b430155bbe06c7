"""The bounded set of encoded tasks that active learning chooses from, cached in `detector/regions/`."""

import logging
import os
import random
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import safetensors
import safetensors.numpy

from ml_backend.errors import InputError, UpstreamError
from ml_backend.label_studio.client.tasks import OPEN_FILTERS, TaskQuery
from ml_backend.label_studio.schemas import Task
from ml_backend.preannotation.coverage.regions import ImageRegions
from ml_backend.utils.files import write_atomic

log = logging.getLogger(__name__)
MAX_CANDIDATES = 200
REPLACED_CANDIDATE_COUNT = 4
"""Per update of a full pool. Otherwise it would fill up with the tasks that are never selected."""
_MAX_OTHER_TASKS = 50
_BATCH_SIZE = 8
_MAX_FAILED_TASKS = 16
_FILE_SUFFIX = ".v1.regions"


class CandidatePool:
    """Deleting a file of the pool loses only time.

    Attributes:
        regions: Of every cached task, oldest first: the candidates, the examples, and up to _MAX_OTHER_TASKS tasks that
            were skipped, deleted, or finished without becoming an example.
        candidate_ids: The cached tasks that are neither finished nor skipped, oldest first.
    """

    def __init__(
        self,
        directory: Path,
        task_query: TaskQuery,
        example_ids: list[int],
        encode_task: Callable[[Task], ImageRegions],
    ) -> None:
        """`example_ids` are the tasks of the detector's training images, oldest first."""
        self._directory = directory
        self._task_query = task_query
        self._example_ids = example_ids
        self._encode_task = encode_task
        self._failed_ids: set[int] = set()
        self.regions: dict[int, ImageRegions] = {}
        directory.mkdir(parents=True, exist_ok=True)
        for path in sorted(directory.glob(f"*{_FILE_SUFFIX}"), key=os.path.getmtime):
            with suppress(safetensors.SafetensorError):  # A corrupt file is encoded again.
                self.regions[int(path.name.removesuffix(_FILE_SUFFIX))] = ImageRegions(
                    **safetensors.numpy.load_file(path)
                )
        unlabeled_ids = [task_id for task_id in self.regions if task_id not in example_ids]
        self.candidate_ids = [row.id or 0 for row in task_query.iter_revisions_by_id(unlabeled_ids, *OPEN_FILTERS)]
        for task_id in [task_id for task_id in unlabeled_ids if task_id not in self.candidate_ids][:-_MAX_OTHER_TASKS]:
            self._evict_task(task_id)

    def evict_oldest_candidates(self, protected_ids: Collection[int]) -> None:
        """Make room for REPLACED_CANDIDATE_COUNT other tasks, if the project has more than the pool holds."""
        excess_count = len(self.candidate_ids) + REPLACED_CANDIDATE_COUNT - MAX_CANDIDATES
        if excess_count > 0 and self._task_query.count_tasks(*OPEN_FILTERS) > MAX_CANDIDATES:
            for task_id in [task_id for task_id in self.candidate_ids if task_id not in protected_ids][:excess_count]:
                self.candidate_ids.remove(task_id)
                self._evict_task(task_id)

    def add_examples(self) -> bool:
        """Encode one batch of the newest missing examples. Return whether any was missing."""
        task_ids = self._select_batch(self._example_ids[::-1], _BATCH_SIZE)
        self._add_tasks(task_ids)
        return bool(task_ids)

    def add_candidates(self) -> bool:
        """Encode one batch of random open tasks, unless the pool is full. Return whether any was missing."""
        batch_size = min(_BATCH_SIZE, MAX_CANDIDATES - len(self.candidate_ids))
        if batch_size <= 0:
            return False
        sampled_ids = self._task_query.sample_task_ids(*OPEN_FILTERS)
        task_ids = self._select_batch(random.sample(sampled_ids, len(sampled_ids)), batch_size)
        self._add_tasks(task_ids)
        self.candidate_ids += [task_id for task_id in task_ids if task_id in self.regions]
        return bool(task_ids)

    def _select_batch(self, task_ids: list[int], batch_size: int) -> list[int]:
        if len(self._failed_ids) >= _MAX_FAILED_TASKS:
            return []
        known_ids = self.regions.keys() | self._failed_ids
        return [task_id for task_id in task_ids if task_id not in known_ids][:batch_size]

    def _add_tasks(self, task_ids: list[int]) -> None:
        for task in self._task_query.iter_tasks_by_id(task_ids):
            try:
                self.regions[task.id or 0] = regions = self._encode_task(task)
            except (InputError, UpstreamError) as error:
                log.warning("Task %s is not ordered: %s", task.id, error)
            else:
                write_atomic(self._get_path(task.id or 0), safetensors.numpy.save(vars(regions)))
        self._failed_ids |= set(task_ids) - self.regions.keys()

    def _evict_task(self, task_id: int) -> None:
        del self.regions[task_id]
        self._get_path(task_id).unlink(missing_ok=True)

    def _get_path(self, task_id: int) -> Path:
        return self._directory / f"{task_id}{_FILE_SUFFIX}"
