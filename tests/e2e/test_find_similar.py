"""The editor script's search for similar objects, in the real Label Studio."""

import pytest
import shapely
from shapely import Point

from benchmarks.support.editor_driver import ANNOTATION_JS
from fourclick.demo.projects import create_coin_images
from ml_backend.label_studio.converters.regions import get_provenance, is_first_suggestion
from ml_backend.label_studio.schemas import parse_regions
from tests.support.editor_project import EditorProject, list_labels_by_polygon, outline_shape
from tests.support.synthetic_image import polygon_iou
from tests.support.waiting import wait_until

COIN_COUNT = 24
EXAMPLE = Point(98, 88).buffer(56)
SECOND_COIN = Point(335, 103).buffer(46)
THIRD_COIN = Point(457, 102).buffer(46)
FIXED_RESULTS = [(SECOND_COIN, 0.9), (THIRD_COIN, 0.8), (Point(567, 112).buffer(36), 0.2)]


@pytest.fixture(scope="module")
def project(browser, running_stack):
    with EditorProject(browser, running_stack, script=True, image_file=create_coin_images()["coins-6.png"]) as project:
        yield project


def open_task_with_example(project, search_results, auto_accept=False):
    """The backend's own search runs if `search_results` is None."""
    editor = project.open_empty_task(auto_accept)
    project.proxy.search_results = search_results
    outline_shape(editor, EXAMPLE)
    return editor


def test_one_outlined_coin_gives_the_other_coins(project):
    editor = open_task_with_example(project, None, auto_accept=True)
    example = editor.get_polygons()
    removed, *others = editor.find_similar()
    assert len(others) > 0.8 * COIN_COUNT
    assert editor.get_polygons() == example
    editor.click(removed.centroid.coords[0])
    assert editor.get_similar_suggestions() == others
    assert not any(shape.contains(removed.centroid) for shape in editor.find_similar())
    editor.press_keys("+")
    suggestions = editor.get_similar_suggestions()
    assert suggestions

    editor.press_keys("Enter")
    polygons = list(editor.get_polygons().values())
    assert polygons == [*example.values(), *suggestions]
    assert shapely.union_all(polygons).area > 0.95 * sum(polygon.area for polygon in polygons)
    editor.press_keys("Control+z")
    assert editor.get_polygons() == example
    editor.press_keys("Control+Shift+z")
    regions = parse_regions(editor.submit(), "polygon")
    assert [get_provenance(region).clicks for region in regions] == [4] + [0] * len(suggestions)
    assert all(map(is_first_suggestion, regions))


def test_outlined_object_replaces_its_suggestion_and_classes_stay_separate(project):
    editor = open_task_with_example(project, FIXED_RESULTS)
    assert len(editor.find_similar()) == 2
    editor.press_keys("2")
    outline_shape(editor, SECOND_COIN)
    editor.press_keys("Enter", "f")
    assert "accept the objects similar to Tile" in editor.get_script_text("message")
    editor.press_keys("1")
    (suggestion,) = editor.find_similar()
    assert polygon_iou(suggestion, THIRD_COIN) > 0.99
    assert [shape["role"] for shape in project.proxy.script_requests[-1]["search"]["shapes"]] == ["example", "negative"]
    editor.press_keys("2", "Enter")
    assert list_labels_by_polygon(editor.get_result_items()) == [["Tile"], ["Plate"], ["Tile"]]


def test_suggestions_block_submit_and_survive_reload_without_reaching_the_draft(project):
    editor = open_task_with_example(project, FIXED_RESULTS)
    editor.find_similar()
    editor.page.locator("#fourclick-suggestions path").first.dblclick(force=True)
    editor.press_keys("Control+Enter")
    assert "Not submitted: accept the objects similar to Tile" in editor.get_script_text("message")
    editor.reload()
    editor.wait_for_search()
    (suggestion,) = editor.get_similar_suggestions()
    assert polygon_iou(suggestion, THIRD_COIN) > 0.99
    editor.press_keys("Escape")
    assert len(editor.submit()) == 1


def test_cancelled_or_failed_search_keeps_earlier_suggestions(project):
    editor = open_task_with_example(project, FIXED_RESULTS)
    suggestions = editor.find_similar()
    project.proxy.script_requests.clear()
    project.proxy.set_state("delayed")
    editor.press_keys("f")
    assert editor.get_script_text("busy") == "Finding similar… 0%"
    editor.press_keys("Escape")
    wait_until(lambda: any("cancelled_search_id" in request for request in project.proxy.script_requests))
    project.proxy.set_state("stopped")
    assert editor.find_similar() == suggestions
    assert "The backend did not respond" in editor.get_script_text("message")
    editor.page.get_by_role("button", name="More").click()
    editor.page.get_by_role("button", name="Accept 3").click()
    assert len(editor.get_polygons()) == 4


def test_500_suggestions_are_accepted_as_one_undo_step(project):
    squares = [shapely.box(x, y, x + 12, y + 12) for x in range(10, 760, 30) for y in range(200, 600, 20)]
    editor = open_task_with_example(project, [(square, 0.9) for square in squares])
    assert len(editor.find_similar()) == 500
    editor.click(squares[250].centroid.coords[0])
    editor.press_keys("Enter")
    assert editor.evaluate(f"{ANNOTATION_JS}.regions.length") == 500
    editor.press_keys("Control+z")
    assert len(editor.get_polygons()) == 1
