"""Pretrained detector for the 80 COCO classes: DETR with a ResNet-50 backbone (Apache-2.0)."""

import logging
from collections.abc import Collection
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from ml_backend.engines.base import Engine, InferenceFunction
from ml_backend.modeling.pretrained import PretrainedCheckpoint
from ml_backend.structures.boxes import Box, box_non_max_merge
from ml_backend.structures.predictions import MIN_DETECTION_SCORE, Detection

log = logging.getLogger(__name__)
DETR_CHECKPOINT = PretrainedCheckpoint(
    "facebook/detr-resnet-50",
    "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
)
COCO_SCORE_THRESHOLD = 0.65
# Ordered by COCO category id, from 1. Unused ids are empty. Listed here so that class matching needs no download.
_CATEGORY_NAMES = """person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,
parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,handbag,tie,suitcase,
frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,,
wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,
potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,
refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"""
COCO_CLASS_IDS = {name.strip(): class_id for class_id, name in enumerate(_CATEGORY_NAMES.split(","), 1) if name.strip()}
# The input size that the checkpoint was trained with, in pixels.
_SHORT_SIDE = 800
_MAX_LONG_SIDE = 1333
_BACKBONE_STRIDE = 32
_NMS_IOU_THRESHOLD = 0.7


class CocoDetector:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @cached_property
    def network(self) -> InferenceFunction:
        from ml_backend.engines.pytorch import TorchEngine

        def build_network() -> Any:
            from ml_backend.modeling.detection.detr import Detr

            return Detr(DETR_CHECKPOINT.get_verified_directory())

        log.info("Loading the pretrained detector (a 170 MB download on first use).")
        # Always PyTorch: OpenVINO would need a separate conversion for each input shape.
        return TorchEngine.from_engine(self._engine).compile(f"detr {DETR_CHECKPOINT.sha256}", build_network, ())

    def detect(self, pixels: np.ndarray, class_names: Collection[str]) -> list[Detection]:
        """Detect the objects whose most probable class is in `class_names`.

        Args:
            pixels: uint8 RGB image of shape (H, W, 3).
            class_names: Keys of COCO_CLASS_IDS.

        Returns:
            Detections with boxes in image pixels, by descending score.
        """
        image_size = np.array(pixels.shape[1::-1])
        scale = min(_SHORT_SIDE / image_size.min(), _MAX_LONG_SIDE / image_size.max())
        input_size = np.maximum(_BACKBONE_STRIDE, np.rint(image_size * scale)).astype(int).tolist()
        resized = cv2.resize(pixels, input_size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
        probabilities, normalized_boxes = (output[0] for output in self.network(resized[None]))

        names_by_id = {COCO_CLASS_IDS[name]: name for name in class_names}
        class_ids, scores = probabilities.argmax(1), probabilities.max(1)
        boxes = normalized_boxes.clip(0, 1) * np.tile(image_size, 2)
        has_area = (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)
        keep = np.isin(class_ids, list(names_by_id)) & (scores > MIN_DETECTION_SCORE) & has_area
        class_ids, scores, boxes = class_ids[keep], scores[keep], boxes[keep]
        return [
            Detection(Box(*box.tolist()), names_by_id[class_ids[index]], float(scores[index]))
            for index, box in zip(*box_non_max_merge(boxes, scores, _NMS_IOU_THRESHOLD), strict=True)
        ]
