"""IoU from one inside click on an object in a large image, beside the same click in a crop around the object.

python -m benchmarks.accuracy.large_images DATASET [--limit N]
"""

from dataclasses import replace
from itertools import cycle, product
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import shapely
import typer

from benchmarks.support.tables import print_table
from ml_backend.formats.images import read_image
from ml_backend.inference.pipeline import SegmentationPipeline, load_pipeline
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.settings import read_settings
from ml_backend.structures.boxes import Box
from ml_backend.structures.crop import CropRegion
from ml_backend.structures.image import InputImage
from ml_backend.structures.prompts import Click, ClickType
from training.datasets import read_dataset
from training.evaluation.evaluator import EvaluationSample, select_samples

TILE_SIZE = 300
# (width, height), and whether the background is a mosaic of images. Otherwise it is one enlarged image.
SCENES = {
    "20,000 x 300 mosaic": ((20_000, TILE_SIZE), True),
    "48 MP mosaic": ((8000, 6000), True),
    "48 MP, one enlarged image": ((8000, 6000), False),
}


def main(dataset: Path, limit: int = 40) -> None:
    records, pipeline, rows = read_dataset(dataset).images, load_pipeline(read_settings(), None), []
    samples = select_samples(records, limit, 100)
    tiles = [cv2.resize(read_image(record.path), (TILE_SIZE, TILE_SIZE)) for record in records[:100]]
    for title, ((width, height), is_mosaic) in SCENES.items():
        background = cv2.resize(tiles[0], (width, height))
        if is_mosaic:
            corners = product(range(0, height, TILE_SIZE), range(0, width, TILE_SIZE))
            for (top, left), tile in zip(corners, cycle(tiles)):
                background[top : top + TILE_SIZE, left : left + TILE_SIZE] = tile[:, : width - left]
        ious = [_score_click(pipeline, background.copy(), sample, is_mosaic) for sample in samples]
        rows.append([title, *(f"{100 * iou:.1f}" for iou in np.mean(ious, 0))])
    print_table("IoU from one inside click|fourclick|In a crop around the object|Without zoom levels", rows)


def _score_click(
    pipeline: SegmentationPipeline, pixels: np.ndarray, sample: EvaluationSample, paste_context: bool
) -> list[float]:
    """Paste the object into `pixels`, with or without the rest of its image, and return one IoU per table column."""
    rng, record = np.random.default_rng(sample.seed), sample.image_record
    scale = rng.uniform(0.25, 1) * TILE_SIZE / max(record.width, record.height)
    source, coverage = (
        cv2.resize(array, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        for array in (read_image(record.path), sample.instance.decode_mask().astype(np.float32))
    )
    mask = coverage > 0.5
    top, left = rng.integers(np.subtract(pixels.shape[:2], mask.shape) + 1).tolist()
    target = CropRegion(left, top, *mask.shape[::-1])
    np.copyto(pixels[target.slices], source, where=(mask | paste_context)[..., None])
    annotator = replace(sample.create_annotator(), gt_mask=mask, valid_mask=np.ones_like(mask))
    click = annotator.sample_deep_click(np.zeros_like(mask), ())
    assert click is not None
    gt_shape = shapely.transform(mask_to_polygons(mask), lambda points: np.add(points, (left, top)))

    def compute_iou(crop: CropRegion, variant: str) -> float:
        offset = np.array([crop.left, crop.top])
        image = InputImage((sample.seed, pixels.shape, paste_context, variant), pixels[crop.slices])
        prompt = Click(ClickType.POSITIVE, *(np.add(click.points[0], (left, top)) - offset).tolist())
        shape = pipeline.segment(image, (prompt,), PolygonOptions()).shape
        shape = shapely.transform(shape, lambda points: points + offset)
        return shape.intersection(gt_shape).area / shape.union(gt_shape).area

    full_crop = CropRegion(0, 0, *pixels.shape[1::-1])
    object_crop = CropRegion.from_box(Box(*gt_shape.bounds), 1, full_crop.width, full_crop.height)
    ious = [compute_iou(full_crop, "default"), compute_iou(object_crop, "crop")]
    with patch("ml_backend.inference.object_search.list_search_crops", lambda _, image: [image.full_crop]):
        return [*ious, compute_iou(full_crop, "no zoom")]


if __name__ == "__main__":
    typer.run(main)
