import numpy as np
import torch

from ml_backend.modeling.baselines.config import create_baseline_config
from training.baselines.modules import DextrTrainingModule
from training.core.config import TrainingConfig
from training.datasets import read_dataset


@torch.no_grad()
def test_dextr_smart_policy_clicks_on_previous_errors_in_second_phase(notched_disc_dataset, monkeypatch):
    config = TrainingConfig(None, baseline_config=create_baseline_config("dextr", "posneg", 5, "smart", False))
    module = DextrTrainingModule(read_dataset(notched_disc_dataset).images, config)
    network, rng = module.create_network(), np.random.default_rng(0)
    sample = module.create_sampler(module.training_images, rng, True)()
    prepare_inputs, network_inputs = network.prepare_inputs, []

    def record_inputs(batch):
        network_inputs.extend(batch)
        return prepare_inputs(batch)

    monkeypatch.setattr(network, "prepare_inputs", record_inputs)
    module.compute_loss(network, [sample] * 3, rng)
    assert {len(network_input.prompts) for network_input in network_inputs} == {4}
    assert not module._get_last_prediction(sample).any()

    pred_mask = sample.label_maps[0] == 1
    missed_row_count = len(pred_mask) // 3
    pred_mask[:missed_row_count] = False
    module._is_first_phase = False
    module._last_predictions[sample.instance_index] = np.packbits(pred_mask)
    module.compute_loss(network, [sample] * 3, rng)
    positive_clicks = [click for network_input in network_inputs for click in network_input.prompts[4::2]]
    assert max(click.y for click in positive_clicks) < missed_row_count
