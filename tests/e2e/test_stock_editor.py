"""The unmodified editor, and the first release of the editor script, in the real Label Studio."""

import io
import json
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
import shapely
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask
from shapely import Point

from benchmarks.support.editor_driver import ANNOTATION_JS, IMAGE_JS
from fourclick.demo.environment import get_executable_path
from ml_backend.formats.images import read_image
from ml_backend.label_studio.converters.brush_rle import decode_brush_rle, encode_brush_rle
from ml_backend.label_studio.converters.regions import get_provenance, is_unedited, resolve_region_class
from ml_backend.label_studio.schemas import parse_regions
from ml_backend.polygons.rasterize import decode_rle, rasterize_shape
from tests.support import synthetic_image
from tests.support.editor_project import EditorProject, outline_shape
from tests.support.predict_requests import BOX_CONFIG, BRUSH_CONFIG, V1_SCRIPT, build_polygon
from tests.support.synthetic_image import (
    CIRCLE,
    ELLIPSE,
    OCCLUDED_RECTANGLE,
    RECTANGLE,
    RING,
    SIZE,
    compute_extreme_points,
    polygon_iou,
)
from training.evaluation.mask_metrics import compute_iou

RECTANGLE_CORNER = (640, 80)


@pytest.fixture(scope="module")
def project(browser, running_stack):
    with EditorProject(browser, running_stack, script=False, strokes=True) as project:
        yield project


@contextmanager
def expect_correction(editor):
    """The backend waits for the draft with the enclosed click, so skip the autosave delay."""
    with editor.expect_prediction():
        yield
        editor.save_draft()


def test_every_prompt_type_exports_one_instance_per_object(project):
    editor = project.open_empty_task()
    assert editor.evaluate(f"{IMAGE_JS}.imageRef.getBoundingClientRect().width - {IMAGE_JS}.stageWidth") < 2
    left, top, right, bottom = compute_extreme_points(ELLIPSE)
    editor.click_points([top, right, left])
    assert editor.get_suggestion() is None
    editor.click(bottom)
    assert polygon_iou(editor.get_suggestion(), ELLIPSE) > 0.95

    editor.click((274, 100))
    assert editor.get_suggestion().boundary.distance(Point(274, 100)) < 3
    editor.press_keys("m")
    editor.click((85, 110))
    assert editor.get_suggestion().contains(Point(85, 110))
    editor.click((110, 225), "Alt")
    assert not editor.get_suggestion().contains(Point(110, 225))
    editor.press_keys("s")
    editor.drag((230, 225), (260, 205))
    editor.wait_until(f"!{ANNOTATION_JS}.isDrawing")
    editor.save_draft()
    editor.press_keys("u", "1", "m")
    editor.click((180, 170))
    corrected_ellipse = editor.get_suggestion()
    assert not corrected_ellipse.contains(Point(245, 215))
    editor.accept_suggestion()
    assert {item["type"] for item in editor.get_result_items()} == {"polygonlabels", "labels"}

    editor.press_keys("2", "k")
    for shape in (OCCLUDED_RECTANGLE, RING):
        outline_shape(editor, shape)
        editor.accept_suggestion()
    editor.press_keys("m")
    with expect_correction(editor):
        editor.click_without_waiting(CIRCLE.centroid.coords[0])
    editor.accept_suggestion()
    regions = parse_regions(editor.submit(), "polygon", "keypoint", "brush")
    assert [get_provenance(region).clicks for region in regions] == [9, 4, 4, 1]
    assert all(map(is_unedited, regions))

    export = project.fetch_coco_export()
    names = {category["id"]: category["name"] for category in export["categories"]}
    assert [names[annotation["category_id"]] for annotation in export["annotations"]] == ["Tile", *["Plate"] * 3]
    expected_shapes = (corrected_ellipse, OCCLUDED_RECTANGLE, RING, CIRCLE)
    for annotation, expected_shape in zip(export["annotations"], expected_shapes, strict=True):
        (rle,) = coco_mask.frPyObjects(annotation["segmentation"], *SIZE[::-1])
        assert compute_iou(decode_rle(rle), rasterize_shape(expected_shape, *SIZE)) > 0.95


def test_click_beside_selected_polygon_never_blanks_the_page(project):
    editor = project.open_empty_task()
    outline_shape(editor, RECTANGLE)
    editor.accept_suggestion()
    (region_id,) = editor.get_polygons()
    editor.select_region(region_id)
    editor.drag((840, 60), (790, 110))
    editor.press_keys("m")
    with expect_correction(editor):
        editor.click_without_waiting((810, 85))
    assert editor.get_suggestion().contains(Point(810, 85))
    editor.accept_suggestion()
    assert list(editor.get_polygons()) == [region_id]
    assert editor.get_polygons()[region_id].contains(Point(810, 85))

    # After a reload, a suggestion would collide with the selected polygon. It needs a cleared selection.
    editor.save_draft()
    editor.reload()
    editor.select_region(region_id)
    editor.drag((620, 220), (670, 170))
    editor.press_keys("m")
    with expect_correction(editor):
        editor.click_without_waiting((650, 195))
    assert editor.is_editor_visible()
    assert editor.get_suggestion() is None
    editor.press_keys("u")
    with expect_correction(editor):
        editor.click_without_waiting((655, 200))
    editor.accept_suggestion()
    assert list(editor.get_polygons()) == [region_id]
    assert editor.get_polygons()[region_id].contains(Point(655, 200))


def test_manual_edit_survives_correction_before_the_draft(project):
    editor = project.open_empty_task(auto_accept=True)
    outline_shape(editor, ELLIPSE)
    ((region_id, polygon),) = editor.get_polygons().items()
    editor.select_region(region_id)
    editor.save_draft()
    editor.drag(min(polygon.exterior.coords), (25, 170))
    edited_polygon = editor.get_polygons()[region_id]
    assert edited_polygon.bounds[0] < 30
    editor.press_keys("u", "1", "m")
    editor.click((306, 170))  # with the editor's real autosave delay
    corrected_polygon = editor.get_polygons()[region_id]
    assert corrected_polygon.dwithin(Point(306, 170), 1)  # the mouse position is rounded to a screen pixel
    distant_vertices = shapely.points([point for point in edited_polygon.exterior.coords if point[0] < 200])
    assert shapely.distance(distant_vertices, shapely.MultiPoint(corrected_polygon.exterior.coords)).max() < 1e-6


def test_next_object_may_start_before_the_response(project):
    editor = project.open_empty_task(auto_accept=True)
    points = [*compute_extreme_points(ELLIPSE), *compute_extreme_points(RECTANGLE)]
    editor.click_points(points[:3])
    project.proxy.set_state("delayed")
    for point in points[3:5]:
        with editor.page.expect_request("**/interactive-annotating*"):
            editor.click_without_waiting(point)
    project.proxy.set_state("normal")
    editor.wait_until("!Htx.awaitingSuggestions")
    editor.click_points(points[5:])
    for polygon, expected_shape in zip(editor.get_polygons().values(), (ELLIPSE, RECTANGLE), strict=True):
        assert polygon_iou(polygon, expected_shape) > 0.95


def test_second_class_resolves_to_the_last_choice(project):
    editor = project.open_empty_task()
    outline_shape(editor, ELLIPSE)
    editor.press_keys("2")
    editor.accept_suggestion()
    editor.press_keys("1")
    outline_shape(editor, RECTANGLE)
    editor.accept_suggestion()
    editor.press_keys("2", "m")
    with expect_correction(editor):
        editor.click_without_waiting(RECTANGLE_CORNER, "Control", "Alt")
    assert editor.get_suggestion() is None  # accepting it would add Plate to the Tile polygon
    regions = parse_regions(editor.get_result_items(), "polygon")
    assert [resolve_region_class(region) for region in regions] == ["Plate", "Tile"]


def test_preannotation_is_corrected_in_place(make_project, open_editor, connector):
    project_id, request_json = make_project(), connector.client.request_json
    task_id = request_json("GET", "api/tasks/", params={"project": project_id})["tasks"][0]["id"]
    polygon = build_polygon(shapely.box(620, 60, 800, 220), id="predicted")
    request_json("POST", "api/predictions/", json={"task": task_id, "result": [polygon], "model_version": "v1"})
    request_json("PATCH", f"api/projects/{project_id}/", json={"model_version": "v1"})
    editor = open_editor(project_id)
    editor.press_keys("m")
    with expect_correction(editor):
        editor.click_without_waiting((820, 140))
    editor.accept_suggestion()
    assert list(editor.get_polygons()) == ["predicted"]
    assert polygon_iou(editor.get_polygons()["predicted"], RECTANGLE) > 0.95


def test_click_refines_the_polygon_of_a_box(browser, running_stack):
    with EditorProject(browser, running_stack, script=False, config=BOX_CONFIG) as project:
        for auto_accept in (False, True):
            editor = project.open_empty_task(auto_accept)
            editor.select_smart_rectangle_tool()
            with editor.expect_prediction():
                editor.drag(ELLIPSE.bounds[:2], ELLIPSE.bounds[2:])
            editor.press_keys("k")
            with expect_correction(editor):
                editor.click_without_waiting((110, 225), "Control", "Alt")
            if not auto_accept:
                editor.accept_suggestion()
            (polygon,) = editor.get_polygons().values()
            # The ellipse has one color, so the extent of the removed part is arbitrary.
            assert ELLIPSE.buffer(3).contains(polygon)
            assert polygon.contains(shapely.LineString([(180, 170), (260, 140)]))
            assert not polygon.contains(Point(110, 225))


def test_sam_config_gets_brush_mask(make_project, open_editor):
    editor = open_editor(make_project(BRUSH_CONFIG), auto_accept=True)
    editor.press_keys("k", "4")
    editor.click((730, 140))
    (item,) = [item for item in editor.submit() if item["type"] == "brushlabels"]
    assert item["value"]["brushlabels"] == ["Dog"]
    assert compute_iou(decode_brush_rle(item["value"]["rle"], *SIZE), rasterize_shape(RECTANGLE, *SIZE)) > 0.95


def test_v1_script_keeps_working(browser, running_stack):
    with EditorProject(browser, running_stack, script=False, strokes=True, user_script=V1_SCRIPT) as project:
        editor = project.open_empty_task()
        editor.press_keys("2")
        editor.click((470, 540), "Shift")
        assert "Select the polygon first" in editor.get_script_text("message")
        outline_shape(editor, ELLIPSE)
        assert polygon_iou(editor.get_suggestion(), ELLIPSE) > 0.95
        editor.click((274, 100), "Shift")
        assert editor.get_suggestion().boundary.distance(Point(274, 100)) < 3
        editor.press_keys("s")
        with editor.expect_prediction():
            editor.drag((90, 250), (115, 220))
        editor.press_keys("Enter")
        ((region_id, polygon),) = editor.get_polygons().items()
        assert not polygon.contains(Point(112, 224))
        editor.select_region(region_id)
        editor.press_keys("m")
        editor.click((315, 170))
        editor.press_keys("Enter")
        assert editor.get_polygons()[region_id].dwithin(Point(315, 170), 1)
        (region,) = parse_regions(editor.submit(), "polygon", "keypoint", "brush")
    assert resolve_region_class(region) == "Plate"


def test_brush_rle_matches_label_studio_sdk(running_stack, tmp_path):
    mask = rasterize_shape(RING.union(OCCLUDED_RECTANGLE), *SIZE)
    np.save(tmp_path / "mask.npy", mask)
    oracle_source = """if True:
        import json, sys, numpy
        from label_studio_sdk.converter import brush
        mask = numpy.load("mask.npy")
        assert (brush.decode_rle(json.load(sys.stdin)).reshape(*mask.shape, 4)[..., 3] == 255 * mask).all()
        print(json.dumps(brush.mask2rle(255 * mask.astype("uint8"))))"""
    command = [get_executable_path("python"), "-c", oracle_source]
    sdk_rle = subprocess.check_output(command, input=json.dumps(encode_brush_rle(mask)).encode(), cwd=tmp_path)
    assert (decode_brush_rle(json.loads(sdk_rle), *SIZE) == mask).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_read_image_applies_exif_orientation_like_chromium(browser, image_server, image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image_server.files["rotated"] = synthetic_image.encode_image(None, image_format, exif=exif.tobytes())
    page = browser.new_page()
    page.set_content(f'<img src="{image_server.url}/rotated">')
    expected_shape = page.evaluate("() => [document.images[0].naturalHeight, document.images[0].naturalWidth]")
    page.close()
    assert list(read_image(io.BytesIO(image_server.files["rotated"])).shape[:2]) == expected_shape


@pytest.mark.parametrize("script", [False, True])
def test_polygon_belongs_to_the_shown_image_of_a_value_list(connector, open_editor, image_server, script):
    mirrored_image = Image.fromarray(synthetic_image.render_pixels()[:, ::-1])
    image_server.files["mirrored.png"] = synthetic_image.encode_image(mirrored_image)
    project_id, request_json = connector.create_project("Pages", "Tile", strokes=False), connector.client.request_json
    config = request_json("GET", f"api/projects/{project_id}/")["label_config"].replace('value="$', 'valueList="$')
    request_json("PATCH", f"api/projects/{project_id}/", json={"label_config": config})
    task = {"image": [f"{image_server.url}/mirrored.png", f"{image_server.url}/scene.png"]}
    request_json("POST", f"api/projects/{project_id}/import", json=[task])
    connector.register_backend(project_id)
    editor = open_editor(project_id, script=script, auto_accept=True)
    editor.evaluate(f"{IMAGE_JS}.setCurrentImage(1)")
    editor.wait_for_image()
    editor.press_keys("k")
    outline_shape(editor, ELLIPSE)
    (region,) = parse_regions(editor.get_result_items(), "polygon")
    assert region.item_index == 1
    assert polygon_iou(editor.get_polygons()[region.id], ELLIPSE) > 0.95
