"""The tasks that uncertainty sampling serves next, stored in Label Studio as predictions of `QUEUED_VERSION`.

Uncertainty sampling considers only tasks with a prediction of the project's `model_version`, lowest score first. So
ordering a few tasks takes a few requests, whatever the size of the project.
"""

import logging
from collections.abc import Sequence
from typing import Any

from ml_backend.errors import InputError
from ml_backend.label_studio.client.predictions import save_prediction
from ml_backend.label_studio.client.tasks import (
    PAGE_SIZE,
    UNFINISHED_FILTER,
    TaskQuery,
    build_prediction_version_filter,
)
from ml_backend.label_studio.converters.predictions import (
    DEQUEUED_VERSION,
    QUEUE_VERSIONS,
    QUEUED_VERSION,
    list_fourclick_predictions,
)
from ml_backend.label_studio.schemas import ProjectInfo, ResultSet, Task
from ml_backend.projects.schemas import ProjectOptions

log = logging.getLogger(__name__)
MAX_QUEUE_LENGTH = 80
_EMPTY_PREDICTION_SCORE = 0.5
_SCORE_STEP = 1e-5
_MAX_FIRST_SCORE = 0.999  # leaves room for MAX_QUEUE_LENGTH steps below 1


def uses_task_queue(options: ProjectOptions, project_info: ProjectInfo) -> bool:
    return options.active_learning and project_info.uses_uncertainty_sampling


def fetch_queued_tasks(task_query: TaskQuery) -> list[Task]:
    """Return the unfinished tasks of the queue, in the order in which Label Studio serves them."""
    filters = (UNFINISHED_FILTER, build_prediction_version_filter(QUEUED_VERSION))
    tasks = task_query.fetch_first_tasks(PAGE_SIZE, "id", *filters, all_fields=True)
    scored_tasks = [(entry.score or 0, task) for task in tasks if (entry := _find_prediction(task, QUEUED_VERSION))]
    return [task for _, task in sorted(scored_tasks, key=lambda pair: pair[0])]


def write_task_queue(task_query: TaskQuery, ordered_ids: list[int], reserve_ids: list[int]) -> None:
    """Queue `ordered_ids`, and then `reserve_ids` in any order, which lets most of their entries stay unchanged.

    Each entry is a copy of the task's newest pre-annotation, or else is empty. New entries are written before old ones
    are removed, so that the queue is never empty in between.
    """
    tasks = {task.id: task for task in fetch_queued_tasks(task_query)}
    missing_ids = [task_id for task_id in ordered_ids + reserve_ids if task_id not in tasks]
    tasks |= {task.id: task for task in task_query.iter_tasks_by_id(missing_ids)}
    ordered_tasks, reserve_tasks = (
        [tasks.pop(task_id) for task_id in task_ids if task_id in tasks] for task_ids in (ordered_ids, reserve_ids)
    )
    sources = [_find_newest_preannotation(task) for task in ordered_tasks]
    *scores, reserve_score = compute_queue_scores([*(item.score if item.result else None for item in sources), None])
    scores += [max((_find_entry(task) or ResultSet()).score or 0, reserve_score) for task in reserve_tasks]
    for task, score in zip(ordered_tasks + reserve_tasks, scores, strict=True):
        fields = {"result": _find_newest_preannotation(task).result, "score": score, "model_version": QUEUED_VERSION}
        _update_entry(task_query, task, fields)
    for task in tasks.values():  # Renamed instead of deleted, because an editor may have the prediction open.
        _update_entry(task_query, task, {"model_version": DEQUEUED_VERSION})


def compute_queue_scores(confidences: Sequence[float | None]) -> list[float]:
    """Raise each confidence to just above the preceding score where necessary. None stands for an empty prediction."""
    scores = [0.0]
    for confidence in confidences:
        score = _EMPTY_PREDICTION_SCORE if confidence is None else min(confidence, _MAX_FIRST_SCORE)
        scores.append(round(max(score, scores[-1] + _SCORE_STEP), 5))
    return scores[1:]


def _update_entry(task_query: TaskQuery, task: Task, fields: dict[str, Any]) -> None:
    entry = _find_entry(task)
    if entry and entry.model_dump(include=set(fields)) == fields:
        return
    try:
        save_prediction(task_query.client, fields | {"task": task.id}, entry.id if entry else None)
    except InputError as error:
        log.warning("Skipping task %s: %s", task.id, error)


def _find_entry(task: Task) -> ResultSet | None:
    return _find_prediction(task, QUEUED_VERSION) or _find_prediction(task, DEQUEUED_VERSION)


def _find_prediction(task: Task, version: str) -> ResultSet | None:
    return next((prediction for prediction in task.predictions or [] if prediction.model_version == version), None)


def _find_newest_preannotation(task: Task) -> ResultSet:
    """Return an empty result set if the task has only queue entries."""
    predictions = reversed(list_fourclick_predictions(task))
    return next((item for item in predictions if item.model_version not in QUEUE_VERSIONS), ResultSet())
