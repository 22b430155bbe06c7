"""The editor script in the real Label Studio."""

import pytest
import shapely
from shapely import Point

from benchmarks.support.editor_driver import ANNOTATION_JS, QUEUE_JS
from fourclick.label_studio.config_builder import add_prompt_tools
from ml_backend.label_studio.converters.brush_rle import decode_brush_rle
from ml_backend.label_studio.converters.regions import get_provenance, is_unedited
from ml_backend.label_studio.editor_script import get_script_version
from ml_backend.label_studio.schemas import parse_regions
from ml_backend.polygons.rasterize import rasterize_shape
from tests.support.editor_project import EditorProject, list_labels_by_polygon, outline_shape
from tests.support.predict_requests import BRUSH_CONFIG, TWO_GROUP_CONFIG, V1_SCRIPT, build_polygon
from tests.support.synthetic_image import CIRCLE, ELLIPSE, RECTANGLE, SIZE, compute_extreme_points, polygon_iou
from tests.support.waiting import wait_until
from training.evaluation.mask_metrics import compute_iou

RECTANGLE_CORNER = (640, 80)
BACKGROUND_POINT = (470, 540)


@pytest.fixture(scope="module")
def project(browser, running_stack):
    with EditorProject(browser, running_stack, script=True) as project:
        yield project


def add_polygon(editor, shape, *modifiers):
    """Outline and accept `shape`, and return the new region's id."""
    outline_shape(editor, shape, *modifiers)
    editor.press_keys("Enter")
    return list(editor.get_polygons())[-1]


def get_only_polygon(editor):
    (polygon,) = editor.get_polygons().values()
    return polygon


def test_first_click_needs_no_setup_and_state_is_shown(project):
    editor, points = project.editor, compute_extreme_points(ELLIPSE)
    assert editor.evaluate("fourclick.version") == get_script_version()
    assert editor.page.locator(".lsf-label:visible").count() == 2
    editor.click_points(points[:2])
    assert "New Tile: 2 of 4" in editor.get_script_text("status")
    assert editor.page.locator(".fourclick-overlay circle").count() == 2
    editor.press_keys("?")
    assert "Shift+click" in editor.get_script_text("legend")
    editor.press_keys("?", "Escape")
    assert editor.get_script_text("legend") == ""
    assert "0 of 4" in editor.get_script_text("status")
    assert editor.page.locator(".fourclick-overlay circle").count() == 0


def test_click_beside_selected_polygon_suggests_correction(project):
    editor = project.open_empty_task()
    region_id = add_polygon(editor, RECTANGLE)
    editor.reload()  # a loaded region has the identifier that a suggestion would collide with
    editor.select_region(region_id)
    editor.press_keys("m")
    editor.move_mouse((855, 140))
    editor.page.wait_for_selector("#fourclick-target", state="attached")
    assert "corrects Tile 1" in editor.get_script_text("status")
    editor.click((855, 140))
    assert editor.is_editor_visible()
    assert editor.get_suggestion().contains(Point(854, 140))
    editor.accept_suggestion()
    assert list(editor.get_polygons()) == [region_id]
    assert get_only_polygon(editor).contains(Point(854, 140))


def test_polygon_has_only_the_class_last_chosen_for_it(project):
    editor = project.open_empty_task()
    outline_shape(editor, ELLIPSE)
    with editor.expect_prediction():
        editor.press_keys("2", "Enter")
    editor.press_keys("1")
    rectangle_id = add_polygon(editor, RECTANGLE)
    circle_id = add_polygon(editor, CIRCLE)
    editor.select_region(circle_id)
    editor.press_keys("2", "Escape")
    editor.click(RECTANGLE_CORNER, "Alt")  # while Plate is active
    editor.press_keys("Enter")
    assert not editor.get_polygons()[rectangle_id].contains(Point(RECTANGLE_CORNER))
    assert list_labels_by_polygon(editor.submit()) == [["Plate"], ["Tile"], ["Plate"]]

    export = project.fetch_coco_export()
    names = {category["id"]: category["name"] for category in export["categories"]}
    assert sorted(names.values()) == ["Plate", "Tile"]
    assert [names[annotation["category_id"]] for annotation in export["annotations"]] == ["Plate", "Tile", "Plate"]


@pytest.mark.parametrize("auto_accept", [False, True])
def test_undo_after_stroke_restores_earlier_shapes(project, auto_accept):
    editor = project.open_empty_task(auto_accept)

    def get_shape():
        return editor.get_suggestion() or get_only_polygon(editor)

    outline_shape(editor, ELLIPSE)
    first_shape = get_shape()
    editor.click((274, 100), "Shift")
    second_shape = get_shape()
    assert second_shape.boundary.distance(Point(274, 100)) < 3
    editor.press_keys("s")
    with editor.expect_prediction():
        editor.drag((90, 250), (115, 220))
    assert not get_shape().contains(Point(112, 224))
    for expected_shape in (second_shape, first_shape):
        with editor.expect_prediction():
            editor.press_keys("Control+z")
        assert get_shape() == expected_shape
    editor.press_keys("Control+z")
    assert editor.get_suggestion() is None
    assert editor.get_result_items() == []


def test_extreme_clicks_survive_task_switch_and_reload(project):
    editor, points = project.open_empty_task(auto_accept=True), compute_extreme_points(ELLIPSE)
    editor.click_points(points[:2])
    project.switch_task()
    assert "0 of 4" in editor.get_script_text("status")
    project.switch_task()
    editor.click(points[2])
    editor.reload()
    assert "3 of 4" in editor.get_script_text("status")
    editor.click(points[3])
    assert polygon_iou(get_only_polygon(editor), ELLIPSE) > 0.95
    assert [item["type"] for item in editor.submit()] == ["polygonlabels"]


def test_next_object_may_start_before_the_response(project):
    editor = project.open_empty_task(auto_accept=True)
    project.proxy.set_state("delayed")
    for shape, class_key in ((ELLIPSE, "1"), (RECTANGLE, "2")):
        editor.press_keys(class_key)
        for point in compute_extreme_points(shape):
            editor.click_without_waiting(point)
    assert editor.get_script_text("busy") == "Predicting…"
    with editor.expect_prediction():
        project.proxy.set_state("normal")
    for polygon, expected_shape in zip(editor.get_polygons().values(), (ELLIPSE, RECTANGLE), strict=True):
        assert polygon_iou(polygon, expected_shape) > 0.95
    assert list_labels_by_polygon(editor.get_result_items()) == [["Tile"], ["Plate"]]


def test_accepted_polygon_survives_immediate_reload(project):
    editor = project.open_empty_task()
    outline_shape(editor, ELLIPSE)
    editor.page.keyboard.press("Enter")
    editor.reload()
    assert polygon_iou(get_only_polygon(editor), ELLIPSE) > 0.95


def test_failed_draft_save_is_retried(project):
    editor = project.open_empty_task()
    editor.page.route("**/drafts*", lambda route: route.fulfill(status=503, json={"detail": "Injected."}), times=1)
    add_polygon(editor, ELLIPSE)
    editor.wait_until(f"{ANNOTATION_JS}.draftId > 0")
    editor.reload()
    assert polygon_iou(get_only_polygon(editor), ELLIPSE) > 0.95


def test_suggested_correction_survives_reload(project):
    editor = project.open_empty_task()
    region_id = add_polygon(editor, RECTANGLE)
    editor.click(RECTANGLE_CORNER, "Alt")
    with editor.expect_prediction():
        editor.reload()
    editor.press_keys("Enter")
    assert not editor.get_polygons()[region_id].contains(Point(RECTANGLE_CORNER))


def test_submit_right_after_accept_leaves_no_draft(project):
    editor = project.open_empty_task()
    outline_shape(editor, ELLIPSE)
    editor.page.keyboard.press("Enter")
    assert len(editor.submit()) == 1
    assert project.request_json("GET", f"api/tasks/{project.task_id}/drafts") == []


@pytest.mark.parametrize("backend_state", ["failing", "stopped"])
def test_failed_request_blocks_submit_until_retried(project, backend_state):
    editor, points = project.open_empty_task(auto_accept=True), compute_extreme_points(ELLIPSE)
    editor.click_points(points[:3])
    project.proxy.set_state(backend_state)
    editor.click(points[3])
    assert "1 object is not saved" in editor.get_script_text("error")
    editor.press_keys("Control+Enter")
    assert "Not submitted" in editor.get_script_text("message")
    project.proxy.set_state("normal")
    with editor.expect_prediction():
        editor.page.get_by_role("button", name="Retry").click()
    assert editor.get_script_text("error") == ""
    editor.wait_until(f"{ANNOTATION_JS}.draftId > 0")  # drafts are still saved after the rejected Submit
    assert len(editor.submit()) == 1


def test_pending_suggestion_blocks_submit_and_next_object(project):
    editor = project.open_empty_task()
    outline_shape(editor, ELLIPSE)
    suggestion = editor.get_suggestion()
    editor.page.get_by_test_id("bottombar-submit-button").click()
    assert "Not submitted" in editor.get_script_text("message")
    editor.click(compute_extreme_points(RECTANGLE)[0])
    assert "before you start the next object" in editor.get_script_text("message")
    assert editor.get_suggestion() == suggestion
    editor.reject_suggestion()
    assert editor.get_suggestion() is None
    assert editor.get_result_items() == []


@pytest.mark.parametrize("modifier", ["Shift", "Alt"])
def test_rejected_click_does_not_join_next_object(project, modifier):
    editor = project.open_empty_task()
    editor.click(BACKGROUND_POINT, modifier)
    assert f"{modifier}+click" in editor.get_script_text("message")
    outline_shape(editor, ELLIPSE)
    assert polygon_iou(editor.get_suggestion(), ELLIPSE) > 0.95


def test_fifth_click_with_auto_accept_announces_new_object(project):
    editor = project.open_empty_task(auto_accept=True)
    outline_shape(editor, RECTANGLE)
    polygon = get_only_polygon(editor)
    editor.click((780, 61))
    assert "starts a new object" in editor.get_script_text("message")
    assert "1 of 4" in editor.get_script_text("status")
    assert get_only_polygon(editor) == polygon


def test_stroke_corrects_selected_polygon_only(project):
    editor = project.open_empty_task(auto_accept=True)
    outer_id = add_polygon(editor, RECTANGLE)
    inner_id = add_polygon(editor, RECTANGLE.buffer(-12), "Control")
    inner_polygon = editor.get_polygons()[inner_id]
    editor.select_region(outer_id)
    editor.press_keys("s")
    with editor.expect_prediction():
        editor.drag((800, 235), (800, 190))
    assert not editor.get_polygons()[outer_id].contains(Point(800, 200))
    assert editor.get_polygons()[inner_id] == inner_polygon


def test_negative_click_corrects_reopened_annotation(project):
    editor = project.open_empty_task(auto_accept=True)
    region_id = add_polygon(editor, RECTANGLE)
    editor.submit()
    editor.reload()
    editor.click(RECTANGLE_CORNER, "Alt")
    assert not editor.get_polygons()[region_id].contains(Point(RECTANGLE_CORNER))
    (region,) = parse_regions(editor.submit(), "polygon")
    assert get_provenance(region).clicks == 5
    assert is_unedited(region)


def test_manual_edit_during_pending_correction_is_kept(project):
    editor = project.open_empty_task(auto_accept=True)
    region_id = add_polygon(editor, RECTANGLE)
    editor.select_region(region_id)
    project.proxy.set_state("delayed")
    editor.click_without_waiting((820, 200), "Alt")
    editor.wait_until(f"{QUEUE_JS}.interactions[0].status === 'pending'")
    editor.drag(min(get_only_polygon(editor).exterior.coords, key=sum), (590, 30))
    edited_bounds = get_only_polygon(editor).bounds
    assert edited_bounds[0] < 595
    with editor.expect_prediction():
        project.proxy.set_state("normal")
    assert get_only_polygon(editor).bounds[:2] == pytest.approx(edited_bounds[:2])
    assert not get_only_polygon(editor).contains(Point(820, 200))


def test_click_in_notch_of_manual_polygon_changes_only_the_notch(project):
    # The polygon lies 20 px inside the rectangle, so the model's own mask would extend it on every side.
    notch = shapely.box(710, 80, 750, 120)
    vertices = [(640, 80), (710, 80), (710, 120), (750, 120), (750, 80), (820, 80), (820, 200), (640, 200)]
    editor = project.open_empty_task(auto_accept=True)
    editor.press_keys("2", "p")
    for vertex in [*vertices, vertices[0]]:
        editor.move_mouse(vertex, steps=2)
        editor.wait_for_frame()
        editor.click(vertex)
    editor.wait_until(f"!{ANNOTATION_JS}.isDrawing")
    drawn_polygon = get_only_polygon(editor)
    editor.press_keys("m")
    editor.click((730, 98))
    assert list_labels_by_polygon(editor.get_result_items()) == [["Plate"]]
    assert get_only_polygon(editor).contains(Point(730, 98))
    assert get_only_polygon(editor).symmetric_difference(drawn_polygon).difference(notch.buffer(15)).area < 50


def test_backend_error_is_shown_as_text(project, image_server):
    editor, path = project.open_empty_task(), f"api/tasks/{project.task_id}/"
    data = project.request_json("GET", path)["data"]
    project.request_json("PATCH", path, json={"data": {"image": f"{image_server.url}/gone.png"}})
    editor.press_keys("m")
    editor.click(CIRCLE.centroid.coords[0])
    project.request_json("PATCH", path, json={"data": data})
    assert "gone.png returned HTTP 404" in editor.get_script_text("error")


@pytest.mark.parametrize("is_untouched", [True, False])
def test_late_prediction_is_loaded_only_into_untouched_annotation(project, is_untouched):
    editor = project.open_empty_task()
    prediction = {
        "task": project.task_id,
        "model_version": "fourclick-00000000",
        "result": [build_polygon(RECTANGLE, "Plate")],
    }
    # The script's request is held back, so that the click falls between that request and its response.
    routes = []
    editor.page.route("**/api/predictions/*", lambda route: routes.append(route), times=1)
    wait_until(lambda: editor.wait_for_frame() or routes)
    prediction_id = project.request_json("POST", "api/predictions/", json=prediction)["id"]
    editor.click_points([] if is_untouched else compute_extreme_points(ELLIPSE)[:1])
    with editor.page.expect_event("requestfinished", lambda request: "/api/predictions/" in request.url):
        routes[0].continue_()
    editor.page.wait_for_timeout(300)  # the script saves a changed annotation within 100 ms
    project.request_json("DELETE", f"api/predictions/{prediction_id}/")
    assert list_labels_by_polygon(editor.get_result_items()) == ([["Plate"]] if is_untouched else [])
    assert project.request_json("GET", f"api/tasks/{project.task_id}/drafts") == []


def test_script_turns_itself_off_in_unknown_editor(project):
    editor = project.open_empty_task()
    editor.evaluate("void Object.defineProperty(Htx, 'setAutoAnnotation', {value: undefined})")
    editor.has_script = False
    project.switch_task()
    editor.page.wait_for_selector("#fourclick-message:has-text('store.setAutoAnnotation missing')")
    assert editor.page.locator("#fourclick-panel").count() == 0
    editor.press_keys("m")
    editor.click(CIRCLE.centroid.coords[0])
    assert editor.evaluate(f"{ANNOTATION_JS}.regions.filter(region => region.dynamic).length") == 1
    editor.has_script = True
    editor.reload()


def test_two_polygon_groups_with_stroke_row_and_v1_user_script(browser, running_stack):
    config = add_prompt_tools(TWO_GROUP_CONFIG, strokes=True)
    with EditorProject(browser, running_stack, script=True, config=config, user_script=V1_SCRIPT) as project:
        editor = project.open_empty_task(auto_accept=True)
        ellipse_id = add_polygon(editor, ELLIPSE)
        editor.click((274, 100), "Shift")
        editor.press_keys("2")
        add_polygon(editor, RECTANGLE)
        editor.press_keys("a")
        with editor.expect_prediction():
            editor.drag((730, 240), (730, 200))
        assert [item["from_name"] for item in editor.get_result_items()] == ["walls", "dishes"]
        editor.select_region(ellipse_id)
        editor.press_keys("2")
        result_items = editor.submit()
    assert [item["from_name"] for item in result_items] == ["dishes", "dishes"]
    assert [get_provenance(region).clicks for region in parse_regions(result_items, "polygon")] == [5, 5]


def test_sam_config_gets_brush_mask_from_box_and_click(browser, running_stack):
    with EditorProject(browser, running_stack, script=True, config=BRUSH_CONFIG) as project:
        editor = project.editor
        editor.press_keys("4")
        editor.page.get_by_role("button", name="Box", exact=True).click()
        with editor.expect_prediction():
            editor.drag(RECTANGLE.bounds[:2], RECTANGLE.bounds[2:])
        editor.press_keys("m")
        editor.click((730, 140))
        editor.press_keys("Enter")
        (item,) = editor.submit()
    assert item["value"]["brushlabels"] == ["Dog"]
    assert compute_iou(decode_brush_rle(item["value"]["rle"], *SIZE), rasterize_shape(RECTANGLE, *SIZE)) > 0.95
