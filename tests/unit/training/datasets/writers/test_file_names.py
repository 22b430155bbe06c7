from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from training.datasets.writers.file_names import FileNameAllocator

FILE_NAMES = st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "A", ".png", "C:", "\0", "\ud800", "-2"])).map(
    "".join
)


@pytest.mark.parametrize(
    ("file_name", "extension", "expected_path"),
    [
        ("Café 1.JPEG", ".jpg", "Café 1.JPEG"),
        ("images/train/video1/a.png", ".png", "video1/a.png"),
        ("video/images/a.png", ".png", "video/images_/a.png"),
        ("a.png/b.png", ".png", "a.png_/b.png"),
        ("../../a.png", ".png", "a.png"),
        ("C:\\Users\\user\\a.png", ".png", "a.png"),
        (".a\n?.png", ".png", "_a__.png"),
        ("a.gif", ".png", "a.png"),
        ("frame.001", ".png", "frame.001.png"),
        ("é" * 300 + ".png", ".png", "é" * 100 + ".png"),
    ],
    ids=range(10),
)
def test_allocate_path_keeps_portable_part_of_name(file_name, extension, expected_path):
    assert FileNameAllocator(Counter()).allocate_path("train", file_name, extension).as_posix() == expected_path


def test_allocate_path_renames_duplicate_stem_with_note():
    notes = Counter()
    allocator = FileNameAllocator(notes)
    arguments = [("train", "a.png", ".png"), ("train", "A.jpg", ".jpg"), ("test", "a.png", ".png")]
    assert [allocator.allocate_path(*values).name for values in arguments] == ["a.png", "A-2.jpg", "a.png"]
    assert notes.total() == 1


@given(st.lists(FILE_NAMES, max_size=6))
def test_allocate_path_returns_unique_visible_relative_paths(file_names):
    allocator = FileNameAllocator(Counter())
    paths = [allocator.allocate_path("train", file_name, ".png") for file_name in file_names]
    assert len({path.as_posix().casefold() for path in paths}) == len(paths)
    assert not [part for path in paths for part in path.parts if part.startswith((".", "/")) or not part.isprintable()]
