"""Training: interval calibration, state refreshes, pretraining, the learning rate schedule and imported weights."""

import numpy as np
import pytest
from tinygrad import nn

import tinymesh
from tests.api.conftest import COLUMNS
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh.nn import MinGRU


def create_autoregressive_task(step_count, node_count):
    """Return a `next_value` task with one event per minute at each node, and AR(1) values with coefficient -0.9."""
    rng = np.random.default_rng(0)
    values = np.zeros((step_count, node_count))
    for index in range(1, step_count):
        values[index] = -0.9 * values[index - 1] + rng.normal(size=node_count)
    time_step, node = np.divmod(np.arange(values.size), node_count)
    table = {"time": START_TIME + 60 * time_step, "node": node, "actor": node, "value": values.ravel()}
    return tinymesh.next_value(tinymesh.read_events(table, time="time", node="node", actor="actor", value="value"))


def train_arm(task, arm, **options):
    """Return the `TrainingRun` of `arm` with seed 0, from a study with the settings and parts in `options`."""
    return tinymesh.study(task, arms=arm, seeds=[0], **options).outcome.runs[arm, 0]


def fit_cell_weights(task, steps, **options):
    """Fit `memory/node_local` for `steps` optimizer steps, and return its cell's weights as one vector."""
    model = tinymesh.fit(task, "memory/node_local", steps=steps, batch=256, learning_rate=0.02, **options)
    assert (model.best_step > 0) == (steps > 0)
    return np.concatenate([weight.ravel() for name, weight in model.weights.items() if name.startswith("node.")])


def compute_squared_error(outputs, labels):
    return (outputs[:, 0] - labels).square()


def compute_pytorch_gru_step(weights, inputs, state):
    """Return the next state by the documented equations of `torch.nn.GRU`, whose state dict is `weights`."""
    input_reset, input_update, input_new = np.split(weights["weight_ih_l0"] @ inputs + weights["bias_ih_l0"], 3)
    state_reset, state_update, state_new = np.split(weights["weight_hh_l0"] @ state + weights["bias_hh_l0"], 3)
    reset_gate = 1 / (1 + np.exp(-input_reset - state_reset))
    update_gate = 1 / (1 + np.exp(-input_update - state_update))
    return (1 - update_gate) * np.tanh(input_new + reset_gate * state_new) + update_gate * state


@pytest.fixture(scope="module")
def value_task():
    return create_autoregressive_task(step_count=100, node_count=20)


def test_task_repr_is_a_one_line_summary(task):
    train_count, validation_count, test_count = np.bincount(task.split)
    assert repr(task) == (
        f"Task({task.title!r}, 900 events at 6 nodes; "
        f"targets: train {train_count}, validation {validation_count}, test {test_count})"
    )


def test_default_prediction_interval_excludes_ten_percent_of_labels_on_each_side():
    task = tinymesh.next_gap(tinymesh.read_events(simulate_shuttles(3000), **COLUMNS))
    is_held_out = task.split > 0
    lower, _, upper = tinymesh.fit(task).predict(task).quantiles[is_held_out].T
    labels = task.target[is_held_out]
    assert (labels < lower).mean() == pytest.approx(0.1, abs=0.035)
    assert (labels > upper).mean() == pytest.approx(0.1, abs=0.035)


def test_stored_states_are_refreshed_every_half_epoch(task):
    """A checkpoint also refreshes the states. If each step is half an epoch, more checkpoints must have no effect."""
    settings = {"steps": 60, "batch": 512, "window": 1, "learning_rate": 0.02}
    one_checkpoint = train_arm(task, "actor/true", checkpoints=1, **settings)
    checkpoint_per_step = train_arm(task, "actor/true", checkpoints=60, **settings)
    assert one_checkpoint.model.curve[-1] == checkpoint_per_step.model.curve[-1]


def test_pretraining_reduces_the_validation_error_of_a_memory_arm():
    task = create_autoregressive_task(step_count=600, node_count=300)
    run = train_arm(task, "memory/node_local", steps=0, learning_rate=0.02)
    (_, initial_error), (pretraining_steps, final_error) = run.metadata["encoder_curve"]
    assert pretraining_steps > 50
    assert final_error < 0.7 * initial_error


def test_pretrained_cell_is_frozen_while_the_head_trains(value_task):
    np.testing.assert_array_equal(fit_cell_weights(value_task, 30), fit_cell_weights(value_task, 0))


def test_pretrain_false_trains_the_cell_end_to_end(value_task):
    initial_weights = fit_cell_weights(value_task, 0, pretrain=False)
    assert not np.array_equal(fit_cell_weights(value_task, 30, pretrain=False), initial_weights)


def test_pretrain_false_skips_pretraining(value_task):
    assert "encoder_curve" not in train_arm(value_task, "memory/node_local", steps=0, pretrain=False).metadata


def test_custom_parts_do_not_disable_pretraining(task):
    run = train_arm(task, "memory/node_local", steps=0, cell=MinGRU, head=nn.Linear, loss=compute_squared_error)
    assert "encoder_curve" in run.metadata


def test_annealing_reduces_the_first_and_last_updates(task):
    def compute_error_changes(anneal):
        run = train_arm(task, "topology/true", anneal=anneal, steps=400, checkpoints=400, batch=32, learning_rate=0.02)
        return np.abs(np.diff([error for _, error in run.model.curve]))

    annealed_changes = compute_error_changes(anneal=True)
    constant_rate_changes = compute_error_changes(anneal=False)
    assert annealed_changes[0] < 0.1 * constant_rate_changes[0]
    assert annealed_changes[-10:].mean() < 0.25 * constant_rate_changes[-10:].mean()


def test_imported_pytorch_weights_reproduce_the_pytorch_gru_equations():
    rng = np.random.default_rng(0)
    shapes = {"weight_ih_l0": (15, 2), "weight_hh_l0": (15, 5), "bias_ih_l0": 15, "bias_hh_l0": 15}
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    values = rng.normal(size=(6, 2))
    expected_states = [np.zeros(5)]
    for inputs in values[:-1]:
        expected_states.append(compute_pytorch_gru_step(weights, inputs, expected_states[-1]))
    reads = tinymesh.GruMemory(2, 5, weights=weights).reads(np.arange(6), np.zeros(6, int), values)
    np.testing.assert_allclose(reads.state, expected_states, atol=1e-5)
