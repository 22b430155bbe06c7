import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from ml_backend.engines import create_engine
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_checkpoint
from ml_backend.modeling.sam.network import SegmenterNetwork
from ml_backend.structures.constants import IMAGE_SIZE, LARGE_IMAGE_SIZE
from ml_backend.transforms.prompt_encoding import MASK_INPUT_CHANNEL
from training.datasets import read_dataset
from training.evaluation.mask_metrics import compute_iou
from training.pretraining.trainer import MultiscaleTrainer
from training.pretraining.workers import EpisodeWorker
from training.segmenter.sampler import CropSampler

pytestmark = pytest.mark.slow


def test_trainer_passes_logits_to_high_resolution_batch_and_updates_weights(notched_disc_dataset, monkeypatch):
    monkeypatch.setattr("training.pretraining.workers._MASK_INPUT_DROPOUT", 0)
    state_dict, rng = load_checkpoint(DEFAULT_MODEL_DIRECTORY).state_dict, np.random.default_rng(0)
    network = SegmenterNetwork.from_state_dict(state_dict)
    initial_weights = parameters_to_vector(network.parameters()).detach()
    sampler = CropSampler(read_dataset(notched_disc_dataset).images, rng, False, False, LARGE_IMAGE_SIZE)
    worker = EpisodeWorker(sampler, 1, state_dict["decoder.sam.frequencies"], rng)
    try:
        trainer = MultiscaleTrainer(network, create_engine("cpu"), [worker])
        trainer.run_step(worker, 0)
        assert compute_iou(worker.logits[0] > 0, worker.batches[IMAGE_SIZE].targets[0] > 0.5) > 0.7
        assert worker.connection.poll(30)
        mask_input = worker.batches[LARGE_IMAGE_SIZE].dense_prompts[0, ..., MASK_INPUT_CHANNEL]
        assert (mask_input > 0.5).mean() == pytest.approx((worker.logits > 0).mean(), rel=0.02)
        weights = parameters_to_vector(network.parameters()).detach()
        trainer.run_step(worker, 0)
    finally:
        worker.stop_process()
    assert not torch.equal(weights, initial_weights)
    assert not torch.equal(parameters_to_vector(network.parameters()), weights)
