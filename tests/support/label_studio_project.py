"""One project in a real Label Studio, driven through its API."""

import numpy as np
from PIL import Image

from ml_backend.label_studio.client.tasks import TaskQuery
from tests.support import notched_discs, synthetic_image
from tests.support.predict_requests import build_result_item


class LabelStudioProject:
    def __init__(self, connector, classes="Cat", title="Test", config=None):
        self.client = connector.client
        self.id = connector.create_project(title, classes, strokes=True)
        if config:
            self.client.request_json("PATCH", f"api/projects/{self.id}/", json={"label_config": config})

    def list_tasks(self):
        return list(TaskQuery(self.client, self.id).iter_tasks())

    def upload_files(self, files):
        """The new tasks' ids."""
        self.client.request_json(
            "POST", f"api/projects/{self.id}/import", files={name: (name, content) for name, content in files.items()}
        )
        return [task.id for task in self.list_tasks()[-len(files) :]]

    def upload_notched_discs(self, seeds):
        return self.upload_files(
            {
                f"{seed}.png": synthetic_image.encode_image(
                    Image.fromarray(notched_discs.generate_notched_disc(seed)[0])
                )
                for seed in seeds
            }
        )

    def import_tasks(self, data):
        self.client.request_json("POST", f"api/projects/{self.id}/import", json=data)
        return [task.id for task in self.list_tasks()[-len(data) :]]

    def create_annotation(self, task, result, **fields):
        return self.client.request_json("POST", f"api/tasks/{task}/annotations/", json={"result": result} | fields)[
            "id"
        ]

    @property
    def backend(self):
        return self.client.request_json("GET", "api/ml/", params={"project": self.id})[0]

    def predict_notched_disc(self, task, shape):
        """Return the response to four extreme clicks."""
        positions = (np.array(synthetic_image.compute_extreme_points(shape)) * 100 / notched_discs.SIZE).tolist()
        clicks = [build_result_item("outline", "keypoint", {"x": x, "y": y}, is_positive=True) for x, y in positions]
        body = {"task": task, "context": {"result": clicks}}
        return self.client.request_json("POST", f"api/ml/{self.backend['id']}/interactive-annotating", json=body)[
            "data"
        ]


def build_manual_polygon(shape, label, size=notched_discs.SIZE, **fields):
    points = (np.array(shape.exterior.coords[:-1]) * 100 / size).tolist()
    return build_result_item(
        "poly", "polygonlabels", {"points": points, "polygonlabels": [label]}, origin="manual", **fields
    )
