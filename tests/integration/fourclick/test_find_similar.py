import json

import numpy as np
import pytest
import shapely
from PIL import Image

from fourclick import FourclickError, Outline, api
from ml_backend.formats.visualization import GREEN
from tests.support.in_process_cli import invoke_cli
from tests.support.invalid_arguments import INVALID_VALUES
from tests.support.similar_scene import DISCS, IMAGE, SQUARES, list_disc_indices


@pytest.fixture(scope="module")
def segmenter(pipeline):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(api, "load_pipeline", lambda *_: pipeline)
        yield api.Segmenter()


@pytest.mark.parametrize(
    "example", [Outline(DISCS[0], 1, IMAGE.size), DISCS[0], DISCS[0].bounds], ids=["outline", "polygon", "box"]
)
def test_find_similar_returns_other_objects_for_each_example_type(segmenter, example):
    outlines = segmenter.find_similar(IMAGE.pixels, [example], [SQUARES[0]])
    assert list_disc_indices(outline.shape for outline in outlines) == [1, 2]


def test_find_similar_copies_label_of_examples(segmenter):
    outlines = segmenter.find_similar(IMAGE.pixels, [Outline(DISCS[0], 1, IMAGE.size, "disc")])
    assert {outline.label for outline in outlines} == {"disc"}


def test_find_similar_applies_threshold(segmenter):
    assert segmenter.find_similar(IMAGE.pixels, [DISCS[0]], threshold=1) == []


@pytest.mark.parametrize(
    ("examples", "expected_message"),
    [
        ([], "at least 1 example"),
        ((1, 1, 4, 4), r"examples\[0\] must be an Outline, a shapely polygon or a box, got 1"),
        ([shapely.box(300, 300, 310, 310)], r"examples\[0\] must .* overlap the 256 x 256 image"),
        ([shapely.Polygon()], r"examples\[0\] must .* overlap"),
        ([Outline(DISCS[0], 1, (512, 512))], r"examples\[0\] belongs to an image of size \(512, 512\)"),
    ],
)
def test_find_similar_rejects_invalid_examples(segmenter, examples, expected_message):
    with pytest.raises(FourclickError, match=expected_message):
        segmenter.find_similar(IMAGE.pixels, examples)


@pytest.mark.parametrize("name", ["image", "examples", "negative_examples", "threshold"])
def test_find_similar_raises_fourclick_error_for_each_invalid_argument(segmenter, name):
    for value in INVALID_VALUES:
        with pytest.raises(FourclickError):
            segmenter.find_similar(**{"image": IMAGE.pixels, "examples": [DISCS[0]]} | {name: value})


def test_segment_command_prints_and_draws_similar_objects(segmenter, tmp_path):
    image_path, overlay_path = tmp_path / "scene.png", tmp_path / "overlay.png"
    Image.fromarray(IMAGE.pixels).save(image_path)
    box = ",".join(map(str, DISCS[0].bounds))
    _, output = invoke_cli("segment", image_path, "--box", box, "--similar", "--overlay", overlay_path)
    document = json.loads(output)
    assert list_disc_indices(shapely.from_geojson(output).geoms) == [0, 1, 2]
    assert [feature["properties"].get("example") for feature in document["features"]] == [True, None, None]
    rows, columns = np.nonzero(np.abs(np.asarray(Image.open(overlay_path)) - np.array(GREEN)).max(2) < 40)
    assert shapely.dwithin(DISCS, shapely.multipoints(np.c_[columns, rows]), 2).all()


def test_segment_command_rejects_threshold_without_similar():
    _, output = invoke_cli("segment", "scene.png", "--box", "1,1,4,4", "--threshold", "0.3")
    assert "--threshold requires --similar" in output
