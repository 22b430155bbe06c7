from hypothesis import given
from hypothesis import strategies as st

from ml_backend.structures.crop import CropRegion
from ml_backend.transforms.tiling import build_tile_pyramid

IMAGE_SIDES = st.integers(1, 12_000)


def count_covered_pixels(intervals):
    return len(set().union(*(range(start, start + length) for start, length in intervals)))


@given(st.integers(224, 3000), IMAGE_SIDES, IMAGE_SIDES)
def test_build_tile_pyramid_covers_image_at_every_level(min_tile_size, width, height):
    full_crop, levels = CropRegion(0, 0, width, height), build_tile_pyramid(min_tile_size, width, height)
    assert levels[-1] == [full_crop]
    assert sum(map(len, levels)) < 1200
    for tiles in levels:
        assert all(map(full_crop.contains, tiles))
        assert count_covered_pixels({(tile.left, tile.width) for tile in tiles}) == width
        assert count_covered_pixels({(tile.top, tile.height) for tile in tiles}) == height
