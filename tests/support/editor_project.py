"""A Label Studio project for browser tests, whose backend requests can be delayed or made to fail."""

import io
import json
import threading
import zipfile

import httpx
from flask import Flask, request
from werkzeug.serving import make_server

from benchmarks.support.editor_driver import EditorDriver
from fourclick.label_studio.connect import Connector
from ml_backend.label_studio.converters.regions import list_item_labels, region_to_shape
from ml_backend.label_studio.interactive.schemas import ScriptSearch
from ml_backend.label_studio.interactive.similar_objects import serialize_similar_objects
from ml_backend.label_studio.labeling_config import parse_labeling_config
from ml_backend.label_studio.schemas import parse_regions
from ml_backend.settings import read_settings
from ml_backend.structures.predictions import PolygonPrediction
from tests.support import synthetic_image
from tests.support.e2e import ACCOUNT

CLASSES = ("Tile", "Plate")  # no detector has these classes, so no pre-annotation job starts
SEARCH_THRESHOLD = 0.5


class BackendProxy:
    """Forwards to the backend. `set_state` applies to interactive requests, and "stopped" closes the port.

    If `search_results` is a list of (shape, score), it is the response to each search, without the rejected shapes.
    `script_requests` lists the `context.fourclick` of each request.
    """

    def __init__(self, backend_url):
        self.state, self._port = "normal", 0
        self.search_results, self.script_requests = None, []
        self._client = httpx.Client(base_url=backend_url, timeout=100, trust_env=False)
        self._state_changed = threading.Condition()
        self._app = Flask("proxy")
        self._app.add_url_rule("/<path:path>", view_func=self._forward_request, methods=["GET", "POST"])
        self._start_server()
        self.url = f"http://127.0.0.1:{self._port}"

    def set_state(self, state):
        """`state` is "normal", "delayed" (until the next state), "failing" or "stopped"."""
        if self.state == "stopped" and state != "stopped":
            self._start_server()
        elif self.state != "stopped" and state == "stopped":
            self._server.shutdown()
            self._server.server_close()
        with self._state_changed:
            self.state = state
            self._state_changed.notify_all()

    def _start_server(self):
        self._server = make_server("127.0.0.1", self._port, self._app, threaded=True)
        self._port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def _forward_request(self, path):
        if path == "predict" and request.json["params"]["context"] is not None:
            script_request = request.json["params"]["context"].get("fourclick") or {}
            self.script_requests.append(script_request)
            with self._state_changed:
                self._state_changed.wait_for(lambda: self.state != "delayed")
                if self.state != "normal":
                    return {"error": "Injected failure."}, 500
            if self.search_results is not None and "search" in script_request:
                return {"results": [self._build_search_response(ScriptSearch(**script_request["search"]))]}
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}
        response = self._client.request(request.method, path, content=request.get_data(), headers=headers)
        return response.content, response.status_code, {"Content-Type": "application/json"}

    def _build_search_response(self, search):
        (image_tag,) = parse_labeling_config(request.json["label_config"]).values()
        size = (search.shapes[0].original_width, search.shapes[0].original_height)
        rejected = [region_to_shape(region, size) for region in search.shapes if region.role == "rejected"]
        predictions = [
            PolygonPrediction(shape, score)
            for shape, score in self.search_results
            if not any(other.contains(shape.centroid) for other in rejected)
        ]
        result = serialize_similar_objects(predictions, search, image_tag, size, "fourclick-00000000")
        return {"result": result, "progress": 1, "threshold": SEARCH_THRESHOLD}


class EditorProject:
    """Two tasks with one image, by default the synthetic one. Tests share its tab, since a page load takes seconds."""

    def __init__(self, browser, running_stack, script, strokes=False, config=None, user_script="", image_file=None):
        environment, backend_url = running_stack
        self.proxy = BackendProxy(backend_url)
        settings = read_settings(**{name.lower(): value for name, value in environment.items()})
        connector = Connector(settings, self.proxy.url)
        self._client, self.request_json = connector.client, connector.client.request_json
        self.id = connector.create_project("Editor", ", ".join(CLASSES), strokes)
        if config:
            self.request_json("PATCH", f"api/projects/{self.id}/", json={"label_config": config})
        files = {name: (name, image_file or synthetic_image.encode_image()) for name in ("first.png", "second.png")}
        self.request_json("POST", f"api/projects/{self.id}/import", files=files)
        connector.register_backend(self.id)
        tasks = self.request_json("GET", "api/tasks/", params={"project": self.id})["tasks"]
        self.task_ids, self.task_index, self._is_unused = sorted(task["id"] for task in tasks), 0, True
        url = environment["LABEL_STUDIO_URL"]
        self.editor = EditorDriver(browser, url, ACCOUNT, self.id, script, False, self.task_id, user_script)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.editor.page.context.close()
        self.proxy.set_state("stopped")

    @property
    def task_id(self):
        return self.task_ids[self.task_index]

    def switch_task(self):
        self.task_index = 1 - self.task_index
        self.editor.switch_task(self.task_index, self.task_id)

    def clear_task(self, task_id):
        """Delete the drafts and annotations of a task that is not open."""
        for collection in ("drafts", "annotations"):
            for result_set in self.request_json("GET", f"api/tasks/{task_id}/{collection}"):
                self.request_json("DELETE", f"api/{collection}/{result_set['id']}/")

    def open_empty_task(self, auto_accept=False):
        """Return the editor on a task without regions, with the first class and the extreme click tool."""
        self.proxy.set_state("normal")
        if not self._is_unused:
            if not self.editor.is_editor_visible():
                self.editor.reload()
            self.clear_task(self.task_ids[1 - self.task_index])
            self.editor.evaluate("sessionStorage.clear()")
            self.switch_task()
        self._is_unused = False
        self.editor.set_auto_accept(auto_accept)
        self.editor.press_keys(*(("1", "k") if self.editor.has_script else ("k",)))
        return self.editor

    def fetch_coco_export(self):
        """Return Label Studio's COCO export of the open task."""
        url = self._client.build_url(f"api/projects/{self.id}/export?exportType=COCO&ids[]={self.task_id}")
        archive = self._client.send_request(url, stream=False).content
        return json.loads(zipfile.ZipFile(io.BytesIO(archive)).read("result.json"))


def outline_shape(editor, shape, *modifiers):
    editor.click_points(synthetic_image.compute_extreme_points(shape), *modifiers)


def list_labels_by_polygon(result_items):
    """Return all labels of each polygon. A class that two result items store appears twice."""
    return [
        [label for item in region.result_items for label in list_item_labels([item], item["type"])]
        for region in parse_regions(result_items, "polygon")
    ]
