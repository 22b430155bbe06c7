"""An index of a dataset directory, which pairs each per-image annotation file with its image."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePath

from PIL import Image

from ml_backend.errors import InputError
from ml_backend.formats.images import IMAGE_EXTENSIONS, read_image
from training.datasets.files import is_visible, normalize_name
from training.datasets.splits import parse_directory_split
from training.datasets.structures import Dataset, ImageRecord

CLASS_MASK_DIRECTORIES = frozenset({"masks", "mask", "segmentationclass", "labels", "annotations"})
INSTANCE_MASK_DIRECTORIES = frozenset({"instances", "segmentationobject"})
ANNOTATION_DIRECTORIES = CLASS_MASK_DIRECTORIES | INSTANCE_MASK_DIRECTORIES
_ROLE_DIRECTORIES = ANNOTATION_DIRECTORIES | {"images", "image", "imgs", "img", "jpegimages"}
_MAX_COUNTED_COLORS = 1 << 16
PairingKey = tuple[str, ...]


class FileIndex:
    """The visible files below `directory`, and the images below `image_directory`, which defaults to `directory`."""

    def __init__(self, directory: Path, image_directory: Path | None = None) -> None:
        self.directory = directory
        self.image_directory = image_directory or directory
        self.files = _list_files(directory)

    def list_files(self, *extensions: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in extensions]

    def find_top_level_file(self, *names: str) -> Path | None:
        """Return the first of `names`, which are lowercase, that exists directly in the directory."""
        paths_by_name = {path.name.lower(): path for path in self.files if path.parent == self.directory}
        return next((paths_by_name[name] for name in names if name in paths_by_name), None)

    def list_directory_names(self, path: Path) -> set[str]:
        """Return the lowercase names of the directories between the dataset's root and `path`."""
        return {name.lower() for name in self._get_relative_path(path).parts[:-1]}

    def get_split(self, path: Path) -> str | None:
        return parse_directory_split(self._get_relative_path(path))

    def get_pairing_key(self, path: Path, stem: str | None = None) -> PairingKey:
        """Return a key that `images/val/a.jpg`, `val/labels/a.txt` and `val/a.xml` share."""
        directory_names = map(normalize_name, self._get_relative_path(path).parts[:-1])
        return *(name for name in directory_names if name not in _ROLE_DIRECTORIES), normalize_name(stem or path.stem)

    @cached_property
    def images(self) -> list[Path]:
        """The image files, except those in a directory of masks or annotations."""
        return [path for path in self._image_files if not self.list_directory_names(path) & ANNOTATION_DIRECTORIES]

    def list_matching_images(self, annotation_path: Path, stem: str | None = None) -> list[Path]:
        """List the images with the stem of `annotation_path`: beside it, in a parallel directory, or else anywhere."""
        key = self.get_pairing_key(annotation_path, stem)
        matches = [path for path in self._images_by_key.get(key, []) if path != annotation_path]
        siblings = [path for path in matches if path.parent == annotation_path.parent]
        if siblings and annotation_path.suffix.lower() not in IMAGE_EXTENSIONS:
            return siblings
        if matches := [path for path in matches if not self.list_directory_names(path) & ANNOTATION_DIRECTORIES]:
            return matches
        split = self.get_split(annotation_path)
        matches = [path for path in self._images_by_stem.get(key[-1], []) if path != annotation_path]
        return matches if len(matches) == 1 and (split is None or self.get_split(matches[0]) in (None, split)) else []

    def find_image(self, dataset: Dataset, annotation_path: Path, stem: str | None = None) -> Path | None:
        """Return the image of an annotation file. Of several with one stem, the others are assumed to be masks."""
        matches = self.list_matching_images(annotation_path, stem)
        if len(matches) > 1:
            dataset.notes["annotation files match several images: the JPEG, or the one with most colors, is used"] += 1
            return select_photograph(matches)
        return next(iter(matches), None)

    def add_image(
        self, dataset: Dataset, path: Path | None, annotation_path: Path, expected_size: tuple[int, int] | None = None
    ) -> ImageRecord | None:
        """Add an image to `dataset`, with the split that its directory or that of its annotation file names."""
        image = dataset.add_image(path, expected_size)
        if image:
            image.split = self.get_split(annotation_path) or self.get_split(image.path)
        return image

    def note_unannotated_images(self, dataset: Dataset, annotation_paths: Iterable[Path]) -> None:
        """Count the other images in the directories from which `dataset` has images."""
        stems = {normalize_name(path.stem) for path in annotation_paths}
        stems.update(normalize_name(image.path.stem) for image in dataset.images)
        directories = {image.path.parent for image in dataset.images}
        dataset.notes.update(
            "images skipped: no annotation file"
            for path in self.images
            if path.parent in directories and normalize_name(path.stem) not in stems
        )

    def _get_relative_path(self, path: Path) -> PurePath:
        roots = (root for root in (self.image_directory, self.directory) if path.is_relative_to(root))
        return path.relative_to(next(roots, path.parent))

    @cached_property
    def _image_files(self) -> list[Path]:
        files = self.files if self.image_directory == self.directory else _list_files(self.image_directory)
        return [path for path in files if path.suffix.lower() in IMAGE_EXTENSIONS]

    @cached_property
    def _images_by_key(self) -> dict[PairingKey, list[Path]]:
        images_by_key = defaultdict(list)
        for path in self._image_files:
            images_by_key[self.get_pairing_key(path)].append(path)
            images_by_key[self.get_pairing_key(path, path.name)].append(path)  # a.png.json belongs to a.png
        return images_by_key

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        images_by_stem = defaultdict(list)
        for path in self.images:
            images_by_stem[normalize_name(path.stem)].append(path)
        return images_by_stem


def select_photograph(paths: list[Path]) -> Path:
    """Return the first JPEG file, or else the file with the most colors."""
    jpeg_paths = [path for path in paths if path.suffix.lower() in (".jpg", ".jpeg")]
    return jpeg_paths[0] if jpeg_paths else max(paths, key=_count_colors)


def _count_colors(path: Path) -> int:
    try:
        colors = Image.fromarray(read_image(path)).getcolors(_MAX_COUNTED_COLORS)
    except InputError:
        return 0
    return len(colors) if colors else _MAX_COUNTED_COLORS


def _list_files(directory: Path) -> list[Path]:
    """List the visible files recursively. Linked directories are followed, except a link to one of its ancestors."""
    paths = []
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        parent_path = Path(parent)
        ancestors = {path.resolve() for path in (parent_path, *parent_path.parents)} if directory_names else set()
        directory_names[:] = [
            name for name in directory_names if is_visible(name) and (parent_path / name).resolve() not in ancestors
        ]
        paths += [parent_path / name for name in file_names if is_visible(name)]
    return sorted(paths)
