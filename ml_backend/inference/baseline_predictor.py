"""Inference with a baseline model. A new polygon is the network's own output: prompt constraints are not enforced."""

import numpy as np
import shapely
from shapely import Geometry

from ml_backend.engines.base import Engine
from ml_backend.engines.pytorch import TorchEngine
from ml_backend.errors import InputError
from ml_backend.modeling.baselines.base import get_network_class
from ml_backend.modeling.baselines.config import BaselineConfig, BaselineInput
from ml_backend.polygons.postprocess import PolygonOptions, postprocess_polygon
from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.predictions import ExistingPolygon, PolygonPrediction
from ml_backend.structures.prompts import Click, ClickType, PromptSequence, compute_prompt_box, defines_bounding_box


class BaselinePredictor:
    def __init__(self, config: BaselineConfig, state_dict: dict[str, np.ndarray], engine: Engine) -> None:
        self.config = config
        self.engine = TorchEngine.from_engine(engine)
        self.network = get_network_class(config.arch)(config).eval()
        self.network.load_arrays(state_dict)
        with self.engine.inference_context():
            self.network.to(self.engine.device)

    def predict(
        self,
        image: InputImage,
        prompts: PromptSequence,
        options: PolygonOptions,
        existing_polygon: ExistingPolygon | None,
    ) -> PolygonPrediction:
        """If no prompt defines a box, the extreme points of `existing_polygon` are used as extreme clicks."""
        network_prompts = prompts
        if existing_polygon:
            if not self.config.correction_types:
                raise InputError(f"This {self.config.arch} model takes no corrections.")
            if not any(map(defines_bounding_box, prompts)):
                network_prompts = _compute_extreme_clicks(existing_polygon.shape) + prompts
        sample = self.build_input(image, network_prompts)
        with self.engine.inference_context():
            contours, score = self.network.predict_shape(sample)
        constraints, existing_shape = (prompts, existing_polygon.shape) if existing_polygon else ((), None)
        shape = postprocess_polygon(contours, image.size, constraints, options, existing_shape)
        return PolygonPrediction(shape, score, sample.crop)

    def build_input(self, image: InputImage, prompts: PromptSequence) -> BaselineInput:
        self.config.validate_prompts(prompts)
        crop = self.config.select_crop(compute_prompt_box(prompts), *image.size)
        return BaselineInput(self.config, self.config.extract_pixels(image.pixels, crop), crop, prompts)

    def predict_in_shared_crop(
        self, image: InputImage, box: Box, crop: CropRegion, options: PolygonOptions
    ) -> PolygonPrediction:
        """`crop` is ignored, since baseline models have no embedding to share."""
        return self.predict(image, (box,), options, None)

    def prefetch_image(self, image: InputImage) -> None:
        """Nothing can be precomputed, since the network input depends on the prompts."""

    def prefetch_crops(self, image: InputImage, clicks: PromptSequence) -> tuple[()]:
        return ()

    def warm_up(self, image: InputImage, box: Box) -> None:
        self.predict(image, _compute_extreme_clicks(box.to_polygon()), PolygonOptions(), None)


def _compute_extreme_clicks(shape: Geometry) -> PromptSequence:
    points = shapely.get_coordinates(shape)
    return tuple(Click(ClickType.EXTREME, *points[index].tolist()) for index in (*points.argmin(0), *points.argmax(0)))
