"""Requests whose prompts are regions on the canvas: the stock editor's, and those of the first editor script.

That script adds `context.fourclick`, with the current polygons, the selection and the ids of contour clicks.
"""

from collections.abc import Hashable
from dataclasses import replace

import shapely

from ml_backend.label_studio.converters.prompts import (
    ImageSize,
    RegionPrompt,
    get_stroke_type,
    parse_box,
    parse_strokes,
    validate_stroke_count,
)
from ml_backend.label_studio.converters.regions import (
    list_item_labels,
    make_region_id,
    region_to_shape,
    resolve_region_class,
)
from ml_backend.label_studio.interactive import region_identity
from ml_backend.label_studio.interactive.editor_state import EditorSnapshot, read_snapshot, wait_for_snapshot
from ml_backend.label_studio.interactive.objects import ObjectRequest, Target
from ml_backend.label_studio.interactive.prompt_grouping import group_clicks
from ml_backend.label_studio.interactive.response_history import ResponseHistory, ResponseRecord
from ml_backend.label_studio.interactive.schemas import EditorState
from ml_backend.label_studio.interactive.target_selection import MAX_DISTANCE_RATIO, is_near_bounds, select_target
from ml_backend.label_studio.labeling_config import ImageTag
from ml_backend.label_studio.schemas import Region, ResultItem, Task, parse_regions
from ml_backend.settings import Settings
from ml_backend.structures.prompts import (
    ClickType,
    defines_bounding_box,
    has_foreground_prompt,
    is_negative,
    prompt_to_geometry,
    validate_prompt_count,
)


def is_prompt_region(region: Region) -> bool:
    """Only a smart click has `is_positive`, and it loses that field when the task is loaded again."""
    return region.is_positive is not None if region.tool == "keypoint" else region.origin in (None, "manual")


class RegionClient:
    def __init__(
        self,
        settings: Settings,
        history: ResponseHistory,
        project_id: int | None,
        task: Task,
        image_tag: ImageTag,
        prompt_regions: list[Region],
        script_state: EditorState | None,
    ) -> None:
        self._settings, self._history, self._task = settings, history, task
        self._image_tag, self._item_index, self._script_state = image_tag, prompt_regions[-1].item_index, script_state
        self._regions = self._filter_by_image(prompt_regions)
        validate_prompt_count(sum(region.tool == "keypoint" for region in self._regions))
        image_url = image_tag.get_image_url(task.data, self._item_index)
        self._image_key: Hashable = (project_id, task.id, image_tag.name, self._item_index, hash(image_url))
        self._responses = history.get_responses(self._image_key)
        self._interaction_key = (self._image_key, self._regions[0].id)
        self._request_token = history.register_request(self._interaction_key)

    @property
    def image_region(self) -> Region:
        return self._regions[-1]

    def parse_objects(self, size: ImageSize) -> list[ObjectRequest]:
        controls = self._image_tag.smart_keypoint_controls
        has_extreme_control = len(controls) > (0 if self._settings.fourclick_lone_keypoint == "extreme" else 1)
        groups = group_clicks(
            [region for region in self._regions if region.tool == "keypoint"],
            controls[-1].name if has_extreme_control else None,
            self._script_state.contour if self._script_state else [],
            size,
        )
        # Manually drawn rectangles are sent too and are indistinguishable. The newest one is the prompt.
        boxes = [parse_box(region, size) for region in self._regions if region.tool == "rectangle"][-1:]
        strokes = self._parse_strokes([region for region in self._regions if region.tool == "brush"], size)
        groups[-1] = boxes + groups[-1] + strokes
        return [self._create_object(group) for group in groups if group]

    def select_targets(self, objects: list[ObjectRequest], size: ImageSize) -> list[ObjectRequest]:
        if self._script_state:
            snapshot = EditorSnapshot(self._script_state.result, is_current=True)
        else:
            snapshot = read_snapshot(self._task, self._regions)
        if not snapshot.is_current and self._may_correct_polygon(objects, snapshot, size):
            snapshot = wait_for_snapshot(self._settings, self._task, self._regions[-1], self._is_superseded) or snapshot
        return [self._complete_object(request, snapshot, size) for request in objects]

    def format_result(self, request: ObjectRequest, result_items: list[ResultItem]) -> list[ResultItem]:
        prompt_keys = frozenset(prompt.key for prompt in request.region_prompts)
        polygon = next(iter(parse_regions(result_items, "polygon")), None)
        self._history.add_response(self._image_key, ResponseRecord(request.interaction_id, prompt_keys, polygon))
        if request.target:
            result_items = region_identity.preserve_plain_identifier(result_items)
        elif polygon:
            result_items = region_identity.assign_plain_identifier(result_items)
        regions = {prompt.region.id: prompt.region for prompt in request.region_prompts}
        strokes = [region for region in regions.values() if region.tool == "brush" and region not in self._regions]
        return result_items + [item for stroke in strokes for item in region_identity.mark_for_deletion(stroke)]

    def _is_superseded(self) -> bool:
        return self._history.is_superseded(self._interaction_key, self._request_token)

    def _filter_by_image(self, regions: list[Region]) -> list[Region]:
        return [region for region in regions if region.is_on_image(self._image_tag.name, self._item_index)]

    def _parse_strokes(self, regions: list[Region], size: ImageSize) -> list[RegionPrompt]:
        validate_stroke_count(regions)
        return [
            stroke
            for region in regions
            for stroke in parse_strokes(region, get_stroke_type(region, self._image_tag) or ClickType.POSITIVE, size)
        ]

    def _create_object(self, prompts: list[RegionPrompt]) -> ObjectRequest:
        first_region = prompts[0].region
        interaction_id = first_region.id or first_region.value.model_dump_json()
        for region in reversed([prompt.region for prompt in prompts]):
            if label := self._get_class_label(region):
                return ObjectRequest(interaction_id, (*prompts,), label, self._image_tag.get_control(region.from_name))
        return ObjectRequest(interaction_id, (*prompts,), None, self._image_tag.get_control(first_region.from_name))

    def _get_class_label(self, region: Region) -> str | None:
        return self._get_selector_label(region) or (
            None if get_stroke_type(region, self._image_tag) else region.value.label
        )

    def _get_selector_label(self, region: Region) -> str | None:
        """Return the class that was active in the class selector. The editor adds it to an accepted polygon."""
        selector = self._image_tag.class_selector
        if selector is None:
            return None
        items = [item for item in region.result_items if item.get("from_name") == selector.name]
        return next(iter(list_item_labels(items, "labels")), None)

    def _list_candidates(self, snapshot: EditorSnapshot, size: ImageSize) -> list[Target]:
        """Return the polygons on the canvas or, unless `snapshot.is_current`, all that may be there."""
        if self._image_tag.outputs_brush_masks:
            return []
        regions = parse_regions(snapshot.result_items, "polygon")
        if not snapshot.is_current:
            result_sets = [*(self._task.predictions or []), *(self._task.annotations or [])]
            stored = [region for result_set in result_sets for region in parse_regions(result_set.result, "polygon")]
            suggested = [response.polygon for response in self._responses if response.polygon]
            regions = list({region.id: region for region in (*stored, *regions, *suggested)}.values())
        editable = (region for region in regions if region.id and region.value.closed and not region.readonly)
        targets = (Target(region, region_to_shape(region, size)) for region in self._filter_by_image(list(editable)))
        return [target for target in targets if not target.shape.is_empty]

    def _list_draft_strokes(
        self, request: ObjectRequest, snapshot: EditorSnapshot, size: ImageSize
    ) -> list[RegionPrompt]:
        """Return the prompt strokes of the draft. The stock editor sends no request for a stroke."""
        sent_ids = {region.id for region in self._regions}
        regions = self._filter_by_image(parse_regions(snapshot.result_items, "brush"))
        regions = [region for region in regions if get_stroke_type(region, self._image_tag)]
        strokes = self._parse_strokes([region for region in regions if region.id not in sent_ids], size)
        if snapshot.is_current:
            return strokes
        # A stale draft still has the strokes that were deleted when an earlier object was accepted.
        others = [response for response in self._responses if response.interaction_id != request.interaction_id]
        return [stroke for stroke in strokes if not any(stroke.key in response.prompt_keys for response in others)]

    def _may_correct_polygon(self, objects: list[ObjectRequest], snapshot: EditorSnapshot, size: ImageSize) -> bool:
        """Whether the response depends on a current snapshot. A new object needs none."""
        if self._image_tag.outputs_brush_masks:
            return False
        unbounded = [request for request in objects if not any(map(defines_bounding_box, request.prompts))]
        if not unbounded:
            return False
        if not has_foreground_prompt(objects[-1].prompts):
            return True
        candidates = self._list_candidates(snapshot, size)
        return any(
            is_near_bounds(target.shape, prompt_to_geometry(request.prompts[0]))
            for request in unbounded
            for target in candidates
            if target.region.id != make_region_id(request.interaction_id)
        )

    def _complete_object(self, request: ObjectRequest, snapshot: EditorSnapshot, size: ImageSize) -> ObjectRequest:
        """Add the pending box, the target and the draft's strokes, and sort the prompts by age."""
        # The snapshot lists regions in order of creation. A region that it lacks is newer than all in it.
        indices = {str(item.get("id")): index for index, item in enumerate(snapshot.result_items)}

        def get_age_index(prompt: RegionPrompt) -> int:
            return indices.get(str(prompt.region.id), len(snapshot.result_items))

        prompts, target = list(request.region_prompts), None
        strokes = self._list_draft_strokes(request, snapshot, size)
        if not any(map(defines_bounding_box, request.prompts)):
            prompts = sorted(prompts, key=get_age_index)
            if box := self._find_pending_box(prompts[0], snapshot, size):
                request = replace(request, interaction_id=box.key)
                prompts.insert(0, box)
            else:
                earlier_strokes = [stroke for stroke in strokes if get_age_index(stroke) < get_age_index(prompts[0])]
                target = self._select_target(request, prompts[0], earlier_strokes, snapshot, size)
        prompts += _filter_strokes_by_distance(strokes, prompts, target, size)
        if any(prompt.region.tool == "brush" for prompt in prompts):
            prompts.sort(key=get_age_index)
        return replace(request, region_prompts=tuple(prompts), target=target)

    def _find_pending_box(self, click: RegionPrompt, snapshot: EditorSnapshot, size: ImageSize) -> RegionPrompt | None:
        """Return the box prompt whose suggestion `click` refines. The editor never sends the two together."""
        if not snapshot.is_current:
            return None
        used_keys = {key for response in self._responses for key in response.prompt_keys}
        rectangles = self._filter_by_image(parse_regions(snapshot.result_items, "rectangle"))
        boxes = [parse_box(region, size) for region in rectangles if region.id in used_keys][-1:]
        geometry = prompt_to_geometry(click.prompt)
        return next((box for box in boxes if is_near_bounds(prompt_to_geometry(box.prompt), geometry)), None)

    def _select_target(
        self,
        request: ObjectRequest,
        first_prompt: RegionPrompt,
        earlier_strokes: list[RegionPrompt],
        snapshot: EditorSnapshot,
        size: ImageSize,
    ) -> Target | None:
        """Select by the oldest prompts only, so that the target is the same in each request of an interaction."""
        own_id = make_region_id(request.interaction_id)
        candidates = [target for target in self._list_candidates(snapshot, size) if target.region.id != own_id]
        geometry = prompt_to_geometry(first_prompt.prompt)
        selected_id = self._script_state.selected if self._script_state else None
        matches = [
            target
            for target in candidates
            if target.region.id == selected_id and is_near_bounds(target.shape, geometry, 2 * MAX_DISTANCE_RATIO)
        ]
        # A stroke takes precedence over the click that only triggers its request.
        for prompt in (*earlier_strokes, first_prompt):
            target = select_target(candidates, prompt.prompt, request.label)
            if target and is_near_bounds(target.shape, geometry):
                matches.append(target)
        if not matches:
            return None
        return replace(matches[0], rejection_reason=self._find_rejection_reason(request, matches[0].region, snapshot))

    def _find_rejection_reason(self, request: ObjectRequest, polygon: Region, snapshot: EditorSnapshot) -> str | None:
        if not snapshot.is_current:
            return "its current shape is unknown, because no draft with this click could be read from Label Studio"
        newest_region = request.region_prompts[-1].region
        if self._image_tag.class_selector and request.label and newest_region.type != "keypointlabels":
            active_class = self._image_tag.resolve_class(request.label_control, request.label)
            if active_class != resolve_region_class(polygon, self._image_tag.class_aliases):
                return f"the editor would give it the active class {active_class!r} as a second class"
        if region_identity.has_plain_identifier(polygon):
            return None
        result_sets = [*(self._task.drafts or []), *(self._task.annotations or [])] if self._script_state else []
        stored_items = [item for result_set in result_sets for item in result_set.result]
        if region_identity.has_relation(polygon, snapshot.result_items + stored_items):
            return "it is part of a relation, which would crash the editor"
        state = self._script_state
        # The script clears the selection for a stroke and for a contour click.
        if state and (state.selected != polygon.id or newest_region.tool == "brush" or state.contour):
            return None
        if region_identity.may_be_selected(polygon, newest_region):
            return "it may be selected, which would crash the editor. Delete the click, press U and click again"
        return None


def _filter_strokes_by_distance(
    strokes: list[RegionPrompt], prompts: list[RegionPrompt], target: Target | None, size: ImageSize
) -> list[RegionPrompt]:
    """Drop the strokes that were painted for other objects."""
    foreground = [prompt_to_geometry(prompt.prompt) for prompt in prompts if not is_negative(prompt.prompt)]
    if not strokes or not (target or foreground):
        return strokes
    shape = target.shape if target else shapely.union_all(foreground)
    if target is None and not any(defines_bounding_box(prompt.prompt) for prompt in prompts):
        shape = shape.buffer(MAX_DISTANCE_RATIO / 2 * max(size))  # clicks alone do not bound the object
    return [stroke for stroke in strokes if is_near_bounds(shape, prompt_to_geometry(stroke.prompt))]
