"""The demo's Label Studio projects and their sample images, which come from scikit-image."""

import io
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageOps

from fourclick.demo.environment import get_sample_image_path
from fourclick.label_studio.connect import Connector

COIN_PROJECT_TITLE = "Coins"
_SAMPLE_PROJECT_TITLE = "fourclick demo"
_SAMPLE_CLASS_LIST = "Cup, Coin, Rocket, Person, Other"
_SAMPLE_FILENAMES = ("coffee.png", "coins.png", "rocket.jpg", "astronaut.png", "camera.png")
# Disjoint (left, top, right, bottom) crops of coins.png that cut no coin. The first two, which an annotator sees before
# there is a detector, have 3 coins each, and the others have 6.
_COIN_CROPS = ((0, 0, 183, 85), (0, 85, 183, 151), (183, 0, 384, 151), (0, 151, 384, 225), (0, 225, 384, 303))
_COIN_IMAGE_SCALE = 2


def set_up_projects(connector: Connector, strokes: bool) -> tuple[int, int]:
    """Connect the sample project and the coin project, creating them if necessary, and return their IDs."""
    projects = connector.client.request_json("GET", "api/projects/", params={"ordering": "created_at"})["results"]

    def set_up_project(
        project: dict[str, Any] | None, title: str, class_list: str, create_files: Callable[[], dict[str, bytes]]
    ) -> int:
        project_id = int(project["id"]) if project else connector.create_project(title, class_list, strokes)
        is_new = not (project and project["task_number"])
        if is_new:
            files = {filename: (filename, content) for filename, content in create_files().items()}
            connector.client.request_json("POST", f"api/projects/{project_id}/import", files=files)
        # An existing project keeps its options.
        connector.register_backend(project_id, preannotate=True if is_new else None)
        return project_id

    sample_project = next((project for project in projects if project["title"] != COIN_PROJECT_TITLE), None)
    coin_project = next((project for project in projects if project["title"] == COIN_PROJECT_TITLE), None)
    return (
        set_up_project(sample_project, _SAMPLE_PROJECT_TITLE, _SAMPLE_CLASS_LIST, _read_sample_images),
        set_up_project(coin_project, COIN_PROJECT_TITLE, "Coin", create_coin_images),
    )


def _read_sample_images() -> dict[str, bytes]:
    return {filename: get_sample_image_path(filename).read_bytes() for filename in _SAMPLE_FILENAMES}


def create_coin_images() -> dict[str, bytes]:
    """Return PNG files by name: the crops, and then the mirrored image with all 24 coins."""
    with Image.open(get_sample_image_path("coins.png")) as source:
        images = [*map(source.crop, _COIN_CROPS), ImageOps.mirror(source)]
    files = {}
    for index, image in enumerate(images, 1):
        buffer = io.BytesIO()
        ImageOps.scale(image, _COIN_IMAGE_SCALE).save(buffer, "PNG")
        files[f"coins-{index}.png"] = buffer.getvalue()
    return files
