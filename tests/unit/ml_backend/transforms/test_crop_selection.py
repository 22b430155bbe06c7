from dataclasses import astuple

import numpy as np
import pytest

from ml_backend.structures.boxes import Box
from ml_backend.structures.image import InputImage
from ml_backend.transforms.crop_selection import list_search_crops


@pytest.mark.parametrize(
    ("image_size", "prompt_box", "expected_crops"),
    [
        pytest.param((1199, 900), Box(9, 9, 11, 11), [(0, 0, 1199, 900)], id="small image"),
        pytest.param((1, 1), Box(0, 0, 1, 1), [(0, 0, 1, 1)], id="one pixel"),
        pytest.param(
            (8000, 6000),
            Box(3999, 5899, 4001, 5901),
            [(0, 0, 8000, 6000), (3000, 4000, 2000, 2000), (3750, 5500, 500, 500)],
            id="click near the border",
        ),
        pytest.param(
            (8000, 6000), Box(3700, 2990, 4300, 3010), [(0, 0, 8000, 6000), (3000, 2000, 2000, 2000)], id="long stroke"
        ),
        pytest.param((20_000, 300), Box(9999, 99, 10_001, 101), [(9550, 0, 900, 300)], id="panorama"),
        pytest.param((300, 20_000), Box(99, 9, 101, 11), [(0, 0, 300, 900)], id="vertical panorama"),
        pytest.param((20_000, 300), Box(1000, 99, 19_000, 101), [(0, 0, 20_000, 300)], id="stroke along a panorama"),
    ],
)
def test_list_search_crops(image_size, prompt_box, expected_crops):
    image = InputImage("blank", np.broadcast_to(np.uint8(0), (*image_size[::-1], 3)))
    assert list(map(astuple, list_search_crops(prompt_box, image))) == expected_crops
