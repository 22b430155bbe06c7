"""Project and task queries against the Label Studio API."""

import json
import math
import random
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, TypeVar

from pydantic import ValidationError

from ml_backend.errors import InputError, UpstreamError, format_validation_error
from ml_backend.label_studio.client.session import HttpStatusError, LabelStudioClient, is_api_response
from ml_backend.label_studio.schemas import ProjectInfo, Task, TaskRevision

PAGE_SIZE = 100
_SAMPLED_PAGE_COUNT = 5
Filter = dict[str, Any]
RowT = TypeVar("RowT", Task, TaskRevision)


def build_filter(column: str, operator: str, value: int) -> Filter:
    """Build a Data Manager filter on a numeric column."""
    return {"filter": f"filter:tasks:{column}", "operator": operator, "type": "Number", "value": value}


def build_prediction_version_filter(version: str) -> Filter:
    """Build a filter for tasks with a prediction whose `model_version` contains `version`."""
    column = "filter:tasks:predictions_model_versions"
    return {"filter": column, "operator": "contains", "type": "List", "value": [version]}


# `total_annotations` does not count skips, so a task that was only skipped is unfinished.
FINISHED_FILTER = build_filter("total_annotations", "greater", 0)
UNFINISHED_FILTER = build_filter("total_annotations", "equal", 0)
OPEN_FILTERS = (UNFINISHED_FILTER, build_filter("cancelled_annotations", "equal", 0))
"""Tasks that are neither finished nor skipped."""


def fetch_project(client: LabelStudioClient, project_id: int) -> ProjectInfo:
    try:
        return ProjectInfo.model_validate(client.request_json("GET", f"api/projects/{project_id}/"))
    except HttpStatusError as error:
        if error.response.status_code == HTTPStatus.NOT_FOUND and is_api_response(error.response):
            raise InputError(f"Label Studio at {client.base_url} has no project {project_id}.") from None
        raise
    except ValidationError as error:
        raise UpstreamError(
            f"Label Studio's response for project {project_id} is malformed. {format_validation_error(error)}."
        ) from None


def count_members(client: LabelStudioClient, project_info: ProjectInfo) -> int:
    """Return the number of users in the project's organization."""
    path = f"api/organizations/{project_info.organization}/memberships"
    response = client.request_json("GET", path, params={"page_size": 1})
    try:
        return int(response["count"])
    except (ValueError, KeyError, TypeError):
        raise UpstreamError(f"Label Studio's response to GET {path} is malformed.") from None


class TaskQuery:
    def __init__(self, client: LabelStudioClient, project_id: int) -> None:
        self.client = client
        self.project_id = project_id

    def count_tasks(self, *filters: Filter) -> int:
        _, total_count = self._fetch_page(TaskRevision, filters, page_size=1)
        return total_count

    def fetch_first_tasks(self, count: int, order_by: str, *filters: Filter, all_fields: bool = False) -> list[Task]:
        """Fetch the first `count` tasks that match `filters`.

        Args:
            count: The maximum number of tasks.
            order_by: A column name, prefixed with "-" for descending order.
            filters: Conditions that every task must satisfy.
            all_fields: Include annotations, drafts and predictions. Otherwise only `id` and `data` are set.
        """
        tasks, _ = self._fetch_page(Task, filters, count, all_fields=all_fields, ordering=[f"tasks:{order_by}"])
        return tasks

    def fetch_first_revisions(self, count: int, order_by: str, *filters: Filter) -> list[TaskRevision]:
        """Like `fetch_first_tasks`, but without the tasks' data, which can contain entire images."""
        revisions, _ = self._fetch_page(TaskRevision, filters, count, ordering=[f"tasks:{order_by}"])
        return revisions

    def sample_task_ids(self, *filters: Filter) -> list[int]:
        """Return the ids of up to _SAMPLED_PAGE_COUNT random pages of the tasks that match `filters`."""
        page_numbers = range(1, math.ceil(self.count_tasks(*filters) / PAGE_SIZE) + 1)
        return [
            revision.id or 0
            for page_number in random.sample(page_numbers, min(len(page_numbers), _SAMPLED_PAGE_COUNT))
            for revision in self._fetch_page(TaskRevision, filters, PAGE_SIZE, page_number=page_number)[0]
        ]

    def iter_tasks(self, *filters: Filter, after_task_id: int = 0) -> Iterator[Task]:
        """Yield tasks by ascending id. Keyset pagination misses no task when another is deleted concurrently."""
        while True:
            page_filters = (*filters, build_filter("id", "greater", after_task_id))
            tasks, _ = self._fetch_page(Task, page_filters, PAGE_SIZE, all_fields=True)
            if not tasks:
                return
            last_task_id = tasks[-1].id or 0
            if last_task_id <= after_task_id:
                raise UpstreamError("Label Studio ignored the filter on task ids. Is it older than 1.17?")
            yield from tasks
            after_task_id = last_task_id

    def iter_tasks_by_id(self, task_ids: list[int]) -> Iterator[Task]:
        """Yield tasks in the order of `task_ids`, omitting deleted tasks."""
        return self._iter_rows_by_id(Task, task_ids, all_fields=True)

    def iter_revisions_by_id(self, task_ids: list[int], *filters: Filter) -> Iterator[TaskRevision]:
        """Yield revisions in the order of `task_ids`, omitting tasks that are deleted or do not match `filters`."""
        return self._iter_rows_by_id(TaskRevision, task_ids, all_fields=False, filters=filters)

    def reload_tasks(self, tasks: list[Task]) -> list[Task]:
        """Return the current state of `tasks`, omitting deleted tasks. Only changed tasks are fetched in full."""
        tasks_by_id = {task.id: task for task in tasks}
        unchanged_tasks, changed_task_ids = [], []
        for revision in self.iter_revisions_by_id([task.id or 0 for task in tasks]):
            if revision.matches(tasks_by_id[revision.id]):
                unchanged_tasks.append(tasks_by_id[revision.id])
            else:
                changed_task_ids.append(revision.id or 0)
        return unchanged_tasks + list(self.iter_tasks_by_id(changed_task_ids))

    def _iter_rows_by_id(
        self, row_type: type[RowT], task_ids: list[int], all_fields: bool, filters: tuple[Filter, ...] = ()
    ) -> Iterator[RowT]:
        for start in range(0, len(task_ids), PAGE_SIZE):
            page_ids = task_ids[start : start + PAGE_SIZE]
            selection = {"all": False, "included": page_ids}
            rows, _ = self._fetch_page(row_type, filters, PAGE_SIZE, all_fields, selectedItems=selection)
            rows_by_id = {row.id: row for row in rows}
            yield from (rows_by_id[task_id] for task_id in page_ids if task_id in rows_by_id)

    def _fetch_page(
        self,
        row_type: type[RowT],
        filters: tuple[Filter, ...],
        page_size: int,
        all_fields: bool = False,
        page_number: int = 1,
        **query_options: Any,
    ) -> tuple[list[RowT], int]:
        """Return one page of matching tasks, and the total number of matches."""
        query = {"filters": {"conjunction": "and", "items": filters}} | query_options
        parameters = {
            "project": self.project_id,
            "page": page_number,
            "page_size": page_size,
            "query": json.dumps(query),
            "resolve_uri": "false",
        }
        columns = ("id", "data") if row_type is Task else TaskRevision.model_fields
        parameters |= {"fields": "all"} if all_fields else {"include": ",".join(columns)}
        response = self.client.request_json("GET", "api/tasks/", params=parameters)
        try:
            return [row_type.model_validate(task) for task in response["tasks"]], int(response["total"])
        except (ValueError, KeyError, TypeError):
            raise UpstreamError(f"Label Studio's task list for project {self.project_id} is malformed.") from None
