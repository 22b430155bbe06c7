"""The time of a search for similar objects, in first polygons, and its time and memory with 500 objects.

python -m benchmarks.latency.similar DATASET [DATASET ...]
"""

import resource
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import shapely
import typer
from typer import Option

from benchmarks.learning.similar import Case, list_cases
from benchmarks.support.tables import print_table
from ml_backend.formats.images import load_input_image
from ml_backend.inference.pipeline import SegmentationPipeline, load_pipeline
from ml_backend.polygons.contours import mask_to_polygons
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.preannotation.similar.finder import MIN_SCORE, SimilarObjectFinder
from ml_backend.preannotation.similar.query import SimilarQuery
from ml_backend.settings import read_settings
from ml_backend.structures.image import InputImage

_GRID_SHAPE = (20, 25)
_Clock = Callable[[], float]


def measure_seconds(clock: _Clock, function: Callable[[], object]) -> float:
    start = clock()
    function()
    return clock() - start


def time_case(pipeline: SegmentationPipeline, case: Case, clock: _Clock) -> list[float]:
    """Return the seconds of a first polygon, and of a search after no prefetch, the image's, and the example's."""
    pixels, examples = load_input_image(case.image_record.path).pixels, [case.instances[0]]
    query = SimilarQuery([mask_to_polygons(example.decode_mask()) for example in examples])
    image = InputImage(object(), pixels)
    durations = [measure_seconds(clock, partial(pipeline.segment, image, (examples[0].box,), PolygonOptions()))]
    for prefetched_examples in (None, [], query.examples):
        finder, image = SimilarObjectFinder(), InputImage(object(), pixels)
        # A prefetch expires after some seconds, and the editor repeats it at each click.
        while prefetched_examples is not None and _prefetch_once(finder, pipeline, image, prefetched_examples) > 10:
            pass
        search = partial(finder.find, pipeline, image, query, PolygonOptions(), MIN_SCORE)
        durations.append(measure_seconds(clock, search))
    return durations


def _prefetch_once(
    finder: SimilarObjectFinder, pipeline: SegmentationPipeline, image: InputImage, examples: Sequence[shapely.Geometry]
) -> float:
    finder.prefetch(pipeline, image, examples)
    return measure_seconds(time.monotonic, pipeline.idle_executor.wait_until_idle)


def search_disc_grid(pipeline: SegmentationPipeline, width: int, height: int, clock: _Clock) -> list[str]:
    """Search for 500 discs of varying size and color, on a textured background."""
    rng = np.random.default_rng(0)
    pixels = cv2.resize(rng.integers(70, 130, (150, 200, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
    spacing, discs = width / _GRID_SHAPE[1], []
    for row, column in np.ndindex(_GRID_SHAPE):
        x, y = ((np.array([column, row]) + rng.uniform(0.4, 0.6, 2)) * (spacing, height / _GRID_SHAPE[0])).astype(int)
        radius = round(spacing * rng.uniform(0.25, 0.35))
        cv2.circle(pixels, (x, y), radius, rng.integers((190, 40, 30), (250, 90, 70)).tolist(), cv2.FILLED, cv2.LINE_AA)
        discs.append(shapely.Point(x + 0.5, y + 0.5).buffer(radius))
    start = clock()
    results = SimilarObjectFinder().find(
        pipeline, InputImage(object(), pixels), SimilarQuery(discs[:1]), PolygonOptions()
    )
    seconds = clock() - start
    matched_indices = {
        index
        for result in results
        for index in np.flatnonzero(shapely.intersects(discs, result.shape))
        if result.shape.intersection(discs[index]).area > 0.5 * result.shape.union(discs[index]).area
    }
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    counts = (len(matched_indices), len(results) - len(matched_indices))
    return [f"{width} x {height}", *map(str, counts), f"{seconds:.0f}", f"{peak_megabytes:.0f}"]


def main(
    datasets: list[Path],
    cases: Annotated[int, Option(help="Of each dataset.")] = 5,
    cpu_time: Annotated[bool, Option(help="Measure the process's CPU time, on a busy machine.")] = False,
    grids: Annotated[bool, Option(help="Also search synthetic images with 500 objects.")] = True,
) -> None:
    clock = time.process_time if cpu_time else time.perf_counter
    pipeline, rows = load_pipeline(read_settings(), None), []
    pipeline.warm_up()
    blank_image = InputImage("blank", np.zeros((64, 64, 3), np.uint8))
    SimilarObjectFinder().find(pipeline, blank_image, SimilarQuery([shapely.box(9, 9, 30, 30)]), PolygonOptions())
    for dataset in datasets:
        durations = np.array([time_case(pipeline, case, clock) for case in list_cases(dataset, False, [])[:cases]])
        first_polygon = np.median(durations[:, 0])
        ratios = [f"{np.median(column):.1f} (at most {column.max():.1f})" for column in durations.T[1:] / first_polygon]
        rows.append([dataset.name, f"{1000 * first_polygon:.0f}", *ratios])
    print_table("Dataset|First polygon, ms|Cold search, in first polygons|Image prefetched|Example prefetched", rows)
    if grids:
        rows = [search_disc_grid(pipeline, *size, clock) for size in ((1150, 870), (8000, 6000))]
        print_table("Image|Found of 499|Wrong|Cold search, s|Peak memory of the process, MB", rows)


if __name__ == "__main__":
    typer.run(main)
