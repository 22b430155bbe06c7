"""Detection of a dataset's format and directory layout."""

from fnmatch import fnmatch
from pathlib import Path

from ml_backend.errors import InputError
from training.datasets.coco import read_coco
from training.datasets.cvat import read_cvat
from training.datasets.file_index import ANNOTATION_DIRECTORIES, FileIndex
from training.datasets.files import ImagePathResolver, convert_parse_errors, is_visible, read_json, read_xml
from training.datasets.geojson import read_geojson
from training.datasets.label_studio_json import read_export
from training.datasets.labelme import is_labelme_document, read_labelme
from training.datasets.mask_classes import read_mask_classes
from training.datasets.masks import list_mask_files, read_masks
from training.datasets.splits import TEST_SPLIT, parse_split_name
from training.datasets.structures import Dataset
from training.datasets.voc import apply_image_sets, infer_voc_classes, read_voc
from training.datasets.yolo import list_label_files, read_yolo, read_yolo_config

_SUPPORTED_FORMATS = "COCO, YOLO, Pascal VOC, LabelMe, CVAT for images, PNG masks, GeoJSON or Label Studio's JSON"
_YAML_EXTENSIONS = (".yaml", ".yml")


def read_directory(directory: Path, image_directory: Path | None) -> Dataset:
    children = [path for path in directory.iterdir() if is_visible(path.name)]
    has_single_directory = len(children) == 1 and children[0].is_dir() and not children[0].is_symlink()
    if has_single_directory and children[0].name.lower() not in ANNOTATION_DIRECTORIES:
        return read_directory(children[0], image_directory)  # an archive often has a single top-level directory
    for file_name in ("annotations.json", "result.json", "annotations.xml"):
        if (directory / file_name).is_file():
            return read_file(directory / file_name, image_directory)
    index = FileIndex(directory, image_directory)
    json_paths = index.list_files(".json")
    subset_paths = [
        path for path in json_paths if path.parent == directory / "annotations" and fnmatch(path.name, "instances*")
    ]
    if subset_paths:
        return _read_subsets(index, subset_paths, image_directory)
    if config_path := _find_yolo_config(index):
        return read_yolo(index, config_path)

    sidecar_paths = [path for path in json_paths if index.list_matching_images(path)]
    if sidecar_paths and is_labelme_document(read_json(sidecar_paths[0])):
        return read_labelme(index, json_paths)
    if geojson_paths := sorted(sidecar_paths + index.list_files(".geojson")):
        return read_geojson(index, geojson_paths)
    if dataset := _read_per_image_files(index, image_directory):
        return dataset
    return _read_json_files(index, json_paths, image_directory)


def read_file(path: Path, image_directory: Path | None) -> Dataset:
    parent = path.resolve().parent
    if path.suffix.lower() in _YAML_EXTENSIONS:
        return _read_yolo_config_file(parent / path.name, image_directory)
    resolver = ImagePathResolver(image_directory or (parent.parent if parent.name == "annotations" else parent))
    if path.suffix.lower() == ".xml":
        root = read_xml(path)
        with convert_parse_errors(path):
            if root.tag == "annotations":
                return read_cvat(root, resolver)
        raise InputError(f"{path} is not in the format CVAT for images. For Pascal VOC, pass the dataset's directory.")
    document = read_json(path)
    with convert_parse_errors(path):
        if isinstance(document, dict) and "images" in document:
            return read_coco(document, resolver)
        if isinstance(document, list) and all("data" in task for task in document):
            return read_export(document, resolver)
        if isinstance(document, list) and all("annotation_id" in task for task in document):
            raise InputError("Label Studio's JSON-MIN format omits required fields. Export the project as JSON.")
        if is_labelme_document(document) or path.suffix.lower() == ".geojson":
            raise InputError("This file describes one image. Pass the directory of the images and their files.")
    raise InputError(f"{path} has an unknown format. Expected {_SUPPORTED_FORMATS}.")


def _find_yolo_config(index: FileIndex) -> Path | None:
    paths = [path for path in index.list_files(*_YAML_EXTENSIONS) if path.parent == index.directory]
    return next(filter(read_yolo_config, sorted(paths, key=lambda path: path.stem != "data")), None)


def _read_yolo_config_file(path: Path, image_directory: Path | None) -> Dataset:
    config = read_yolo_config(path)
    if config is None:
        raise InputError(f"{path} is not a YOLO dataset file: it has no `names`.")
    directory = path.parent / str(config.get("path", ""))
    return read_yolo(FileIndex(directory.resolve() if directory.is_dir() else path.parent, image_directory), path)


def _read_per_image_files(index: FileIndex, image_directory: Path | None) -> Dataset | None:
    """Read PNG masks, Pascal VOC files or both, or else YOLO label files. Return None if there are none."""
    xml_paths, mask_paths, label_paths = index.list_files(".xml"), list_mask_files(index), list_label_files(index)
    # A COCO or Label Studio file takes precedence, since the other files were probably converted from it.
    if not (xml_paths or mask_paths or label_paths) or _has_dataset_json(index):
        return None
    root_tag = read_xml(xml_paths[0]).tag if xml_paths else None
    if root_tag == "annotations":
        return _read_subsets(index, xml_paths, image_directory)
    voc_paths = xml_paths if root_tag == "annotation" or any(map(index.list_matching_images, xml_paths)) else []
    if label_paths and not voc_paths:
        return read_yolo(index, None)
    if not (voc_paths or mask_paths):
        return None
    dataset = Dataset()
    if mask_paths:
        dataset = read_masks(index, mask_paths, read_mask_classes(index) or infer_voc_classes(voc_paths))
    read_voc(index, voc_paths, dataset)
    apply_image_sets(index, dataset)
    index.note_unannotated_images(dataset, voc_paths + mask_paths)
    return dataset


def _has_dataset_json(index: FileIndex) -> bool:
    documents = (read_json(path) for path in index.list_files(".json") if path.parent == index.directory)
    entries = (document[0] if isinstance(document, list) and document else document for document in documents)
    return any(isinstance(entry, dict) and "annotations" in entry for entry in entries)


def _read_json_files(index: FileIndex, paths: list[Path], image_directory: Path | None) -> Dataset:
    """Read a single JSON file, one file per split, or LabelMe files whose images are embedded or missing."""
    directory = index.directory
    if not paths:
        raise InputError(f"{directory} has no annotation file. Expected {_SUPPORTED_FORMATS}.")
    if is_labelme_document(read_json(paths[0])):
        return read_labelme(index, paths)
    candidates = [path for path in paths if path.parent == directory] or paths
    if len(candidates) == 1 and candidates[0].parent == directory:
        return read_file(candidates[0], image_directory)
    if len(candidates) == 1 or all(_get_subset_split(index, path) for path in candidates):
        return _read_subsets(index, candidates, image_directory)
    first_name, second_name = (path.relative_to(directory) for path in candidates[:2])
    raise InputError(
        f"{directory} has several annotation files, such as {first_name} and {second_name}. Pass one of them, or "
        "name each for its split: train, val or test."
    )


def _get_subset_split(index: FileIndex, path: Path) -> str | None:
    return index.get_split(path) or parse_split_name(path.stem)


def _read_subsets(index: FileIndex, paths: list[Path], image_directory: Path | None) -> Dataset:
    """Read one annotation file per subset, such as `annotations/instances_val2017.json` or `val/_annotations.json`."""
    dataset = Dataset()
    for path in paths:
        subset_name = path.parent.name if index.get_split(path) else path.stem.removeprefix("instances_")
        roots = [image_directory] if image_directory else [index.directory / "images", index.directory]
        subset_directory = next((root / subset_name for root in roots if (root / subset_name).is_dir()), None)
        subset = read_file(path, subset_directory or image_directory)
        split = _get_subset_split(index, path)
        if len(paths) > 1 or split != TEST_SPLIT:  # a single subset cannot be held out from itself
            for image in subset.images:
                image.split = image.split or split
        dataset.extend(subset)
    return dataset
