"""The official SAM 2 backend's pipeline, re-created on transformers. It runs in this process, without HTTP."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate
from transformers import Sam2Config, Sam2Model

from ml_backend.engines import create_engine
from ml_backend.engines.pytorch import has_bf16
from ml_backend.formats.images import read_image
from ml_backend.label_studio.converters.brush_rle import encode_brush_rle
from ml_backend.modeling.pretrained import PretrainedCheckpoint
from training.pseudo_labels.sam_predictor import FullImageSamPredictor

_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class ReferenceSam:
    def __init__(self, checkpoint: PretrainedCheckpoint, use_bf16: bool, random_weights: bool = False) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.dtype = torch.bfloat16 if use_bf16 else torch.float32
        torch.manual_seed(0)
        sam: Any = (
            Sam2Model(Sam2Config.from_json_file(checkpoint.download_file("config.json")))
            if random_weights
            else checkpoint.load_sam()
        )
        self.sam = sam.eval().to(self.device, self.dtype)

    @torch.inference_mode()
    def embed_image(self, path: Path) -> Any:
        pixels = torch.tensor(
            np.asarray(Image.open(path).convert("RGB").resize((1024, 1024), Image.Resampling.BILINEAR))
        )
        batch = ((pixels / 255 - _MEAN) / _STD).permute(2, 0, 1)[None]
        return self.sam.get_image_embeddings(batch.to(self.device, self.dtype))

    @torch.inference_mode()
    def predict_brush_rle(self, embedding: Any, point: tuple[float, float], size: tuple[int, int]) -> list[int]:
        """Return the best of three masks as brush RLE, for a click at `point` in pixels of an image of `size`."""
        points = (torch.tensor(point) * 1024 / torch.tensor(size)).to(self.device, self.dtype)[None, None, None]
        labels = torch.ones((1, 1, 1), dtype=torch.long, device=self.device)
        output = self.sam(image_embeddings=embedding, input_points=points, input_labels=labels, multimask_output=True)
        best_logits = output.pred_masks[0, 0, output.iou_scores.argmax()].float()
        return encode_brush_rle(
            (interpolate(best_logits[None, None], size[::-1], mode="bilinear")[0, 0] > 0).cpu().numpy()
        )


class OpenVinoReferenceSam(ReferenceSam):
    """Runs the encoder on fourclick's CPU engine, in that engine's floating-point precision."""

    def __init__(self, checkpoint: PretrainedCheckpoint) -> None:
        super().__init__(checkpoint, has_bf16(torch.device("cpu")))
        self._sam = FullImageSamPredictor(checkpoint, create_engine("cpu"))

    def embed_image(self, path: Path) -> Any:
        return [level.to(self.dtype) for level in self._sam.embed_image(read_image(path)).features]
