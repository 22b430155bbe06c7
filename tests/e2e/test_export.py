"""`fourclick export` against a real Label Studio."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from ml_backend.errors import InputError
from ml_backend.label_studio.client import tasks
from ml_backend.label_studio.client.tasks import fetch_project
from ml_backend.label_studio.converters.brush_rle import encode_brush_rle
from ml_backend.polygons.rasterize import rasterize_shape
from ml_backend.polygons.single_ring import cut_keyholes
from ml_backend.settings import read_settings
from ml_backend.utils.progress import ignore_progress
from tests.support import predict_requests, synthetic_image
from tests.support.label_studio_project import LabelStudioProject
from tests.support.predict_requests import build_click, build_polygon, build_result_item, build_stroke, build_touch
from tests.support.synthetic_image import CIRCLE, ELLIPSE, OCCLUDED_RECTANGLE, RECTANGLE, RING, SIZE
from training.datasets import read_dataset
from training.datasets.project_export import export_project
from training.evaluation.mask_metrics import compute_iou


@pytest.fixture
def run_export(running_stack, tmp_path):
    """Return a function that exports a project to `tmp_path`, in this process."""
    settings = read_settings(**{name.lower(): value for name, value in running_stack[0].items()})

    def export_to_tmp_path(project, group_field=None):
        export_project(settings, fetch_project(project.client, project.id), tmp_path, group_field, ignore_progress)

    return export_to_tmp_path


def read_images_by_task(directory):
    entries = json.loads((directory / "annotations.json").read_text())["images"]
    return {entry["task"]: image for entry, image in zip(entries, read_dataset(directory).images, strict=True)}


def encode_exif_rotated_image():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = Image.fromarray(synthetic_image.render_pixels()).rotate(90, expand=True)
    return synthetic_image.encode_image(rotated, "JPEG", exif=exif)


def build_ground_truth_result():
    """Build a two-part Cat with a redundant `labels` item, a Dog with a hole, and two leftover prompts."""
    left_part, right_part = OCCLUDED_RECTANGLE.geoms
    parent = build_polygon(left_part)
    return [
        parent,
        parent | {"from_name": "label", "type": "labels", "value": parent["value"] | {"labels": ["Cat"]}},
        build_polygon(right_part, parentID=parent["id"]),
        build_polygon(cut_keyholes(RING), "Dog"),
        build_click((9, 9)),
        build_stroke("Include", build_touch([(5, 5), (50, 50)])),
    ]


def test_export_writes_completed_annotations_and_updates_incrementally(
    connector, run_stack_cli, run_export, image_server, tmp_path
):
    project = LabelStudioProject(connector, "Cat, Dog")
    image_server.files["rotated.jpg"] = encode_exif_rotated_image()
    paths = ["scene.png?signature=secret", "rotated.jpg", "scene.png", "scene.png", "scene.png", "missing.png"]
    reviewed_id, rotated_id, skipped_id, draft_id, empty_id, missing_id = project.import_tasks(
        [{"image": f"{image_server.url}/{path}"} for path in paths]
    )
    project.create_annotation(reviewed_id, build_ground_truth_result(), ground_truth=True)
    project.create_annotation(reviewed_id, [build_polygon(RECTANGLE)])
    rotated_result = [build_polygon(ELLIPSE, original_width=900, original_height=600)]
    rotated_annotation_id = project.create_annotation(rotated_id, rotated_result)
    project.create_annotation(skipped_id, [build_polygon(ELLIPSE)], was_cancelled=True)
    project.client.request_json("POST", f"api/tasks/{draft_id}/drafts", json={"result": [build_polygon(ELLIPSE)]})
    empty_annotation_id = project.create_annotation(empty_id, [])
    project.create_annotation(missing_id, [build_polygon(ELLIPSE)])

    exit_code, output = run_stack_cli("export", "--project", project.id, "--out", tmp_path)
    images = read_images_by_task(tmp_path)
    assert exit_code == 0
    assert f"Skipping task {missing_id}:" in output
    assert images.keys() == {reviewed_id, rotated_id, empty_id}
    assert [instance.label for instance in images[reviewed_id].instances] == ["Cat", "Dog"]
    instances = images[reviewed_id].instances + images[rotated_id].instances
    for instance, expected_shape in zip(instances, (OCCLUDED_RECTANGLE, RING, ELLIPSE), strict=True):
        assert compute_iou(instance.decode_mask(), rasterize_shape(expected_shape, *SIZE)) > 0.995
    assert Image.open(images[rotated_id].path).size == SIZE
    assert not images[reviewed_id].exhaustive
    assert images[empty_id].exhaustive
    assert images[reviewed_id].group == images[empty_id].group
    assert images[reviewed_id].group != images[rotated_id].group
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*.json"))

    image_server.seen.clear()
    edit = {"result": [build_polygon(CIRCLE)]}
    project.client.request_json("PATCH", f"api/annotations/{rotated_annotation_id}/", json=edit)
    project.client.request_json("DELETE", f"api/annotations/{empty_annotation_id}/")
    run_export(project)
    images = read_images_by_task(tmp_path)
    assert images.keys() == {reviewed_id, rotated_id}
    assert images[rotated_id].instances[0].area == pytest.approx(CIRCLE.area, rel=0.01)
    assert image_server.seen == [("/rotated.jpg", None), ("/missing.png", None)]
    assert len(list((tmp_path / "images").iterdir())) == 2

    with pytest.raises(InputError, match="another project"):
        run_export(LabelStudioProject(connector))


def test_export_project_paginates_and_groups_brush_masks(connector, run_export, image_server, tmp_path, monkeypatch):
    project = LabelStudioProject(connector, config=predict_requests.BRUSH_CONFIG)
    mask = rasterize_shape(RING, *SIZE)
    result = [build_result_item("mask", "brushlabels", {"rle": encode_brush_rle(mask), "brushlabels": ["Dog"]})]
    task_data = [{"image": f"{image_server.url}/scene.png", "video": index % 4} for index in range(8)]
    for task_id in project.import_tasks(task_data):
        project.create_annotation(task_id, result)
    monkeypatch.setattr(tasks, "PAGE_SIZE", 3)
    run_export(project, group_field="video")
    images = read_images_by_task(tmp_path).values()
    assert len(images) == 8
    for image in images:
        np.testing.assert_array_equal(image.instances[0].decode_mask(), mask)
    assert len({image.group for image in images}) == 4
    assert len({(image.group, image.split) for image in images}) == 4
