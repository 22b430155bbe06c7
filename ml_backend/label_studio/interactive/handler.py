"""Handle one interactive request: parse it, select the target region, predict and serialize."""

import logging
from dataclasses import astuple, dataclass, field, replace
from functools import partial

from ml_backend.errors import InputError
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.label_studio.client.image_loader import ImageLoader
from ml_backend.label_studio.converters.regions import (
    Provenance,
    create_result_items,
    get_provenance,
    is_unedited,
    make_region_id,
    serialize_prediction,
    to_existing_polygon,
)
from ml_backend.label_studio.interactive.objects import EditorClient, ObjectRequest
from ml_backend.label_studio.interactive.region_client import RegionClient, is_prompt_region
from ml_backend.label_studio.interactive.response_history import ResponseHistory
from ml_backend.label_studio.interactive.schemas import InteractiveContext, ScriptSearch
from ml_backend.label_studio.interactive.script_client import ScriptClient
from ml_backend.label_studio.interactive.search_prefetch import SearchPrefetcher
from ml_backend.label_studio.interactive.search_runner import SearchRunner
from ml_backend.label_studio.interactive.similar_objects import find_similar_regions
from ml_backend.label_studio.interactive.target_selection import is_separate_object
from ml_backend.label_studio.labeling_config import ImageTag
from ml_backend.label_studio.schemas import Region, ResultItem, Task, parse_regions
from ml_backend.polygons.postprocess import MASK_OUTPUT_OPTIONS, PolygonOptions
from ml_backend.preannotation.similar.finder import DEFAULT_THRESHOLD, SimilarObjectFinder
from ml_backend.settings import Settings
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import PolygonPrediction
from ml_backend.structures.prompts import Click, ClickType, defines_bounding_box, is_negative

logger = logging.getLogger(__name__)


class SearchServices:
    """The state of one server's searches for similar objects."""

    def __init__(self, finder: SimilarObjectFinder) -> None:
        self.finder = finder
        self.prefetcher = SearchPrefetcher(finder)
        self.runner = SearchRunner()


@dataclass(frozen=True)
class HandlerDependencies:
    settings: Settings
    pipeline: SegmentationPipeline
    image_loader: ImageLoader
    response_history: ResponseHistory
    search_services: SearchServices


@dataclass(frozen=True)
class InteractiveResponse:
    result: list[ResultItem] | None
    """With Auto-Accept on, the stock editor keeps its clicks for None, and deletes them for any list."""
    score: float | None = None
    search_state: dict[str, float] = field(default_factory=dict)
    """For a search, its `progress` from 0 to 1, and the `threshold` below which a candidate is initially hidden."""


class CorrectionRejectedError(InputError):
    """The prompts define no new object, and no polygon can be corrected safely."""


def handle_interactive_request(
    dependencies: HandlerDependencies,
    image_tags: dict[str, ImageTag],
    project_id: int | None,
    task: Task,
    context: InteractiveContext,
) -> InteractiveResponse:
    if context.fourclick and context.fourclick.search:
        return _poll_search(dependencies, image_tags, project_id, task, context.fourclick.search)
    if context.fourclick and context.fourclick.cancelled_search_id:
        dependencies.search_services.runner.cancel_search((project_id, task.id, context.fourclick.cancelled_search_id))
        return InteractiveResponse(None)
    client = _create_client(dependencies, image_tags, project_id, task, context)
    if client is None:
        return InteractiveResponse(None if context.result else [])
    pipeline, item_index = dependencies.pipeline, client.image_region.item_index
    image_tag = _get_image_tag(image_tags, client.image_region)
    # The image is loaded at the first click, so that the fourth does not wait for it.
    image = _load_image(dependencies.image_loader, task, image_tag, client.image_region)
    objects = client.parse_objects(image.size)
    if not objects:
        return InteractiveResponse(None)

    can_search = isinstance(client, ScriptClient) and not image_tag.outputs_brush_masks
    search_prefetcher = dependencies.search_services.prefetcher
    extreme_clicks = tuple(prompt for prompt in objects[-1].prompts if _has_click_type(prompt, ClickType.EXTREME))
    if 0 < len(extreme_clicks) < 4:
        if len(extreme_clicks) == 3:
            pipeline.prefetch_crops(image, extreme_clicks)
        elif can_search:
            search_prefetcher.prefetch(pipeline, project_id, image, examples=())
        return InteractiveResponse(None)

    options = MASK_OUTPUT_OPTIONS if image_tag.outputs_brush_masks else dependencies.settings.polygon_options
    result_items: list[ResultItem] = []
    score = None
    for request in client.select_targets(objects, image.size):
        try:
            request, prediction = _predict_object(pipeline, image, options, request)
        except CorrectionRejectedError as error:
            if context.fourclick is not None and len(objects) == 1:
                raise  # an editor script shows the message
            logger.warning("Task %s: %s", task.id, error)
            continue
        if not prediction.shape.is_empty:
            items = _serialize_object(request, prediction, pipeline.model.version, image_tag, item_index, image)
            result_items += client.format_result(request, items)
            score = round(prediction.score, 4)
            if can_search:
                search_prefetcher.prefetch(pipeline, project_id, image, examples=(prediction.shape,))
    return InteractiveResponse(result_items, score)


def _poll_search(
    dependencies: HandlerDependencies,
    image_tags: dict[str, ImageTag],
    project_id: int | None,
    task: Task,
    search: ScriptSearch,
) -> InteractiveResponse:
    services, options = dependencies.search_services, dependencies.settings.polygon_options
    image_tag = _get_image_tag(image_tags, search.shapes[0])
    if image_tag.outputs_brush_masks:
        raise InputError("A search for similar objects needs a Polygon or PolygonLabels tag in the labeling config.")
    image = _load_image(dependencies.image_loader, task, image_tag, search.shapes[0])
    services.prefetcher.renew_budget(project_id)
    function = partial(find_similar_regions, services.finder, dependencies.pipeline, options, image_tag, image, search)
    result_items, progress = services.runner.poll_search((project_id, task.id, search.id), function)
    return InteractiveResponse(result_items, search_state={"progress": progress, "threshold": DEFAULT_THRESHOLD})


def _create_client(
    dependencies: HandlerDependencies,
    image_tags: dict[str, ImageTag],
    project_id: int | None,
    task: Task,
    context: InteractiveContext,
) -> EditorClient | None:
    """Return None if `context` has no prompt."""
    if context.fourclick and context.fourclick.interaction:
        return ScriptClient(context.fourclick.interaction)
    regions = list(filter(is_prompt_region, parse_regions(context.result, "keypoint", "rectangle", "brush")))
    if not regions:
        return None
    image_tag, history = _get_image_tag(image_tags, regions[-1]), dependencies.response_history
    return RegionClient(dependencies.settings, history, project_id, task, image_tag, regions, context.fourclick)


def _get_image_tag(image_tags: dict[str, ImageTag], region: Region) -> ImageTag:
    if region.to_name not in image_tags:
        raise InputError(f"The labeling config has no Image tag named {region.to_name!r}.")
    return image_tags[region.to_name]


def _load_image(image_loader: ImageLoader, task: Task, image_tag: ImageTag, region: Region) -> InputImage:
    image = image_loader.load_image(image_tag.get_image_url(task.data, region.item_index), task.id)
    displayed_size = (region.original_width, region.original_height)
    if displayed_size != image.size and displayed_size == image.size[::-1]:
        raise InputError(
            f"The browser shows this image as {region.original_width} x {region.original_height}, but its EXIF "
            f"orientation gives {image.size[0]} x {image.size[1]}. Save it upright."
        )
    return image


def _has_click_type(prompt: object, click_type: ClickType) -> bool:
    return isinstance(prompt, Click) and prompt.click_type == click_type


def _predict_object(
    pipeline: SegmentationPipeline, image: InputImage, options: PolygonOptions, request: ObjectRequest
) -> tuple[ObjectRequest, PolygonPrediction]:
    """Run the model. The returned request has no target if its tentative target belongs to another object."""
    prompts, target = request.prompts, request.target
    if target and target.is_tentative and not is_negative(prompts[0]):
        standalone = pipeline.segment(image, prompts[:1], options)
        if is_separate_object(target.shape, prompts[0], standalone.shape):
            target = None
    if target and target.rejection_reason:
        raise CorrectionRejectedError(f"The polygon was not corrected: {target.rejection_reason}.")
    if not target and all(is_negative(prompt) or _has_click_type(prompt, ClickType.CONTOUR) for prompt in prompts):
        raise CorrectionRejectedError(
            "A negative prompt must touch exactly one polygon, and a contour click must be near one polygon's "
            "boundary. Select the polygon first."
        )
    existing_polygon = to_existing_polygon(target.region, image.size) if target else None
    return replace(request, target=target), pipeline.segment(image, prompts, options, existing_polygon)


def _serialize_object(
    request: ObjectRequest,
    prediction: PolygonPrediction,
    model_version: str,
    image_tag: ImageTag,
    item_index: int | None,
    image: InputImage,
) -> list[ResultItem]:
    region_id = make_region_id(request.interaction_id)
    prompt_count = len({prompt.key for prompt in request.region_prompts})
    provenance = Provenance(
        model=model_version, clicks=prompt_count, crop=astuple(prediction.crop) if prediction.crop else None
    )
    if request.target:
        result_items = request.target.region.result_items
        provenance.corrections, provenance.hand_edited = prompt_count, not is_unedited(request.target.region)
        if previous := get_provenance(request.target.region):
            provenance.clicks += previous.clicks
            provenance.corrections += previous.corrections
            provenance.label = previous.label
    else:
        label = image_tag.resolve_class(request.label_control, request.label)
        result_items = create_result_items(region_id, image_tag, label, item_index)
        provenance.corrections = prompt_count - max(1, sum(map(defines_bounding_box, request.prompts)))
    as_brush_mask = image_tag.outputs_brush_masks
    return serialize_prediction(result_items, prediction, image.size, provenance, as_brush_mask, region_id)
