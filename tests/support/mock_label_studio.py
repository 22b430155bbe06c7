"""One Label Studio project in memory, which counts task fetches and supports fault injection."""

import itertools
import json
import operator
from collections import Counter

from flask import Flask, request
from PIL import Image

from tests.support import notched_discs, servers, synthetic_image
from tests.support.label_studio_project import build_manual_polygon
from tests.support.predict_requests import CONFIG, build_result_item

_OPERATORS = {"greater": operator.gt, "equal": operator.eq, "contains": operator.contains}


class MockLabelStudio(Flask):
    def __init__(self):
        super().__init__("studio")
        self.project = {"id": 1, "title": "Pies", "label_config": CONFIG, "created_at": "2030", "organization": 1}
        self.tasks, self.files, self.fetch_counts = {}, {}, Counter()
        """`fetch_counts` counts how often each task was sent with all its fields."""
        self.inject_fault = lambda: None
        """Runs before each request. A value other than None becomes the response."""
        self.member_count = 1
        self._clock = itertools.count(1)
        self.before_request(self._check_request)
        self.add_url_rule("/api/projects/<int:project_id>/", "project", self._get_project)
        self.add_url_rule("/api/projects/1/", "patch_project", self._patch_project, methods=["PATCH"])
        self.add_url_rule("/api/organizations/1/memberships", "members", lambda: {"count": self.member_count})
        self.add_url_rule("/api/tasks/", "tasks", self._list_tasks)
        self.add_url_rule("/api/predictions/", "predict", self._create_prediction, methods=["POST"])
        self.add_url_rule("/api/predictions/<int:prediction_id>/", "patch", self._patch_prediction, methods=["PATCH"])
        self.add_url_rule("/api/tasks/<int:task_id>/annotations/", "annotate", self._annotate, methods=["POST"])
        self.add_url_rule("/data/<name>", "file", lambda name: self.files.get(name, ({"detail": "Not found."}, 404)))

    @property
    def environment(self):
        return {"LABEL_STUDIO_URL": self.url, "LABEL_STUDIO_API_KEY": servers.LEGACY_TOKEN}

    def add_task(self, image, annotation=None, boxes=None):
        task_id = len(self.tasks) + 1
        self.tasks[task_id] = {"id": task_id, "data": {"image": image}, "annotations": [], "predictions": []}
        if annotation is not None:
            self.add_result_set(task_id, "annotations", {"result": annotation})
        if boxes is not None:
            self.add_result_set(task_id, "predictions", {"result": boxes, "model_version": "other"})
        return task_id

    def add_notched_disc_task(self, seed, finished, host=""):
        """Add a task with a polygon annotation if `finished`, and otherwise with another model's box prediction."""
        pixels, shape = notched_discs.generate_notched_disc(seed)
        self.files[f"{seed}.png"] = synthetic_image.encode_image(Image.fromarray(pixels))
        left, top, right, bottom = (100 * side / notched_discs.SIZE[0] for side in shape.bounds)
        box = build_result_item(
            "box", "rectangle", {"x": left, "y": top, "width": right - left, "height": bottom - top}
        )
        labels = {"annotation": [build_manual_polygon(shape, "Cat")]} if finished else {"boxes": [box]}
        return self.add_task(f"{host}/data/{seed}.png", **labels)

    def add_result_set(self, task, kind, result_set):
        timestamp = next(self._clock)
        self.tasks[task][kind].append(result_set | {"id": timestamp, "updated_at": _format_time(timestamp)})
        self.tasks[task]["updated_at"] = _format_time(timestamp)
        return timestamp

    def count_fourclick_predictions(self):
        """Return one count for each task."""
        return [
            sum(prediction["model_version"] != "other" for prediction in task["predictions"])
            for task in self.tasks.values()
        ]

    def _check_request(self):
        if request.headers.get("Authorization") != f"Token {servers.LEGACY_TOKEN}":
            return {"detail": "Invalid token."}, 401
        return self.inject_fault()

    def _get_project(self, project_id):
        return self.project if project_id == 1 else ({"detail": "Not found."}, 404)

    def _patch_project(self):
        self.project |= request.json
        return self.project

    def _list_tasks(self):
        query = json.loads(request.args["query"])
        selected_ids = query.get("selectedItems", {}).get("included")
        tasks = (
            [self.tasks[task_id] for task_id in selected_ids if task_id in self.tasks]
            if selected_ids
            else list(self.tasks.values())
        )
        for rule in query["filters"]["items"]:
            compare, column = _OPERATORS[rule["operator"]], rule["filter"].removeprefix("filter:tasks:")
            value = rule["value"][0] if rule["type"] == "List" else rule["value"]
            tasks = [task for task in tasks if compare(_get_column(task, column), value)]
        for order in query.get("ordering", []):
            column = order.removeprefix("tasks:")
            tasks.sort(key=lambda task: task.get(column.lstrip("-"), ""), reverse=column.startswith("-"))
        page_size = int(request.args["page_size"])
        page = tasks[(int(request.args["page"]) - 1) * page_size :][:page_size]
        if "include" in request.args:
            page = [{name: _get_column(task, name) for name in request.args["include"].split(",")} for task in page]
        else:
            self.fetch_counts.update(task["id"] for task in page)
            page = [task | {"total_predictions": len(task["predictions"])} for task in page]
        return {"tasks": page, "total": len(tasks)}

    def _create_prediction(self):
        return {"id": self.add_result_set(request.json["task"], "predictions", request.json)}, 201

    def _patch_prediction(self, prediction_id):
        task = self.tasks[request.json["task"]]
        (prediction,) = (prediction for prediction in task["predictions"] if prediction["id"] == prediction_id)
        task["updated_at"] = _format_time(next(self._clock))
        prediction.update(request.json, updated_at=task["updated_at"])
        return prediction

    def _annotate(self, task_id):
        return {"id": self.add_result_set(task_id, "annotations", request.json)}, 201


def _format_time(timestamp):
    return f"{timestamp:09}"


def _get_column(task, name):
    if name == "avg_lead_time":
        return sum(annotation.get("lead_time", 0) for annotation in task["annotations"])
    if name == "predictions_model_versions":
        return [prediction["model_version"] for prediction in task["predictions"]]
    if name == "total_annotations":
        return sum(not annotation.get("was_cancelled") for annotation in task["annotations"])
    if name == "cancelled_annotations":
        return sum(annotation.get("was_cancelled", False) for annotation in task["annotations"])
    return len(task[name.removeprefix("total_")]) if name.startswith("total_") else task.get(name)
