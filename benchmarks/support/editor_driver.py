"""Drive Label Studio's editor in Chromium with real mouse and keyboard events. Points are (x, y) in image pixels."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np
import shapely
from playwright.sync_api import Browser, Playwright, Response

from fourclick.processes import Account

Point = Sequence[float]
ANNOTATION_JS = "Htx.annotationStore.selected"
IMAGE_JS = f"{ANNOTATION_JS}.objects.find(tag => tag.type === 'image')"
QUEUE_JS = "fourclick.attachment.session.queue"
SEARCH_JS = "fourclick.attachment.session.search"
_TIMEOUT_MS = 60_000
_OFFLINE_ARGUMENTS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]
# The editor script does not start if an injected copy appears to be running.
_STOCK_EDITOR_JS = "window.fourclick = {isInjected: true}; localStorage.autoAnnotation = true;"
_NEXT_FRAME_JS = "() => new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))"
_STABLE_LAYOUT_JS = f"""async () => {{
    const measure = () => JSON.stringify(
        [{ANNOTATION_JS}?.id, document.querySelector(".konvajs-content")?.getBoundingClientRect()]);
    for (let previous = null, stableFrames = 0; stableFrames < 6; previous = measure()) {{
        await ({_NEXT_FRAME_JS})();
        stableFrames = measure() === previous ? stableFrames + 1 : 0;
    }}
}}"""


def launch_chromium(playwright: Playwright, executable_path: str | None) -> Browser:
    return playwright.chromium.launch(executable_path=executable_path, args=_OFFLINE_ARGUMENTS)


class EditorDriver:
    def __init__(
        self,
        browser: Browser,
        url: str,
        account: Account,
        project_id: int,
        script: bool,
        auto_accept: bool,
        task_id: int | None = None,
        user_script: str = "",
    ) -> None:
        """Log in, and open the task `task_id` or else the label stream.

        Args:
            script: Whether the editor script that Label Studio serves may run.
            user_script: JavaScript to run at document start, as a user script manager would.
        """
        with httpx.Client(base_url=url, timeout=60) as client:
            token = client.get("/user/login/").cookies["csrftoken"]
            form = {"email": account.email, "password": account.password, "csrfmiddlewaretoken": token}
            client.post("/user/login/", data=form | {"persist_session": "on"})
            cookies: Any = [{"name": name, "value": value, "url": url} for name, value in client.cookies.items()]
        context = browser.new_context(viewport={"width": 1500, "height": 950}, reduced_motion="reduce")
        context.set_default_timeout(_TIMEOUT_MS)
        context.add_cookies(cookies)
        init_script = f"localStorage.autoAcceptSuggestions ??= {json.dumps(auto_accept)};\n{user_script}\n"
        context.add_init_script(f"if (location.host) {{ {init_script} {'' if script else _STOCK_EDITOR_JS} }}")
        self.has_script = script
        self.page = context.new_page()
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(f"{url}/projects/{project_id}/data" + (f"?task={task_id}" if task_id else ""))
        if task_id is None:
            self.page.get_by_text("Label All Tasks").click()
        self.wait_for_image()

    def evaluate(self, expression: str) -> Any:
        return self.page.evaluate(f"() => {expression}")

    def wait_until(self, expression: str) -> None:
        self.page.wait_for_function(f"() => {expression}", polling=20)

    def wait_for_frame(self) -> None:
        self.page.evaluate(_NEXT_FRAME_JS)

    def wait_for_image(self) -> None:
        self.wait_until(
            f"window.Htx && !Htx.isLoading && !dataManager.store.loadingData && {ANNOTATION_JS}?.autosave"
            f" && {IMAGE_JS}.imageIsLoaded && {IMAGE_JS}.stageRef"
            + (f" && fourclick.attachment?.session.annotation === {ANNOTATION_JS}" if self.has_script else "")
        )
        self.page.evaluate(_STABLE_LAYOUT_JS)

    @contextmanager
    def expect_prediction(self) -> Iterator[None]:
        """Wait until the response to the enclosed gesture, if it needs one, has been applied."""
        if self.has_script:
            yield
            self.wait_until(f"!{QUEUE_JS}.isBusy")
        else:
            with self.page.expect_response(lambda response: "interactive-annotating" in response.url):
                yield
            self.wait_until("!Htx.awaitingSuggestions")
        self.wait_for_frame()

    def save_draft(self) -> None:
        """Skip the rest of the editor's 5 s autosave delay, and wait for the draft."""
        self.wait_until(f"!{ANNOTATION_JS}.isDraftSaving")
        self.evaluate(f"void {ANNOTATION_JS}.autosave.flush()")
        self.wait_until(f"!{ANNOTATION_JS}.isDraftSaving")

    def move_mouse(self, point: Point, steps: int = 1) -> None:
        x, y = self.page.evaluate(
            f"""([x, y]) => {{
                const tag = {IMAGE_JS}, scale = tag.stageWidth / tag.naturalWidth;
                const corner = tag.stageRef.content.getBoundingClientRect();
                const offset = tag.stageRef.getAbsoluteTransform().point({{x: x * scale, y: y * scale}});
                return [corner.left + offset.x, corner.top + offset.y].map(Math.round);
            }}""",
            list(point),
        )
        self.page.mouse.move(x, y, steps=steps)

    def click_without_waiting(self, point: Point, *modifiers: str) -> None:
        self.move_mouse(point)
        for key in modifiers:
            self.page.keyboard.down(key)
        self.page.mouse.down()
        self.page.mouse.up()
        for key in modifiers:
            self.page.keyboard.up(key)
        self.wait_for_frame()

    def click(self, point: Point, *modifiers: str) -> None:
        with self.expect_prediction():
            self.click_without_waiting(point, *modifiers)

    def click_points(self, points: Iterable[Point], *modifiers: str) -> None:
        for point in points:
            self.click(point, *modifiers)

    def drag(self, start: Point, end: Point) -> None:
        self.move_mouse(start)
        self.page.mouse.down()
        self.move_mouse(end, steps=4)
        self.page.mouse.up()
        self.wait_for_frame()

    def press_keys(self, *keys: str) -> None:
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_for_frame()

    def select_smart_rectangle_tool(self) -> None:
        self.page.locator(".lsf-tool_smart").first.hover()
        self.page.locator(".lsf-toolbar__smart [aria-label*=ectangle]").first.click()
        self.wait_for_frame()

    def select_region(self, region_id: str) -> None:
        """Click the region's row in the region list, unless it is selected already."""
        is_selected = f"{ANNOTATION_JS}.highlightedNode?.cleanId === {json.dumps(region_id)}"
        if not self.evaluate(is_selected):
            region_ids = self.evaluate(f"{ANNOTATION_JS}.regionStore.sortedRegions.map(region => region.cleanId)")
            self.page.locator(".lsf-outliner-item").nth(region_ids.index(region_id)).click(position={"x": 20, "y": 10})
            self.wait_until(is_selected)
            self.wait_for_frame()

    def accept_suggestion(self) -> None:
        self.page.get_by_test_id("bottombar-accept-suggestions-button").click()
        self.wait_for_frame()

    def reject_suggestion(self) -> None:
        self.page.get_by_test_id("bottombar-reject-suggestions-button").click()
        self.wait_for_frame()

    def set_auto_accept(self, is_enabled: bool) -> None:
        self.evaluate(f"Htx.setAutoAcceptSuggestions({json.dumps(is_enabled)})")

    def switch_task(self, row_index: int, task_id: int) -> None:
        """Click a row of the task list, and wait for its task `task_id`."""
        self.page.locator(".lsf-table__row-wrapper").nth(row_index).click(position={"x": 80, "y": 20})
        self.wait_until(f"Htx.task?.id === {task_id}")
        self.wait_for_image()

    def reload(self) -> None:
        self.page.reload()
        self.wait_for_image()

    def submit(self) -> list[dict[str, Any]]:
        """Submit or update the annotation, and return its stored result items."""

        def is_annotation_response(response: Response) -> bool:
            path = httpx.URL(response.url).path
            return response.request.method in ("POST", "PATCH") and "/annotations" in path and "drafts" not in path

        with self.page.expect_response(is_annotation_response) as response_info:
            self.press_keys("Control+Enter")
        result_items = list(response_info.value.json()["result"])
        self.wait_until("!Htx.isSubmitting && !Htx.isLoading")
        return result_items

    def get_result_items(self) -> list[dict[str, Any]]:
        return list(self.evaluate(f"{ANNOTATION_JS}.serializeAnnotation()"))

    def get_polygons(self) -> dict[str, shapely.Polygon]:
        """Return the finished polygons by region id."""
        return {item["id"]: parse_polygon_item(item) for item in self.get_result_items() if "points" in item["value"]}

    def get_suggestion(self) -> shapely.Polygon | None:
        suggestions = f"[...{ANNOTATION_JS}.suggestions.values()]"
        items = self.evaluate(f"{suggestions}.filter(region => region.points).map(region => region.serialize())")
        return parse_polygon_item(items[0]) if items else None

    def find_similar(self) -> list[shapely.Polygon]:
        """Start a search for similar objects, wait until it ends, and return its suggestions."""
        self.press_keys("f")
        self.wait_for_search()
        return self.get_similar_suggestions()

    def wait_for_search(self) -> None:
        self.wait_until(f"!{SEARCH_JS}.request")
        self.wait_for_frame()

    def get_similar_suggestions(self) -> list[shapely.Polygon]:
        """Return the suggestions that are drawn on the image, best first."""
        size, paths = self.evaluate(
            f"[[{IMAGE_JS}.naturalWidth, {IMAGE_JS}.naturalHeight],"
            " [...document.querySelectorAll('#fourclick-suggestions path')].map(path => path.getAttribute('d'))]"
        )
        rings = ([point.split(",") for point in path[1 : path.index("Z")].split()] for path in paths)
        return [shapely.Polygon(np.array(ring, float) * size / 100) for ring in rings]

    def get_script_text(self, element_name: str) -> str:
        """Return the text of the script's "status", "message", "error", "busy" or "legend", or "" if it is absent."""
        return str(self.evaluate(f"document.getElementById('fourclick-{element_name}')?.innerText ?? ''"))

    def is_editor_visible(self) -> bool:
        """The page goes blank after an error in the editor's rendering."""
        return self.page.locator(".konvajs-content").count() > 0


def parse_polygon_item(item: dict[str, Any]) -> shapely.Polygon:
    """Return the polygon of a result item, in image pixels."""
    return shapely.Polygon(np.array(item["value"]["points"]) * (item["original_width"], item["original_height"]) / 100)
