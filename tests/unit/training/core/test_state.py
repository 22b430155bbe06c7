import torch
from torch import nn
from torch.testing import assert_close

from training.core.state import TrainingState

INPUTS = torch.tensor([[0.0, 1.0], [2.0, 5.0], [1.0, -3.0]])


def create_state(learning_rates=(0.1, 0.1)):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    return TrainingState(network, network[0].parameters(), learning_rates, warmup_steps=1)


def compute_loss(network):
    return network(INPUTS).square().mean()


def get_weight_and_running_mean(network):
    return torch.cat([network[2].weight.detach().ravel(), network[1].running_mean])


def test_run_step_averages_parameters_and_batch_norm_statistics():
    state = create_state()
    expected_average = get_weight_and_running_mean(state.network)
    for update_weight in (8 / 9, 8 / 10, 8 / 11):
        state.run_step(compute_loss, 0)
        expected_average = expected_average.lerp(get_weight_and_running_mean(state.network), update_weight)
    assert_close(get_weight_and_running_mean(state.ema_model), expected_average)


def test_run_step_applies_first_learning_rate_to_pretrained_parameters():
    state = create_state(learning_rates=(0, 0.1))
    state.run_step(compute_loss, 0)
    assert torch.equal(state.network[0].weight, state.best_model[0].weight)
    assert not torch.equal(state.network[2].weight, state.best_model[2].weight)


def test_run_step_skips_non_finite_gradients():
    state = create_state()
    state.run_step(lambda network: compute_loss(network) * torch.nan, 0)
    assert torch.equal(state.network[2].weight, state.best_model[2].weight)


def test_restore_continues_like_uninterrupted_run(tmp_path):
    uninterrupted, resumed = create_state(), create_state()
    uninterrupted.run_step(compute_loss, 0)
    uninterrupted.save(tmp_path / "state.pt")
    resumed.restore(tmp_path / "state.pt")
    for state in (uninterrupted, resumed):
        state.run_step(compute_loss, 0.5)
    assert_close(resumed.ema_model.state_dict(), uninterrupted.ema_model.state_dict(), rtol=0, atol=0)
