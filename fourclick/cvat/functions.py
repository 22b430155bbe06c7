"""Auto-annotation functions for `cvat-sdk`. They run the model in the caller's process."""

from dataclasses import replace
from typing import Any

from PIL import Image

from fourclick.model_selection import select_classes, select_model
from ml_backend.cvat.converters import InteractorMode, predict_from_points, to_cvat_rle
from ml_backend.errors import InputError
from ml_backend.formats.images import to_rgb
from ml_backend.inference.pipeline import load_pipeline
from ml_backend.polygons.single_ring import to_flat_rings
from ml_backend.preannotation.detector_router import DetectorRouter
from ml_backend.preannotation.instances import predict_instances
from ml_backend.settings import read_settings
from ml_backend.structures.image import InputImage

try:
    import cvat_sdk.auto_annotation as cvat
    from cvat_sdk import models
except ImportError:
    raise InputError("cvat-sdk is not installed. Install fourclick with the `cvat` extra.") from None


def _to_input_image(frame: Image.Image) -> InputImage:
    """CVAT has already applied the frame's EXIF orientation."""
    return InputImage.from_pixels(to_rgb(frame))


class DetectionFunction:
    """Predicts one polygon per object. The parameter names are the keys of `cvat-cli -p`."""

    def __init__(self, model: str | None = None, project: int | None = None, classes: str | None = None) -> None:
        settings = read_settings()
        model_bundle = select_model(settings, model, project)
        self._classes = select_classes(model_bundle, classes)
        self._detector_router = DetectorRouter(load_pipeline(settings, model_bundle.directory))
        self._polygon_options = replace(settings.polygon_options, single_ring=True)
        self._label_ids = {name: label_id for label_id, name in enumerate(self._classes)}
        self.spec = cvat.DetectionFunctionSpec(
            labels=[cvat.label_spec(name, label_id, type="polygon") for name, label_id in self._label_ids.items()]
        )

    def detect(self, context: Any, image: Image.Image) -> list[Any]:
        prediction = predict_instances(
            self._detector_router, _to_input_image(image), self._classes, context.conf_threshold, self._polygon_options
        )
        return [
            cvat.polygon(self._label_ids[instance.label], to_flat_rings(instance.polygon.shape)[0])
            for instance in prediction.instances
        ]


class InteractionFunction:
    """Predicts one mask from an annotator's prompts. `model` and `project` are keys of `cvat-cli -p`."""

    def __init__(self, mode: InteractorMode, model: str | None = None, project: int | None = None) -> None:
        settings = read_settings()
        self._mode = mode
        self._pipeline = load_pipeline(settings, select_model(settings, model, project).directory)
        self.spec = cvat.InteractionFunctionSpec(
            min_pos_points=4 if mode == "extreme" else 1,
            min_neg_points=0,
            min_bounding_boxes=None if mode == "extreme" else 0,
        )

    def preprocess_image(self, context: Any, image: Image.Image) -> InputImage:
        return _to_input_image(image)

    def detect(self, context: Any, image: InputImage, prompts: Any) -> list[Any]:
        prediction = predict_from_points(
            self._pipeline, image, self._mode, prompts.pos_points, prompts.neg_points, prompts.bounding_box
        )
        confidence = models.AttributeValRequest(
            spec_id=int(cvat.InteractionResultAttributes.CONFIDENCE), value=f"{prediction.score:.4f}"
        )
        rle = to_cvat_rle(prediction.shape)
        return [cvat.InteractionResultShape(type="mask", points=rle, attributes=[confidence])] if rle else []
