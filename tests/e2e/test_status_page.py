"""The status page after a team's work in Label Studio."""

import os

import httpx

from ml_backend.server.status_page.formatting import format_duration
from tests.support.e2e import CREDENTIALS
from tests.support.label_studio_project import LabelStudioProject
from tests.support.predict_requests import build_box
from tests.support.synthetic_image import ELLIPSE, RECTANGLE, encode_image
from tests.support.waiting import wait_until

BOX_CONTROL = '<RectangleLabels name="box" toName="image"><Label value="Tile" hotkey="9"/></RectangleLabels>'
VIEWPORTS = {"desktop": {"width": 1200, "height": 900}, "phone": {"width": 320, "height": 640}}


def create_project_with_boxes(connector, image_count, broken_image_url):
    """Each task has another model's box, so pre-annotation needs no detector."""
    project = LabelStudioProject(connector, "Tile, Disc", title="Tiles and discs")
    project_path = f"api/projects/{project.id}/"
    config = (
        connector.client.request_json("GET", project_path)["label_config"].removesuffix("\n").removesuffix("</View>")
    )
    connector.client.request_json("PATCH", project_path, json={"label_config": f"{config}{BOX_CONTROL}</View>"})
    boxes = [build_box(shape) | {"type": "rectanglelabels"} for shape in (RECTANGLE, ELLIPSE)]
    for box in boxes:
        box["value"]["rectanglelabels"] = ["Tile"]
    task_ids = project.upload_files({f"{index}.png": encode_image() for index in range(image_count)})
    for task_id in task_ids + project.import_tasks([{"image": broken_image_url}]):
        prediction = {"task": task_id, "model_version": "other", "result": boxes}
        connector.client.request_json("POST", "api/predictions/", json=prediction)
    connector.register_backend(project.id)
    return project


def retrieve_predictions(project):
    action = {"id": "retrieve_tasks_predictions", "project": project.id}
    project.client.request_json(
        "POST", "api/dm/actions", params=action, json={"selectedItems": {"all": True, "excluded": []}}
    )


def test_status_page_reports_preannotation_and_effort(connector, running_stack, image_server, open_editor, browser):
    project = create_project_with_boxes(connector, 1, f"{image_server.url}/missing.png")
    status_url, credentials = f"{running_stack[1]}/status?project={project.id}", tuple(CREDENTIALS.values())
    retrieve_predictions(project)
    wait_until(lambda: "Pre-annotation partly failed" in httpx.get(status_url, auth=credentials, timeout=60).text)
    # Otherwise the label stream opens the broken task next, which starts another job.
    project.client.request_json("DELETE", f"api/tasks/{project.list_tasks()[-1].id}/")

    editor = open_editor(project.id)
    editor.page.locator(".lsf-outliner-item").first.click()
    editor.page.locator(".lsf-label", has_text="Disc").first.click()
    editor.submit()
    task = project.list_tasks()[0]
    assert task.annotations[0].parent_prediction in {prediction.id for prediction in task.predictions}

    with browser.new_context(http_credentials=dict(zip(("username", "password"), credentials, strict=True))) as context:
        page = context.new_page()
        wait_until(lambda: "1 finished task." in page.goto(status_url).text())
        for name, viewport in VIEWPORTS.items():
            page.set_viewport_size(viewport)
            if screenshot_directory := os.environ.get("FOURCLICK_SCREENSHOTS"):
                page.screenshot(path=f"{screenshot_directory}/status-{name}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        assert "2 tasks requested, 1 pre-annotated, 1 failed." in page.locator(".jobs").inner_text()
        assert "HTTP 404" in page.locator(".notices").inner_text()
        assert page.locator(f"#project-{project.id} .errors").count() == 0
        assert page.locator("table").first.locator("td").all_inner_texts()[1:] == ["2", "0.0", "50%"]
        lead_time = task.annotations[0].lead_time
        expected_text = f"{format_duration(lead_time)} per task, {format_duration(lead_time / 2)} per object"
        assert expected_text in page.locator("body").inner_text()
