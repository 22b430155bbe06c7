"""Writer for COCO: `annotations/instances_SPLIT.json` describes the images in `images/SPLIT`."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from ml_backend.formats.coco import CocoFields, CocoWriter, open_coco_writer, polygon_to_coco_fields
from training.datasets.structures import BoxInstance, Instance
from training.datasets.writers.common import OutputImage, instance_to_shape


def write_coco(directory: Path, images: Iterable[OutputImage], class_names: list[str], notes: Counter[str]) -> None:
    (directory / "annotations").mkdir()
    writers: dict[str, CocoWriter] = {}
    with ExitStack() as stack:
        for image in images:
            if image.split not in writers:
                path = directory / "annotations" / f"instances_{image.split}.json"
                writers[image.split] = stack.enter_context(open_coco_writer(path, f"{image.split} split", class_names))
            record = image.record
            annotations = [(item.label, _to_annotation_fields(item)) for item in record.all_instances]
            writers[image.split].add_image(_to_image_fields(image), annotations)
            # detectron2 rejects an annotation that has `ignore`.
            notes.update("ignore masks of objects dropped" for instance in record.instances if instance.ignore)


def _to_image_fields(image: OutputImage) -> CocoFields:
    record = image.record
    optional_fields = {"group": record.group, "ignore": record.ignore, "attributes": record.attributes}
    return {
        "file_name": image.path.as_posix(),
        "width": record.width,
        "height": record.height,
        "split": image.split,
        "exhaustive": record.exhaustive,
    } | {key: value for key, value in optional_fields.items() if value}


def _to_annotation_fields(instance: Instance | BoxInstance) -> CocoFields:
    """Masks are traced, because detectron2's default `MASK_FORMAT` and Ultralytics' converter need polygons."""
    fields = polygon_to_coco_fields(instance_to_shape(instance))
    if instance.attributes:
        fields["attributes"] = instance.attributes
    if instance.score is not None:
        fields["score"] = instance.score
    if isinstance(instance, BoxInstance):
        return fields | {"segmentation": []}
    optional_fields = {
        "model_labelled": instance.model_labelled,
        "accepted": instance.accepted,
        "candidate_classes": instance.candidate_classes,
    }
    return fields | {key: value for key, value in optional_fields.items() if value}
