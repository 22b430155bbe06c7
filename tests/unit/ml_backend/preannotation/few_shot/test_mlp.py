import numpy as np

from ml_backend.preannotation.few_shot.mlp import Mlp, MlpConfig, compute_standardizing_gains, fit_mlp, sigmoid

INPUTS = np.random.default_rng(0).normal(5, 1, (500, 3)).astype(np.float32)
XOR_TARGETS = (INPUTS[:, :1] > 5) ^ (INPUTS[:, 1:2] > 5)


def fit_xor():
    def compute_loss_gradient(outputs, rows):
        return sigmoid(outputs) - XOR_TARGETS[rows]

    config = MlpConfig(hidden_dim=32, step_count=300, batch_size=64, input_dropout=0)
    return fit_mlp(INPUTS, np.array([3, 3, 0]), np.zeros(1), compute_loss_gradient, config, np.random.default_rng(0))


def test_fit_mlp_learns_nonlinear_function():
    assert ((fit_xor()(INPUTS) > 0) == XOR_TARGETS).mean() > 0.95


def test_fit_mlp_ignores_column_with_zero_gain():
    mlp = fit_xor()
    assert np.array_equal(mlp(INPUTS), mlp(INPUTS * np.float32([1, 1, 100])))


def test_state_dict_round_trip_keeps_outputs():
    mlp = fit_xor()
    assert np.array_equal(Mlp.from_state_dict(mlp.to_state_dict("head"), "head")(INPUTS), mlp(INPUTS))


def test_compute_standardizing_gains_bounds_gain_of_constant_column():
    gains = compute_standardizing_gains(INPUTS * np.float32([1, 1, 0]))
    assert gains[2] < 2 * gains[0]
