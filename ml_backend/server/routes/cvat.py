"""Routes that CVAT's Nuclio functions call. `?project=ID` selects the active version of a Label Studio project."""

import base64
import hashlib
import json
from typing import Annotated, Any

from flask import Blueprint, Response, g, jsonify, request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ml_backend.cvat.converters import (
    InteractorMode,
    find_similar_from_points,
    predict_from_points,
    serialize_mask_rows,
    to_cvat_rle,
)
from ml_backend.errors import InputError
from ml_backend.formats.images import decode_input_image
from ml_backend.inference.pipeline import SegmentationPipeline
from ml_backend.polygons.single_ring import to_flat_rings
from ml_backend.preannotation.detector_router import DetectorRouter, get_default_classes
from ml_backend.preannotation.instances import predict_instances
from ml_backend.server.context import AppContext
from ml_backend.server.request_parsing import parse_request_body
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import PolygonPrediction
from ml_backend.utils.cache import SizeBoundedCache

_MAX_LOADED_DETECTORS = 2
_MAX_AUTO_MASK_PIXELS = 4096 * 2160  # A full-image mask takes 2 bytes of JSON per pixel.
_MAX_PROJECT_ID = 10**18
_Point = tuple[float, float]
_PointList = Annotated[list[_Point], Field(fail_fast=True), BeforeValidator(lambda points: points or [])]


class _FrameRequest(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    image: bytes
    """A base64-encoded image file."""


class _InteractorRequest(_FrameRequest):
    pos_points: _PointList = []
    neg_points: _PointList = []
    obj_bbox: Annotated[tuple[_Point, _Point] | None, BeforeValidator(lambda box: box or None)] = None


class _SimilarRequest(_FrameRequest):
    pos_points: _PointList = []
    neg_points: _PointList = []
    obj_bbox: _PointList = []


class _DetectorRequest(_FrameRequest):
    threshold: float | None = Field(None, ge=0, le=1)
    classes: dict[str, Annotated[list[str], Field(fail_fast=True)]] | None = None
    """Maps each class to its aliases. The generated Nuclio function adds this key to CVAT's request."""


class CvatRoutes:
    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._detector_routers = SizeBoundedCache[DetectorRouter](_MAX_LOADED_DETECTORS, lambda _: 1)
        self.blueprint = Blueprint("cvat", __name__)
        for mode in ("extreme", "points"):
            self.blueprint.post(f"/cvat/{mode}", endpoint=mode, defaults={"mode": mode})(self.handle_interaction)
        self.blueprint.post("/cvat/similar", endpoint="similar")(self.handle_similar_search)
        self.blueprint.post("/cvat/detect", endpoint="detect")(self.handle_detection)

    def handle_interaction(self, mode: InteractorMode) -> Response:
        body = parse_request_body(_InteractorRequest)
        pipeline = self._get_pipeline()
        image = self._load_image(body.image)
        prediction = predict_from_points(pipeline, image, mode, body.pos_points, body.neg_points, body.obj_bbox)
        reply_format = self._context.settings.fourclick_cvat_reply
        if reply_format == "shapes" or (reply_format == "auto" and image.full_crop.area > _MAX_AUTO_MASK_PIXELS):
            return jsonify(shapes=_to_cvat_shapes([prediction]))
        chunks = [b'{"mask":', serialize_mask_rows(prediction.shape, image.size)]
        if reply_format == "auto":
            chunks += [b',"shapes":', json.dumps(_to_cvat_shapes([prediction])).encode()]
        return Response([*chunks, b"}"], mimetype="application/json")

    def handle_similar_search(self) -> Response:
        body = parse_request_body(_SimilarRequest)
        pipeline, image = self._get_pipeline(), self._load_image(body.image)
        predictions = find_similar_from_points(
            self._context.similar_finder, pipeline, image, body.pos_points, body.neg_points, body.obj_bbox
        )
        return jsonify(shapes=_to_cvat_shapes(predictions))

    def handle_detection(self) -> list[dict[str, Any]]:
        body = parse_request_body(_DetectorRequest)
        pipeline = self._get_pipeline()
        router = self._detector_routers.get_or_compute(pipeline.model.version, lambda: DetectorRouter(pipeline))
        classes = body.classes or get_default_classes(pipeline.model)
        polygon_options = self._context.settings.polygon_options
        prediction = predict_instances(router, self._load_image(body.image), classes, body.threshold, polygon_options)
        shapes = []
        for group_id, instance in enumerate(prediction.instances, 1):
            rings = to_flat_rings(instance.polygon.shape)
            attributes: dict[str, Any] = {
                "label": instance.label,
                "type": "polygon",
                "confidence": f"{instance.score:.4f}",
            }
            if len(rings) > 1:
                attributes["group_id"] = group_id
            shapes += [attributes | {"points": ring} for ring in rings]
        return shapes

    def _get_pipeline(self) -> SegmentationPipeline:
        g.project_id = project_id = request.args.get("project", type=int)
        if "project" in request.args and (
            project_id is None or abs(project_id) > _MAX_PROJECT_ID or not self._context.get_project(project_id).exists
        ):
            raise InputError("The `project` parameter is not the id of a known project. See `fourclick models list`.")
        return self._context.model_registry.get_pipeline(project_id)

    def _load_image(self, encoded_image: bytes) -> InputImage:
        cache_key = hashlib.sha256(encoded_image).digest()
        return self._context.image_cache.get_or_compute(cache_key, lambda: self._decode_image(encoded_image))

    def _decode_image(self, encoded_image: bytes) -> InputImage:
        try:
            content = base64.b64decode(encoded_image.translate(None, b"\r\n"), validate=True)
        except ValueError as error:
            raise InputError(f"`image` is not valid base64: {error}.") from None
        return decode_input_image(content, self._context.settings.fourclick_max_pixels)


def _to_cvat_shapes(predictions: list[PolygonPrediction]) -> list[dict[str, Any]]:
    """Return an interactor's mask, with its confidence attribute, for each prediction that covers a pixel."""
    return [
        {"type": "mask", "points": rle, "attributes": [{"spec_id": 0, "value": f"{prediction.score:.4f}"}]}
        for prediction in predictions
        if (rle := to_cvat_rle(prediction.shape))
    ]
