"""A simulated annotator who finishes one class of an image with the search for similar objects."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from pycocotools import mask as coco_mask
from shapely import Geometry

from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.rasterize import shape_to_rle
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.structures.predictions import PolygonPrediction
from training.datasets.structures import Instance
from training.evaluation.box_metrics import MANUAL_CLICK_COUNT, match_greedily

MAX_SEARCH_COUNT = 4


@dataclass
class AnnotationLog:
    click_count: int = 0
    """Four for each object that was drawn, and one for each suggestion that was removed."""
    key_count: int = 0
    """One for each search, and one for each acceptance of its suggestions."""
    accepted: list[tuple[PolygonPrediction, Instance]] = field(default_factory=list)


def match_polygons(polygons: list[PolygonPrediction], instances: list[Instance]) -> np.ndarray:
    """Return for each polygon, best first, its index in the non-empty `instances` at mask IoU 0.5, or -1."""
    height, width = instances[0].rle["size"]
    rles = [shape_to_rle(polygon.shape, width, height) for polygon in polygons]
    ious = coco_mask.iou(rles, [instance.rle for instance in instances], [0] * len(instances))
    return match_greedily(np.reshape(ious, (len(polygons), len(instances))))


def simulate_annotator(
    find_similar: Callable[[SimilarQuery], list[PolygonPrediction]], instances: list[Instance]
) -> AnnotationLog:
    """Draw the next missing object, search, remove the wrong suggestions and accept the rest, in rounds.

    After MAX_SEARCH_COUNT rounds, the remaining objects are drawn. A drawn object gets its ground-truth shape.
    """
    log, missing = AnnotationLog(), list(instances)
    examples: list[Geometry] = []
    rejected: list[Geometry] = []
    for _ in range(MAX_SEARCH_COUNT):
        if len(missing) < 2:
            break
        examples.append(mask_to_polygons(missing.pop(0).decode_mask()))
        suggestions = find_similar(SimilarQuery(list(examples), rejected=list(rejected)))
        matches = match_polygons(suggestions, missing)
        for suggestion, index in zip(suggestions, matches, strict=True):
            (rejected if index < 0 else examples).append(suggestion.shape)
            if index >= 0:
                log.accepted.append((suggestion, missing[index]))
        missing = [instance for index, instance in enumerate(missing) if index not in matches]
        log.key_count += 1 + bool((matches >= 0).any())
    log.click_count = MANUAL_CLICK_COUNT * (len(instances) - len(log.accepted)) + len(rejected)
    return log
