import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector
from typer.testing import CliRunner

from fourclick.cli import app
from ml_backend.engines.pytorch import TorchEngine
from ml_backend.formats.images import load_input_image
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_checkpoint, load_model
from ml_backend.modeling.pretrained import SAM_TINY
from ml_backend.modeling.sam.network import SegmenterNetwork
from ml_backend.polygons.postprocess import PolygonOptions
from ml_backend.polygons.rasterize import rasterize_shape, shape_to_rle
from ml_backend.preannotation.detector_router import DetectorRouter
from ml_backend.structures.boxes import boxes_to_array, pairwise_iou
from ml_backend.structures.predictions import ASSUMED_MASK_IOU
from ml_backend.utils.progress import ignore_progress
from tests.support.fast_training import apply_fast_schedule, call_after
from tests.support.notched_discs import LABEL, write_dataset
from tests.support.synthetic_image import ELLIPSE, SIZE
from training.core import run
from training.datasets import read_dataset
from training.datasets.splits import select_test_images
from training.datasets.structures import ImageRecord, Instance
from training.evaluation.evaluator import evaluate_samples, select_samples, summarize_samples
from training.evaluation.mask_metrics import compute_iou
from training.pseudo_labels import masks, sam_large
from training.pseudo_labels.relabel import relabel_images
from training.segmenter.module import SegmenterTrainingModule
from training.segmenter.sampler import CropSampler

MODEL_FILE_NAMES = ["detector.json", "detector.safetensors", "model.json", "model.safetensors"]


def test_train_resumes_after_kill_without_retraining_detector(trained_model):
    assert "Resuming at step" in trained_model.resumed_log
    assert "for the detector" not in trained_model.resumed_log
    assert sorted(path.name for path in trained_model.directory.iterdir()) == MODEL_FILE_NAMES


def test_train_keeps_cache_within_limit(trained_model):
    assert trained_model.cached_bytes < 0.15e9


@pytest.mark.parametrize(
    "stage",
    [
        "Loading PyTorch",
        "Reading the dataset",
        "Encoding images for the detector",
        "Fitting the detector",
        "Training the segmenter",
    ],
)
def test_train_prints_stage_while_output_is_redirected(trained_model, stage):
    assert stage in trained_model.killed_log


def test_train_improves_iou_on_test_split(pipeline, trained_model, notched_disc_dataset):
    image_records = read_dataset(notched_disc_dataset).images
    before, after = (
        summarize_samples(evaluate_samples(evaluated, select_samples(image_records, 0, 1, None), PolygonOptions(), ()))
        for evaluated in (pipeline, pipeline.with_model(load_model(trained_model.directory)))
    )
    assert before["objects"] == 4
    assert after["iou"] > before["iou"] + 0.05


def test_train_produces_detector_that_finds_each_disc_once(pipeline, trained_model, notched_disc_dataset):
    router = DetectorRouter(pipeline.with_model(load_model(trained_model.directory)))
    for record in select_test_images(read_dataset(notched_disc_dataset).images):
        detections, *_ = router.detect(load_input_image(record.path), {LABEL: ()}, None)
        boxes = [item.box for item in detections if item.score * ASSUMED_MASK_IOU >= item.threshold]
        assert len(boxes) == 1
        assert pairwise_iou(boxes_to_array(boxes), boxes_to_array([record.instances[0].box])).item() > 0.7


def test_train_rejects_finished_output_directory(trained_model):
    assert "holds a finished model" in str(CliRunner().invoke(app, trained_model.arguments).exception)


def test_train_under_torchrun_keeps_weights_of_both_processes_equal(notched_disc_dataset, tmp_path, pytestconfig):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, "--nproc-per-node=2", "-m", "tests.support.fast_training", "--log-weights"]
    arguments = ["train", notched_disc_dataset, "--out", tmp_path, "--steps", "2", "--cache-gb", "0.1"]
    output = subprocess.check_output([*launcher, *arguments], cwd=pytestconfig.rootpath, text=True, timeout=600)
    first, second = (
        [line.split()[2] for line in output.splitlines() if line.startswith(f"weights {rank} ")] for rank in (0, 1)
    )
    assert len(set(first)) == 2
    assert first == second
    assert load_checkpoint(tmp_path).metadata.training["validation_iou"][-1][0] == 2


@pytest.fixture(scope="module")
def pseudo_label_run(tmp_path_factory):
    """A run with the options of the default model. The teacher is SAM 2.1 Tiny, and 2 of 5 images have no labels."""
    dataset = write_dataset(tmp_path_factory.mktemp("partly-labeled"), range(5), 0)
    document = json.loads((dataset / "annotations.json").read_text())
    del document["annotations"][3:]
    (dataset / "annotations.json").write_text(json.dumps(document))
    directory = tmp_path_factory.mktemp("relabeled")
    segmenter_records, augmentations = [], []
    with pytest.MonkeyPatch.context() as monkeypatch:
        apply_fast_schedule(monkeypatch)
        monkeypatch.setattr(sam_large, "SAM_LARGE", SAM_TINY)
        monkeypatch.setattr(sam_large, "TEACHER_IMAGE_SIZE", 256)
        monkeypatch.setattr(run, "create_engine", lambda _: TorchEngine("cpu"))  # saves an OpenVINO conversion
        call_after(monkeypatch, SegmenterTrainingModule, "__init__", lambda *args: segmenter_records.extend(args[1]))
        call_after(monkeypatch, CropSampler, "_load_augmented_image", lambda *args: augmentations.append(args[-1]))
        options = ["--relabel", "5", "--paste", "--from-sam", "--detector", "--steps", "1"]
        CliRunner().invoke(app, ["train", str(dataset), "--out", str(directory), *options], catch_exceptions=False)
    return SimpleNamespace(
        model=load_model(directory),
        original_records=read_dataset(dataset).images,
        segmenter_records=segmenter_records,
        augmentations=augmentations,
    )


def test_train_relabel_replaces_annotations_with_teacher_masks(pseudo_label_run):
    for original, relabeled in zip(
        pseudo_label_run.original_records[:3], pseudo_label_run.segmenter_records[:3], strict=True
    ):
        (instance,) = relabeled.instances
        assert (instance.label, instance.model_labelled) == (LABEL, True)
        # The teacher segments the complete disc, whereas the annotation lacks the notch.
        assert 0.75 <= compute_iou(instance.decode_mask(), original.instances[0].decode_mask()) < 0.9


def test_relabel_images_with_crop_ensemble_refines_coarse_polygon(pipeline, synthetic_image_path, tmp_path):
    gt_mask = rasterize_shape(ELLIPSE, *SIZE)
    coarse = Instance(LABEL, shape_to_rle(ELLIPSE.simplify(8), *SIZE))
    record = ImageRecord(synthetic_image_path, *SIZE, instances=[coarse])
    (relabeled,) = relabel_images([record], pipeline.engine, tmp_path, 1, ignore_progress, "crops")
    (instance,) = relabeled.instances
    assert instance.model_labelled
    assert compute_iou(instance.decode_mask(), gt_mask) > compute_iou(coarse.decode_mask(), gt_mask) + 0.02


def test_train_relabel_discovers_objects_in_image_without_annotations(pseudo_label_run):
    labels = {instance.label for record in pseudo_label_run.segmenter_records[3:] for instance in record.instances}
    assert labels == {masks.DISCOVERED_LABEL}


def test_train_relabel_adds_no_detector_class(pseudo_label_run):
    assert pseudo_label_run.model.detector.metadata.detector_config.classes == [LABEL]


def test_train_paste_augments_training_samples(pseudo_label_run):
    assert set(pseudo_label_run.augmentations) > {"none"}


@torch.no_grad()
def test_train_from_sam_starts_from_sam_decoder(pseudo_label_run):
    networks = (
        SegmenterNetwork.from_state_dict(pseudo_label_run.model.segmenter.state_dict),
        SegmenterNetwork.from_sam(SAM_TINY.load_sam()),
        SegmenterNetwork.from_state_dict(load_checkpoint(DEFAULT_MODEL_DIRECTORY).state_dict),
    )
    trained, sam, default = (parameters_to_vector(network.decoder.sam.parameters()).numpy() for network in networks)
    assert np.linalg.norm(trained - sam) < 0.1 * np.linalg.norm(trained - default)
