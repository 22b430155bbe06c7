"""Random sequences of editor actions, checked after each step against a model of what must be saved."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace

import shapely
from shapely import Point

from benchmarks.support.editor_driver import ANNOTATION_JS, QUEUE_JS, SEARCH_JS, parse_polygon_item
from ml_backend.label_studio.converters.regions import resolve_region_class
from ml_backend.label_studio.schemas import parse_regions
from tests.support.editor_project import CLASSES, SEARCH_THRESHOLD, list_labels_by_polygon
from tests.support.synthetic_image import CIRCLE, ELLIPSE, RECTANGLE, RING, compute_extreme_points, polygon_iou

SHAPES = (ELLIPSE, RECTANGLE, CIRCLE, RING)
BACKGROUND_POINT = (470, 560)
BACKEND_STATES = {"normal": 6, "delayed": 2, "failing": 1, "stopped": 1}
SEARCH_SCORES = (0.9, 0.8, 0.7, 0.3)
"""Every search returns all SHAPES with these scores, also those that have a polygon, unless they were rejected."""


@dataclass(frozen=True)
class ExpectedPolygon:
    class_name: str
    shape: shapely.Polygon | None = None
    """None if the last step must have changed the shape. `RandomWalk.check_polygons` then records it."""
    excluded_point: tuple | None = None
    included_point: tuple | None = None


@dataclass
class ExpectedInteraction:
    shape_index: int
    class_name: str
    extreme_click_count: int = 0
    excluded_point: tuple | None = None
    """Set for a correction."""
    is_accepted: bool = False
    status: str = "queued"

    @property
    def is_complete(self):
        return self.excluded_point is not None or self.extreme_click_count == 4


@dataclass
class ExpectedSearch:
    class_name: str
    is_requested: bool = True
    is_sent: bool = False
    candidate_indices: list | None = None
    """Those of the latest response, including the removed ones."""
    last_index: int = -1
    """Candidates after this one are hidden."""
    undo_steps: list = field(default_factory=list)
    """(length of the task's undo stack, removed index or None)."""


@dataclass
class ExpectedTask:
    polygons: dict = field(default_factory=dict)
    """By index into SHAPES."""
    undo_stack: list = field(default_factory=list)
    interactions: list = field(default_factory=list)
    search: ExpectedSearch | None = None
    rejections: set = field(default_factory=set)
    """(class name, index) of each removed suggestion."""

    def list_candidates(self):
        """Return the indices that the search can suggest."""
        indices = (self.search and self.search.candidate_indices) or []
        return [
            index
            for index in indices
            if index not in self.polygons and (self.search.class_name, index) not in self.rejections
        ]

    def list_suggestions(self):
        return [index for index in self.list_candidates() if index <= self.search.last_index]

    @property
    def has_unresolved_search(self):
        return bool(self.search and (self.search.is_requested or self.list_suggestions()))


def find_shape_index(polygon):
    return max(range(len(SHAPES)), key=lambda index: shapely.make_valid(polygon).intersection(SHAPES[index]).area)


class RandomWalk:
    """Subclasses define `list_actions`, which maps each currently possible action to its weight."""

    def __init__(self, project, auto_accept, seed):
        self.project, self.auto_accept, self.rng = project, auto_accept, random.Random(seed)
        self.editor = project.open_empty_task(auto_accept)
        project.clear_task(project.task_ids[1 - project.task_index])
        self.editor.evaluate("sessionStorage.clear()")
        self.tasks = {task_id: ExpectedTask() for task_id in project.task_ids}
        self.class_name, self.selected_index, self.region_ids, self.log = CLASSES[0], None, {}, []

    @property
    def task(self):
        return self.tasks[self.project.task_id]

    def run(self, action_count):
        """Return how often each action ran."""
        try:
            for _ in range(action_count):
                actions = {action: weight for action, weight in self.list_actions().items() if weight}
                (action,) = self.rng.choices(list(actions), list(actions.values()))
                self.log.append(action.__name__)
                action()
                self.settle()
                self.check_editor()
            for _ in self.tasks:
                self.finish_task()
                self.check_polygons(self.editor.submit())
                self.switch_task()
        except BaseException as error:
            error.add_note(f"Action {len(self.log)}. The last actions: {', '.join(self.log[-15:])}")
            raise
        return Counter(self.log)

    def settle(self):
        """Wait for the effects of the last action."""

    def check_editor(self):
        assert self.editor.is_editor_visible()
        self.check_polygons(self.editor.get_result_items())

    def check_polygons(self, result_items):
        regions = [region for region in parse_regions(result_items, "polygon") if region.value.points]
        assert len(regions) == len(self.task.polygons)
        self.region_ids = {}
        for region in regions:
            shape = parse_polygon_item(region.result_items[0])
            index = find_shape_index(shape)
            expected = self.task.polygons[index]
            self.region_ids[index] = region.id
            assert resolve_region_class(region) == expected.class_name
            if expected.shape is not None:
                assert shape.equals_exact(expected.shape, 1e-6)
            elif expected.excluded_point:
                assert not shape.contains(Point(expected.excluded_point).buffer(1.5))
            elif expected.included_point:
                assert shapely.make_valid(shape).dwithin(Point(expected.included_point), 2)
            else:
                assert polygon_iou(shape.convex_hull, SHAPES[index].convex_hull) > 0.9
            self.task.polygons[index] = ExpectedPolygon(expected.class_name, shape)
        assert self.region_ids.keys() == self.task.polygons.keys()

    def set_polygon(self, index, polygon):
        self.task.undo_stack.append(dict(self.task.polygons))
        self.task.polygons[index] = polygon
        if polygon is None:
            del self.task.polygons[index]

    def list_free_indices(self):
        used = {*self.task.polygons, *(interaction.shape_index for interaction in self.task.interactions)}
        return [index for index in range(len(SHAPES)) if index not in used]

    def sample_inner_point(self, index):
        """Return a point 8 px inside the polygon's boundary, or None if the polygon has become too small."""
        core = shapely.make_valid(self.task.polygons[index].shape).buffer(-8)
        return core.boundary.interpolate(self.rng.random(), normalized=True).coords[0] if core.area > 500 else None

    def press_class_key(self):
        self.class_name = self.rng.choice(CLASSES)
        self.editor.press_keys(str(CLASSES.index(self.class_name) + 1))

    def select_polygon(self):
        self.selected_index = self.rng.choice(sorted(self.task.polygons))
        self.editor.select_region(self.region_ids[self.selected_index])

    def drag_vertex(self):
        polygon = self.task.polygons[self.selected_index]
        x, y = self.rng.choice(polygon.shape.convex_hull.exterior.coords)
        center = polygon.shape.envelope.centroid
        scale = 1 + self.rng.choice([10, -35]) / center.distance(Point(x, y))
        end = (center.x + scale * (x - center.x), center.y + scale * (y - center.y))
        self.editor.drag((x, y), end)
        # Where handles overlap, the mouse can grab a neighboring vertex. Exactly one must have moved with it.
        shape = self.editor.get_polygons()[self.region_ids[self.selected_index]]
        offsets = (shapely.get_coordinates(shape) - shapely.get_coordinates(polygon.shape))[:-1]
        (offset,) = offsets[abs(offsets).max(axis=1) > 1e-6]
        assert abs(offset - (end[0] - x, end[1] - y)).max() < 2.5
        self.set_polygon(self.selected_index, ExpectedPolygon(polygon.class_name, shape))

    def delete_polygon(self):
        self.editor.press_keys("Backspace")
        self.set_polygon(self.selected_index, None)
        self.selected_index = None

    def leave_task(self):
        self.task.undo_stack.clear()
        self.selected_index = None

    def switch_task(self):
        self.leave_task()
        self.project.switch_task()

    def reload(self):
        self.leave_task()
        self.editor.reload()
        self.class_name = CLASSES[0]


class ScriptWalk(RandomWalk):
    """Each action is one gesture, and can interrupt any object or request."""

    def __init__(self, project, auto_accept, seed):
        super().__init__(project, auto_accept, seed)
        shapes = [shapely.Polygon(shape.exterior).simplify(0.5) for shape in SHAPES]
        project.proxy.search_results = list(zip(shapes, SEARCH_SCORES, strict=True))

    @property
    def active(self):
        return next((interaction for interaction in self.task.interactions if not interaction.is_accepted), None)

    def list_actions(self):
        task, active, has_selection = self.task, self.active, self.selected_index is not None
        is_collecting = active is not None and not active.is_complete
        can_start = active is None and bool(self.list_free_indices())
        has_example = any(polygon.class_name == self.class_name for polygon in task.polygons.values())
        can_correct = active is None and bool(self.list_correctable_indices())
        return {
            self.click_extreme_point: 30 * is_collecting + 8 * can_start,
            self.outline_object: (6 if task.polygons else 40) * can_start,
            self.click_negative_point: 6 * can_correct,
            self.paint_exclude_stroke: 3 * can_correct,
            self.click_background: 2 * (not has_selection and not task.interactions),
            self.choose_class: 5,
            self.select_polygon: 5 * bool(task.polygons),
            self.drag_vertex: 8 * has_selection,
            self.delete_polygon: (4 if self.list_free_indices() else 20) * has_selection,
            self.press_undo: 5,
            self.press_enter: 20 if active and active.is_complete else 2 + 6 * bool(task.search),
            self.press_escape: 3,
            self.start_search: 30 if has_example and can_start and not task.search else 4,
            self.remove_suggestion: 8 * (active is None and bool(task.list_suggestions())),
            self.change_suggestion_count: 6 * bool(task.search),
            self.try_submit: 2 * (bool(task.interactions) or task.has_unresolved_search),
            self.change_backend_state: 4 if self.project.proxy.state == "normal" else 8,
            self.switch_task: 2,
            self.reload: 1,
        }

    def list_correctable_indices(self):
        pending = {interaction.shape_index for interaction in self.task.interactions}
        # A selected polygon takes every prompt near it.
        indices = self.task.polygons if self.selected_index is None else [self.selected_index]
        return [index for index in indices if index not in pending and self.sample_inner_point(index)]

    def settle(self):
        task, backend_state = self.task, self.project.proxy.state
        for interaction in list(task.interactions):
            if interaction.excluded_point and interaction.shape_index not in task.polygons:
                task.interactions.remove(interaction)
                continue
            interaction.is_accepted |= self.auto_accept and interaction.is_complete
            if interaction.is_complete and interaction.status == "queued" and backend_state != "delayed":
                interaction.status = "ready" if backend_state == "normal" else "failed"
            if interaction.is_accepted and interaction.status == "ready":
                task.interactions.remove(interaction)
                index, point = interaction.shape_index, interaction.excluded_point
                class_name = task.polygons[index].class_name if point else interaction.class_name
                self.set_polygon(index, ExpectedPolygon(class_name, excluded_point=point))
        is_search_blocked = any(item.is_accepted and item.status != "failed" for item in task.interactions)
        self.settle_search(is_search_blocked)
        self.editor.evaluate("new Promise(resolve => setTimeout(resolve, 120))")  # one update interval of the script
        if backend_state != "delayed":
            self.editor.wait_until(f"!{QUEUE_JS}.isBusy && !{SEARCH_JS}.request")

    def settle_search(self, is_blocked):
        """While a commit is pending, the search sends no request, and only a response makes it check its examples."""
        task, search, backend_state = self.task, self.task.search, self.project.proxy.state
        if not search:
            return
        if not is_blocked and all(polygon.class_name != search.class_name for polygon in task.polygons.values()):
            task.search = None
            return
        if search.is_requested and not (search.is_sent or is_blocked):
            search.is_sent = True
            if search.candidate_indices is None:
                search.undo_steps = [(len(task.undo_stack), None)]
        if search.is_requested and backend_state == "normal":
            indices = [index for index in range(len(SHAPES)) if (search.class_name, index) not in task.rejections]
            last_index = max((index for index in indices if SEARCH_SCORES[index] >= SEARCH_THRESHOLD), default=-1)
            task.search = ExpectedSearch(
                search.class_name, False, False, indices, last_index, [(len(task.undo_stack), None)]
            )
            task.search = task.search if task.list_candidates() else None
        elif search.is_requested and backend_state != "delayed":
            self.cancel_search()

    def cancel_search(self):
        search = self.task.search
        if search.is_requested and search.candidate_indices is not None:
            search.is_requested = False
        else:
            self.task.search = None

    def check_editor(self):
        super().check_editor()
        suggested_indices = list(map(find_shape_index, self.editor.get_similar_suggestions()))
        assert suggested_indices == self.task.list_suggestions()
        failed_count = sum(interaction.status == "failed" for interaction in self.task.interactions)
        assert bool(self.editor.get_script_text("error")) == bool(failed_count)
        assert self.editor.evaluate(f"{QUEUE_JS}.interactions.length") == len(self.task.interactions)
        if self.active and not self.active.is_complete:
            assert f"{self.active.extreme_click_count} of 4" in self.editor.get_script_text("status")

    def check_polygons(self, result_items):
        assert [item["type"] for item in result_items] == ["polygonlabels"] * len(self.task.polygons)
        assert all(len(labels) == 1 for labels in list_labels_by_polygon(result_items))
        super().check_polygons(result_items)

    def click_extreme_point(self):
        if self.active is None:
            index = self.rng.choice(self.list_free_indices())
            self.task.interactions.append(ExpectedInteraction(index, self.class_name))
            self.selected_index = None
        points = compute_extreme_points(SHAPES[self.active.shape_index])
        self.editor.click_without_waiting(points[self.active.extreme_click_count])
        self.active.extreme_click_count += 1

    def outline_object(self):
        for _ in range(4):
            self.click_extreme_point()

    def start_correction(self):
        index = self.rng.choice(self.list_correctable_indices())
        point = self.sample_inner_point(index)
        self.task.interactions.append(ExpectedInteraction(index, self.class_name, excluded_point=point))
        return point

    def click_negative_point(self):
        self.editor.click_without_waiting(self.start_correction(), "Control", "Alt")

    def paint_exclude_stroke(self):
        x, y = self.start_correction()
        self.editor.press_keys("s")
        self.editor.drag((x - 4, y), (x + 4, y))

    def click_background(self):
        self.editor.click_without_waiting(BACKGROUND_POINT, self.rng.choice(["Shift", "Alt"]))

    def start_search(self):
        task, active, search = self.task, self.active, self.task.search
        self.editor.press_keys("f")
        class_name = self.class_name if self.selected_index is None else task.polygons[self.selected_index].class_name
        has_failure = any(interaction.status == "failed" for interaction in task.interactions)
        has_conflict = task.list_suggestions() and search.class_name != class_name
        if has_failure or has_conflict or (active and not active.is_complete):
            assert "Not searched" in self.editor.get_script_text("message")
            return
        if active:
            active.is_accepted = True
        self.class_name, self.selected_index = class_name, None
        if not (search and search.class_name == class_name and search.candidate_indices is not None):
            task.search = ExpectedSearch(class_name, undo_steps=[(len(task.undo_stack), None)])
        task.search.is_requested, task.search.is_sent = True, False

    def remove_suggestion(self):
        task = self.task
        index = self.rng.choice(task.list_suggestions())
        self.editor.click_without_waiting(SHAPES[index].centroid.coords[0])
        task.rejections.add((task.search.class_name, index))
        task.search.undo_steps.append((len(task.undo_stack), index))

    def change_suggestion_count(self):
        task, step = self.task, self.rng.choice([-1, 1])
        self.editor.press_keys("+" if step > 0 else "-")
        task.search.last_index = max(task.list_candidates()[: max(0, len(task.list_suggestions()) + step)], default=-1)

    def accept_search(self):
        task = self.task
        if task.interactions or (task.search.is_requested and not task.list_suggestions()):
            return
        if indices := task.list_suggestions():
            task.undo_stack.append(dict(task.polygons))
            task.polygons |= dict.fromkeys(indices, ExpectedPolygon(task.search.class_name))
        task.search = None

    def choose_class(self):
        self.press_class_key()
        active, index = self.active, self.selected_index
        if active and (index is None or (active.excluded_point and active.shape_index == index)):
            active.class_name, active.status = self.class_name, "queued"
            index = active.shape_index if active.excluded_point else None
        if index is not None and self.task.polygons[index].class_name != self.class_name:
            self.set_polygon(index, replace(self.task.polygons[index], class_name=self.class_name))

    def invalidate_corrections(self, previous_polygons):
        for interaction in self.task.interactions:
            before, after = (
                polygons.get(interaction.shape_index) for polygons in (previous_polygons, self.task.polygons)
            )
            if interaction.status == "ready" and before and after and before.shape != after.shape:
                interaction.status = "queued"

    def drag_vertex(self):
        previous_polygons = dict(self.task.polygons)
        super().drag_vertex()
        self.invalidate_corrections(previous_polygons)

    def press_undo(self):
        task = self.task
        self.editor.press_keys("Control+z")
        newest = task.interactions[-1] if task.interactions else None
        if newest and not (newest.is_accepted and newest.status == "failed"):
            newest.extreme_click_count -= 1
            newest.is_accepted, newest.status = False, "queued"
            if newest.extreme_click_count <= 0:
                task.interactions.pop()
        elif task.search and task.search.undo_steps[-1][0] >= len(task.undo_stack):
            _, removed_index = task.search.undo_steps.pop()
            task.rejections.discard((task.search.class_name, removed_index))
            task.search = None if removed_index is None else task.search
        elif task.undo_stack:
            task.polygons = task.undo_stack.pop()
            self.selected_index = self.selected_index if self.selected_index in task.polygons else None

    def press_enter(self):
        self.editor.press_keys("Enter")
        if self.task.search:
            self.accept_search()
        if self.active and self.active.is_complete and self.active.status != "failed":
            self.active.is_accepted = True
        for interaction in self.task.interactions:
            interaction.status = "queued" if interaction.status == "failed" else interaction.status

    def press_escape(self):
        self.editor.press_keys("Escape")
        if self.task.interactions:
            self.task.interactions.pop()
        elif self.task.search and self.selected_index is None:
            self.cancel_search()
        else:
            self.selected_index = None

    def try_submit(self):
        self.editor.press_keys("Control+Enter")
        assert "Not submitted" in self.editor.get_script_text("message")
        self.selected_index = None

    def change_backend_state(self):
        self.project.proxy.set_state(self.rng.choices(list(BACKEND_STATES), list(BACKEND_STATES.values()))[0])

    def leave_task(self):
        super().leave_task()
        for interaction in self.task.interactions:
            interaction.status = "queued"
        if self.task.has_unresolved_search:
            self.task.search = ExpectedSearch(self.task.search.class_name, undo_steps=[(0, None)])
        else:
            self.task.search, self.task.rejections = None, set()

    def restore_class(self):
        if restored := self.active or self.task.search:
            self.class_name = restored.class_name

    def switch_task(self):
        super().switch_task()
        self.restore_class()

    def reload(self):
        super().reload()
        self.restore_class()

    def finish_task(self):
        self.project.proxy.set_state("normal")
        self.settle()
        while self.task.interactions or self.task.search:
            (self.press_escape if self.active and not self.active.is_complete else self.press_enter)()
            self.settle()
            self.check_editor()


class StockWalk(RandomWalk):
    """Each action is a short sequence of gestures. As docs/annotating.md advises, the annotator deletes unused clicks,
    and lets the draft be saved before leaving a task."""

    def __init__(self, project, auto_accept, seed):
        super().__init__(project, auto_accept, seed)
        self.loaded_indices = set()
        """Polygons that were loaded from a draft. The backend does not correct them while they may be selected."""

    def list_actions(self):
        has_polygons, has_selection = bool(self.task.polygons), self.selected_index is not None
        return {
            self.outline_object: 12 * bool(self.list_free_indices()),
            self.outline_two_objects_while_delayed: 2 * (len(self.list_free_indices()) > 1),
            self.outline_object_while_backend_fails: 2 * bool(self.list_free_indices()),
            self.correct_polygon: 12 * has_polygons,
            self.select_polygon: 10 * has_polygons,
            self.drag_vertex: 12 * has_selection,
            self.relabel_polygon: 6 * has_selection,
            self.delete_polygon: 6 * has_selection,
            self.drag_vertex_and_undo: 4 * has_selection,
            self.switch_task: 3,
            self.reload: 1,
        }

    def delete_clicks(self):
        self.editor.evaluate(f"{ANNOTATION_JS}.deleteAllDynamicregions(true)")

    def choose_class(self, tool_key, class_name):
        self.editor.press_keys("u", str(CLASSES.index(class_name) + 1), tool_key)
        self.selected_index = None

    def review_suggestion(self):
        """Return whether the response is now part of the annotation."""
        is_accepted = self.auto_accept or self.rng.random() < 0.8
        if not self.auto_accept:
            (self.editor.accept_suggestion if is_accepted else self.editor.reject_suggestion)()
        return is_accepted

    def outline_object(self):
        index, class_name = self.rng.choice(self.list_free_indices()), self.rng.choice(CLASSES)
        self.choose_class("k", class_name)
        self.editor.click_points(compute_extreme_points(SHAPES[index]))
        if self.review_suggestion():
            self.set_polygon(index, ExpectedPolygon(class_name))

    def outline_two_objects_while_delayed(self):
        indices, class_name = self.rng.sample(self.list_free_indices(), 2), self.rng.choice(CLASSES)
        points = [point for index in indices for point in compute_extreme_points(SHAPES[index])]
        self.choose_class("k", class_name)
        self.editor.click_points(points[:3])
        self.project.proxy.set_state("delayed")
        for point in points[3:5]:
            with self.editor.page.expect_request("**/interactive-annotating*"):
                self.editor.click_without_waiting(point)
        self.project.proxy.set_state("normal")
        self.editor.wait_until("!Htx.awaitingSuggestions")
        self.editor.click_points(points[5:])
        for index in indices if self.review_suggestion() else []:
            self.set_polygon(index, ExpectedPolygon(class_name))

    def outline_object_while_backend_fails(self):
        self.choose_class("k", self.rng.choice(CLASSES))
        self.project.proxy.set_state(self.rng.choice(["failing", "stopped"]))
        self.editor.click_points(compute_extreme_points(SHAPES[self.rng.choice(self.list_free_indices())]))
        self.project.proxy.set_state("normal")
        self.delete_clicks()

    def correct_polygon(self):
        index = self.rng.choice(sorted(self.task.polygons)) if self.selected_index is None else self.selected_index
        polygon, point = self.task.polygons[index], self.sample_inner_point(index)
        if point is None:
            return
        # Uncovered parts of the object, farther from the polygon's edge than a click that inserts a vertex.
        shape = shapely.make_valid(polygon.shape)
        missing_area = SHAPES[index].buffer(-3).intersection(shape.buffer(20)).difference(shape.buffer(14))
        if self.selected_index is not None and not missing_area.is_empty:
            point, modifiers = missing_area.representative_point().coords[0], []
            expected = ExpectedPolygon(polygon.class_name, included_point=point)
            is_corrected = index not in self.loaded_indices
            self.editor.press_keys("m")
        else:
            active_class = self.rng.choice([None, None, *CLASSES])
            self.choose_class("m", active_class) if active_class else self.editor.press_keys("u", "m")
            modifiers, expected = ["Control", "Alt"], ExpectedPolygon(polygon.class_name, excluded_point=point)
            is_corrected = not active_class or (active_class == polygon.class_name and index not in self.loaded_indices)
        with self.editor.expect_prediction():
            self.editor.click_without_waiting(point, *modifiers)
            self.editor.save_draft()
        assert self.editor.is_editor_visible()
        if is_corrected and self.review_suggestion():
            self.set_polygon(index, expected)
        assert self.editor.get_suggestion() is None
        self.delete_clicks()
        self.editor.press_keys("u")
        self.selected_index = None

    def relabel_polygon(self):
        """The annotator changes both class rows, so that the polygon keeps a single class."""
        polygon = self.task.polygons[self.selected_index]
        class_index = 1 - CLASSES.index(polygon.class_name)
        self.editor.press_keys(str(class_index + 1), str(class_index + 1 + len(CLASSES)))
        self.set_polygon(self.selected_index, replace(polygon, class_name=CLASSES[class_index]))

    def drag_vertex_and_undo(self):
        self.drag_vertex()
        self.check_editor()
        self.editor.press_keys("Control+z")
        self.task.polygons = self.task.undo_stack.pop()

    def delete_polygon(self):
        self.loaded_indices.discard(self.selected_index)
        super().delete_polygon()

    def leave_task(self):
        super().leave_task()
        self.editor.save_draft()

    def switch_task(self):
        super().switch_task()
        self.loaded_indices = set(self.task.polygons)

    def reload(self):
        super().reload()
        self.loaded_indices = set(self.task.polygons)

    def finish_task(self):
        self.check_editor()
