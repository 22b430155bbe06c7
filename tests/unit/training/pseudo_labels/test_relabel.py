import hashlib
import json

import pytest

from ml_backend.utils.progress import ignore_progress
from training.datasets import read_dataset
from training.pseudo_labels.relabel import relabel_images


@pytest.fixture(scope="module")
def image_records(notched_disc_dataset):
    return read_dataset(notched_disc_dataset).images


def test_relabel_images_reuses_cache_of_version_0_3_2(image_records, tmp_path):
    record, cached_rle = image_records[0], image_records[1].instances[0].rle
    annotations = [(instance.label, instance.rle["counts"]) for instance in record.instances]
    cache_key = hashlib.sha256(record.path.read_bytes() + repr(annotations).encode()).hexdigest()[:16]
    entry = {"label": "disc", "rle": cached_rle, "ignore": None, "drawn_vertices": None, "model_labelled": True}
    entry |= {"accepted": False, "shape": None, "weight": 1.0}
    (tmp_path / f"{cache_key}.json").write_text(json.dumps([entry]))
    (relabeled,) = relabel_images([record], None, tmp_path, 1, ignore_progress)
    assert [(instance.rle["counts"], instance.model_labelled) for instance in relabeled.instances] == [
        (cached_rle["counts"], True)
    ]


def test_relabel_images_ignores_boundary_of_unselected_image(image_records, tmp_path):
    (relabeled,) = relabel_images(image_records[:1], None, tmp_path, 0, ignore_progress)
    (instance,) = relabeled.instances
    assert instance.rle == image_records[0].instances[0].rle
    assert 0.5 < relabeled.compute_valid_mask(instance)[instance.decode_mask()].mean() < 1
