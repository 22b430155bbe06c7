"""The demo's coin project in a real Label Studio: one submit, and a later task opens with polygons."""

import shapely

from fourclick.demo.projects import create_coin_images
from ml_backend.label_studio.client.tasks import (
    FINISHED_FILTER,
    TaskQuery,
    build_filter,
    fetch_project,
)
from ml_backend.label_studio.converters.predictions import QUEUED_VERSION
from ml_backend.label_studio.task_queue import fetch_queued_tasks
from tests.support.label_studio_project import LabelStudioProject, build_manual_polygon
from tests.support.waiting import wait_until

FIRST_IMAGE_SIZE = (366, 170)
FIRST_IMAGE_COINS = [(88, 108, 43), (200, 112, 38), (311, 102, 45)]  # (x, y, radius) in pixels


def annotate_first_image(project, task_id):
    coins = [shapely.Point(x, y).buffer(radius) for x, y, radius in FIRST_IMAGE_COINS]
    result = [build_manual_polygon(coin, "Coin", FIRST_IMAGE_SIZE) for coin in coins]
    project.create_annotation(task_id, result, lead_time=20)


def test_first_submit_preannotates_next_task(connector, open_editor):
    project = LabelStudioProject(connector, "Coin")
    images = create_coin_images()
    first_id, _ = project.upload_files({name: images[name] for name in ("coins-1.png", "coins-3.png")})
    connector.register_backend(project.id, preannotate=True)
    annotate_first_image(project, first_id)

    (prediction,) = wait_until(lambda: project.list_tasks()[1].predictions)

    assert prediction.model_version == project.backend["model_version"]
    assert prediction.score > 0.5
    assert len(open_editor(project.id).get_polygons()) == 6


def test_active_learning_orders_before_first_label_and_preannotates_queue(connector, open_editor):
    project = LabelStudioProject(connector, "Coin")
    images, query = create_coin_images(), TaskQuery(project.client, project.id)
    first_id, *_ = project.upload_files({name: images[name] for name in ("coins-1.png", "coins-2.png", "coins-3.png")})
    connector.register_backend(project.id, active_learning=True)
    wait_until(lambda: fetch_project(project.client, project.id).model_version == QUEUED_VERSION)
    assert len(fetch_queued_tasks(query)) == 3

    def get_first_filled_entry():
        predictions = fetch_queued_tasks(query)[0].predictions
        return next((item for item in predictions if item.model_version == QUEUED_VERSION and item.result), None)

    annotate_first_image(project, first_id)
    entry = wait_until(get_first_filled_entry)
    assert entry.score > 0.5
    editor = open_editor(project.id)
    assert editor.page.evaluate("Htx.task.id") == fetch_queued_tasks(query)[0].id
    assert len(editor.get_polygons()) == len(entry.result)

    connector.register_backend(project.id, active_learning=False)
    assert fetch_project(project.client, project.id).model_version == project.backend["title"]


def test_task_query_supports_filters_of_detector_update(connector):
    project = LabelStudioProject(connector, "Coin")
    imported_id, submitted_id, unfinished_id = project.import_tasks([{"image": "/data/a.png"}] * 3)
    project.create_annotation(submitted_id, [], lead_time=0.5)
    project.create_annotation(imported_id, [])
    query = TaskQuery(project.client, project.id)
    has_lead_time = build_filter("avg_lead_time", "greater", 0)
    assert [row.id for row in query.fetch_first_revisions(250, "-updated_at", FINISHED_FILTER)] == [
        imported_id,
        submitted_id,
    ]
    assert [row.id for row in query.fetch_first_revisions(250, "-updated_at", FINISHED_FILTER, has_lead_time)] == [
        submitted_id
    ]
    assert [row.id for row in query.iter_revisions_by_id([imported_id, unfinished_id], FINISHED_FILTER)] == [
        imported_id
    ]
