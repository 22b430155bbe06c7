"""The editor script's search for similar objects: from its shapes to a query, and from polygons to result items."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple

from shapely import Geometry

from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.label_studio.converters.prompts import ImageSize
from ml_backend.label_studio.converters.regions import (
    Provenance,
    create_result_items,
    make_region_id,
    region_to_shape,
    serialize_prediction,
)
from ml_backend.label_studio.interactive.schemas import ScriptSearch
from ml_backend.label_studio.labeling_config import ImageTag
from ml_backend.label_studio.schemas import ResultItem
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.similar.finder import MIN_SCORE, SimilarObjectFinder
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import PolygonPrediction
from ml_backend.utils.progress import ProgressCallback

_MAX_PAUSE_SECONDS = 1
"""Each step of a search waits this long for clicks, so that a steady stream of clicks cannot starve it."""


def find_similar_regions(
    finder: SimilarObjectFinder,
    pipeline: SegmentationPipeline,
    options: PolygonOptions,
    image_tag: ImageTag,
    image: InputImage,
    search: ScriptSearch,
    report_progress: ProgressCallback,
    should_stop: Callable[[], bool],
) -> list[ResultItem]:
    """Return the result items of all candidates down to MIN_SCORE, by descending score."""

    def yield_to_clicks() -> bool:
        pipeline.idle_executor.wait_for_foreground(_MAX_PAUSE_SECONDS)
        return should_stop()

    label = image_tag.resolve_class(None, search.label)
    shapes: dict[str, list[Geometry]] = defaultdict(list)
    for region in search.shapes:
        shapes[region.role].append(region_to_shape(region, image.size))
    query = SimilarQuery(shapes["example"], shapes["negative"], shapes["rejected"], shapes["existing"], label)
    predictions = finder.find(pipeline, image, query, options, MIN_SCORE, report_progress, yield_to_clicks)
    return serialize_similar_objects(predictions, search, image_tag, image.size, pipeline.model.version)


def serialize_similar_objects(
    predictions: list[PolygonPrediction], search: ScriptSearch, image_tag: ImageTag, size: ImageSize, model_version: str
) -> list[ResultItem]:
    """Each region has 0 clicks, like a pre-annotation, so that the segmenter does not train on it unless edited."""
    label = image_tag.resolve_class(None, search.label)
    result_items = []
    for index, prediction in enumerate(predictions):
        region_id = make_region_id(f"{search.id} {index}")
        crop = astuple(prediction.crop) if prediction.crop else None
        result_items += serialize_prediction(
            create_result_items(region_id, image_tag, label, search.shapes[0].item_index),
            prediction,
            size,
            Provenance(model=model_version, clicks=0, crop=crop),
            as_brush_mask=False,
            part_id_prefix=region_id,
        )
    return result_items
