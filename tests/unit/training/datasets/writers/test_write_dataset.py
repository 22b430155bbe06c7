import numpy as np
import pytest
import shapely
import yaml
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy import ndimage

from ml_backend.errors import InputError
from ml_backend.formats.images import MAX_PIXELS
from ml_backend.polygons.rasterize import encode_rle, rasterize_shape
from ml_backend.structures.boxes import Box
from ml_backend.utils.progress import ignore_progress
from tests.support.exchange_datasets import CLASS_NAMES, SIZE, TRIANGLE, create_dataset, create_image, create_instance
from training.datasets.structures import BoxInstance, Dataset, Instance
from training.datasets.writers import FORMATS, write_dataset
from training.datasets.writers.common import instance_to_shape

BOX = BoxInstance("yes", Box(24, 16, 72, 32))


@pytest.fixture
def dataset(tmp_path):
    return create_dataset(tmp_path / "source")


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "output").mkdir()
    return tmp_path / "output"


@pytest.fixture
def write(output_directory):
    return lambda dataset, name: write_dataset(dataset, output_directory, FORMATS[name], MAX_PIXELS, ignore_progress)


def compute_ring_iou(rings, instance):
    rle = coco_mask.merge(coco_mask.frPyObjects(rings, *SIZE[::-1]))
    return coco_mask.iou([rle], [instance.rle], [False]).item()


def count_notes(summary, text):
    return sum(count for note, count in summary.notes.items() if text in note)


@pytest.mark.parametrize("seed", range(10))
def test_instance_to_shape_traces_mask_exactly(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(24, 32)), seed / 4) > 0
    shape = instance_to_shape(Instance("a", encode_rle(mask)))
    np.testing.assert_array_equal(rasterize_shape(shape, 32, 24), mask)


def test_write_coco_loads_in_pycocotools_for_each_split(dataset, write, output_directory):
    write(dataset, "coco")
    for image in dataset.images:
        coco = COCO(output_directory / "annotations" / f"instances_{image.split}.json")
        assert [category["name"] for category in coco.dataset["categories"]] == CLASS_NAMES
        copy_path = output_directory / "images" / image.split / coco.imgs[1]["file_name"]
        assert (copy_path.name, copy_path.read_bytes()) == (image.path.name, image.path.read_bytes())
        for annotation, instance in zip(coco.imgToAnns[1], image.instances, strict=True):
            assert coco.cats[annotation["category_id"]]["name"] == instance.label
            assert compute_ring_iou(annotation["segmentation"], instance) >= 0.99


def test_write_coco_keeps_attributes_and_boxes(tmp_path, write, output_directory):
    instance = create_instance("yes", TRIANGLE, attributes={"state": ["ripe"]})
    image = create_image(tmp_path, "a.png", None, [instance], box_instances=[BOX], attributes={"weather": ["sun"]})
    write(Dataset([image]), "coco")
    coco = COCO(output_directory / "annotations" / "instances_train.json")
    assert coco.imgs[1]["attributes"] == {"weather": ["sun"]}
    assert coco.anns[1]["attributes"] == {"state": ["ripe"]}
    assert (coco.anns[2]["bbox"], coco.anns[2]["segmentation"]) == ([24, 16, 48, 16], [])


def test_write_yolo_writes_one_normalized_ring_for_each_object(dataset, write, output_directory):
    write(dataset, "yolo")
    document = yaml.safe_load((output_directory / "data.yaml").read_text())
    expected_directories = {split: f"images/{split}" for split in ("train", "val", "test")}
    assert document == expected_directories | {"names": dict(enumerate(CLASS_NAMES))}
    for image in dataset.images:
        rows = (output_directory / "labels" / image.split / f"{image.path.stem}.txt").read_text().splitlines()
        for row, instance in zip(rows, image.instances, strict=True):
            class_index, *values = row.split()
            points = np.array(values, np.float32).reshape(-1, 2)
            assert CLASS_NAMES[int(class_index)] == instance.label
            assert 0 <= points.min() <= points.max() <= 1
            assert compute_ring_iou([(points * SIZE).ravel().tolist()], instance) >= 0.99


@pytest.mark.parametrize(("instances", "expected_lengths"), [([], [5]), ([create_instance("yes", TRIANGLE)], [7, 9])])
def test_write_yolo_never_mixes_box_and_polygon_rows(tmp_path, write, output_directory, instances, expected_lengths):
    summary = write(Dataset([create_image(tmp_path, "a.png", None, instances, box_instances=[BOX])]), "yolo")
    rows = [row.split() for row in (output_directory / "labels/train/a.txt").read_text().splitlines()]
    assert list(map(len, rows)) == expected_lengths
    assert count_notes(summary, "rectangular polygons") == len(instances)


def test_write_yolo_writes_box_center_and_size(tmp_path, write, output_directory):
    write(Dataset([create_image(tmp_path, "a.png", box_instances=[BOX])]), "yolo")
    assert np.loadtxt(output_directory / "labels/train/a.txt").tolist() == [0, 0.5, 0.375, 0.5, 0.25]


@pytest.mark.parametrize("last_split", ["train", "test"])
def test_write_yolo_substitutes_missing_validation_split(tmp_path, write, output_directory, last_split):
    images = [create_image(tmp_path, "a.png", box_instances=[BOX]), create_image(tmp_path, "b.png", last_split)]
    summary = write(Dataset(images), "yolo")
    assert yaml.safe_load((output_directory / "data.yaml").read_text())["val"] == f"images/{last_split}"
    assert count_notes(summary, "`val` in data.yaml")


def test_write_masks_stores_class_and_instance_indices(dataset, write, output_directory):
    write(dataset, "masks")
    assert (output_directory / "classes.txt").read_text("utf-8").splitlines() == ["background", *CLASS_NAMES]
    first_mask, second_mask = (instance.decode_mask() for instance in dataset.images[0].instances)
    class_map = np.array(Image.open(output_directory / "masks/train/ring ü.png"))
    np.testing.assert_array_equal(class_map, 2 * first_mask + 3 * second_mask)
    instance_map = np.array(Image.open(output_directory / "instances/train/ring ü.png"))
    np.testing.assert_array_equal(instance_map, first_mask + 2 * second_mask)


def test_write_masks_keeps_nested_object_visible(tmp_path, write, output_directory):
    instances = [create_instance("inner", shapely.box(4, 4, 8, 8)), create_instance("outer", shapely.box(0, 0, 20, 20))]
    summary = write(Dataset([create_image(tmp_path, "a.png", None, instances)]), "masks")
    assert (np.array(Image.open(output_directory / "masks/train/a.png")) == 1).sum() == 16
    assert count_notes(summary, "overlap") == 1


def test_write_masks_does_not_write_box_only_image_as_background(dataset, write, output_directory):
    dataset.images[2].box_instances = [BOX]
    summary = write(dataset, "masks")
    assert not (output_directory / "images" / "test").exists()
    assert (count_notes(summary, "boxes skipped"), count_notes(summary, "images skipped")) == (1, 1)


def test_write_dataset_applies_exif_orientation(tmp_path, write, output_directory):
    image = create_image(tmp_path, "a.jpg", box_instances=[BOX])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", SIZE[::-1]).save(image.path, exif=exif)
    write(Dataset([image]), "yolo")
    assert Image.open(output_directory / "images/train/a.jpg").size == SIZE


def test_write_dataset_converts_gif_to_png(tmp_path, write, output_directory):
    write(Dataset([create_image(tmp_path, "a.gif", box_instances=[BOX])]), "yolo")
    assert Image.open(output_directory / "images/train/a.png").format == "PNG"


@pytest.mark.parametrize("format_name", FORMATS)
def test_write_dataset_names_cause_if_no_image_is_readable(tmp_path, write, format_name):
    image = create_image(tmp_path, "a.png")
    image.path.write_bytes(image.path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"no image to write: 1 images skipped: .*truncated"):
        write(Dataset([image]), format_name)
