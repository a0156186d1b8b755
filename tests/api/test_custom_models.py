"""Custom cells, pools, heads, losses and estimators, through `fit` and `study`."""

import json
import subprocess
import sys

import attrs
import numpy as np
import pandas as pd
import pytest
from tinygrad import nn

import tinymesh
from tests.api.conftest import FAST_TRAINING
from tests.synthetic_logs import simulate_shuttles
from tinymesh import Arm
from tinymesh.fold import InputError
from tinymesh.nn import LSTM, MinGRU

STREAMING_SCRIPT = """
import json, sys, tinymesh
from tests.synthetic_logs import simulate_shuttles
table = simulate_shuttles()
stream = tinymesh.load(sys.argv[1]).stream()
predictions = []
for row in table["time"].argsort()[:300]:
    stream.observe(table["time"][row], table["stop"][row], actor=table["trip"][row], category=table["line"][row])
    predictions.append(stream.predict(table["stop"][row]).prediction[0])
assert not any("custom_models" in name for name in sys.modules)
print(json.dumps(predictions))"""


class LayerNormCell:
    def __init__(self, input_size, hidden_size):
        self.linear = nn.Linear(input_size + hidden_size, 2 * hidden_size)
        self.norm = nn.LayerNorm(2 * hidden_size)

    def __call__(self, x, state):
        gate, candidate = self.norm(self.linear(x.cat(state, dim=1))).chunk(2, 1)
        return state.lerp(candidate.tanh(), gate.sigmoid())


class LeastSquares:
    def fit(self, reads, labels):
        self.weights = np.linalg.lstsq(np.insert(reads, 0, 1, axis=1), labels, rcond=1e-4)[0]

    def predict(self, reads):
        return np.insert(reads, 0, 1, axis=1) @ self.weights


def compute_masked_mean(slots, mask):
    return (slots * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)


def compute_squared_error(outputs, labels):
    return (outputs[:, 0] - labels).square()


def compute_shifted_error(outputs, labels):
    return (outputs[:, 0] - labels - 10).abs()


ALL_CUSTOM_PARTS = {
    "cell": LayerNormCell,
    "pool": compute_masked_mean,
    "head": nn.Linear,
    "loss": compute_squared_error,
}


@pytest.mark.parametrize(
    ("arm", "options"),
    [
        ("actor/true", {"cell": nn.LSTMCell}),
        ("actor/true", {"hidden": 6, **ALL_CUSTOM_PARTS}),
        ("memory/true", {"cell": LSTM, "pretrain": False, "quantiles": (0.25, 0.75)}),
    ],
)
def test_custom_parts_train_end_to_end_and_stream_without_their_source(task, tmp_path, arm, options):
    untrained, model = (tinymesh.fit(task, arm, **options, **FAST_TRAINING | {"steps": steps}) for steps in (0, 150))
    assert model.best_score < untrained.best_score
    cell_weight_names = [name for name in model.weights if name.startswith(("node.", "actor."))]
    assert cell_weight_names
    assert all((model.weights[name] != untrained.weights[name]).any() for name in cell_weight_names)

    model.save(tmp_path / "model")
    command = [sys.executable, "-c", STREAMING_SCRIPT, tmp_path / "model"]
    streamed = np.array(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
    table = pd.DataFrame(simulate_shuttles())
    queries = table.sort_values("time")[:300].assign(cutoff=lambda frame: frame.time + 1)
    is_last_at_time = ~queries.time.duplicated(keep="last")
    expected = model.predict(table, queries).prediction
    np.testing.assert_allclose(streamed[is_last_at_time], expected[is_last_at_time], rtol=1e-4)


@pytest.mark.parametrize(("loss", "expected_mean"), [(compute_squared_error, 20), (compute_shifted_error, 10)])
def test_custom_loss_uses_label_units_and_determines_the_forecast(loss, expected_mean):
    """A fifth of the values are 100 and the rest are 0, so the median is 0 and the mean is 20."""
    values = np.where(np.random.default_rng(0).random(6000) < 0.2, 100.0, 0.0)
    log = tinymesh.read_events({"t": np.arange(6000), "n": ["a"] * 6000, "v": values}, time="t", node="n", value="v")
    task = tinymesh.next_value(log)
    task = attrs.evolve(task, selection_criteria=attrs.evolve(task.selection_criteria, criteria=("rmse",)))
    model = tinymesh.fit(task, "topology/true", loss=loss, steps=300)
    assert model.predict(task).prediction.mean() == pytest.approx(expected_mean, abs=2.5)


def test_cell_is_trained_through_neighbor_messages():
    """The value at node `b` is the product of the last two values at `a`, and is independent of its own history."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], 3000)
    table = {
        "t": np.concatenate([np.arange(3000) * 10, np.arange(3000) * 10 + 5]),
        "n": np.repeat(["a", "b"], 3000),
        "v": np.concatenate([signs, np.roll(signs, 1) * np.roll(signs, 2)]),
    }
    log = tinymesh.read_events(table, time="t", node="n", value="v")
    queries = pd.DataFrame(table).query("n == 'b'").assign(cutoff=lambda frame: frame.t - 7)
    task = tinymesh.from_queries(log, queries, cutoff="cutoff", node="n", label="v", label_time="t", edges=[("a", "b")])
    model = tinymesh.fit(task, pretrain=False, hidden=2, steps=1500, batch=128, learning_rate=0.02, widths=4)
    assert model.best_score < 0.1


def test_custom_arms_run_with_every_seed_and_control_and_are_reported(task, tmp_path):
    estimator_seeds = []

    def create_estimator(seed):
        estimator_seeds.append(seed)
        return LeastSquares()

    arms = [Arm("minimal", cell=MinGRU), Arm("linear", learner=create_estimator, settings={"steps": 0})]
    result = tinymesh.study(task, arms=arms, seeds=[0, 1], test=True, out=tmp_path, **FAST_TRAINING)
    expected_labels = [f"{arm.name}/{relation}" for arm in arms for relation in ("true", "reverse", "permuted")]
    assert list(result.outcome.validation.entries)[3:] == expected_labels
    assert result.selected == min(("minimal/true", "linear/true"), key=result.score)
    assert result.promoted
    assert sorted(estimator_seeds) == [0, 0, 0, 1, 1, 1]
    assert result.score("linear/true") < 0.8 * result.score("linear/reverse")
    assert result.outcome.get_role("linear/true") == "challenger"
    assert result.outcome.get_role("linear/permuted") == "control"
    protocol = json.loads((tmp_path / "protocol.json").read_text())
    assert protocol["own_parts"]["minimal/true"] == {"cell": "MinGRU", "like": "actor"}
    assert "minimal/true beats each of its controls" in result.report()


def test_study_saves_the_model_of_a_custom_arm(task, tmp_path):
    tinymesh.study(task, arms=Arm("minimal", cell=MinGRU), seeds=[0], out=tmp_path, **FAST_TRAINING)
    assert "node.gate.weight" in tinymesh.load(tmp_path / "model.safetensors").weights


def test_external_estimator_is_scored_but_has_no_model(task):
    arm = Arm("linear", learner=lambda seed: LeastSquares(), settings={"steps": 0})
    result = tinymesh.study(task, arms=arm, seeds=[0], test=True, **FAST_TRAINING)
    assert result.score("linear/true", split="test") < result.score("topology/true", split="test")
    with pytest.raises(InputError, match="no model that tinymesh can run"):
        _ = result.model


def test_parts_passed_to_study_do_not_change_the_incumbent(task):
    result = tinymesh.study(task, arms="memory/true", seeds=[0], head=nn.Linear, **FAST_TRAINING)
    weight_names = {arm: set(run.model.weights) for (arm, _), run in result.outcome.runs.items()}
    assert "head.weight" in weight_names["memory/true"]
    assert "head.out.weight" in weight_names["topology/true"]


INVALID_CALLS = {
    "pool= has no effect": lambda task: tinymesh.fit(task, "memory/true", pool=compute_masked_mean),
    "cell= has no effect": lambda task: tinymesh.study(task, arms="topology/true", cell=MinGRU),
    "cell would have no effect": lambda task: tinymesh.fit(task, cell=MinGRU, actor_hidden=0),
    "memory_steps has no effect": lambda task: tinymesh.fit(task, memory_steps=5),
    "candidates has no effect": lambda task: tinymesh.study(task, arms="memory/true", candidates=2),
    "widths has no effect": lambda task: tinymesh.fit(task, head=nn.Linear, widths=8),
    "must make a cell": lambda task: tinymesh.fit(task, cell=MinGRU(3, 4)),
    "two arms are called": lambda task: tinymesh.study(task, arms=[Arm("a"), Arm("a")]),
    "built-in family's": lambda task: tinymesh.study(task, arms=Arm("actor", cell=MinGRU)),
    "have no pool": lambda task: Arm("a", like="memory", pool=compute_masked_mean),
    "batch must be an integer": lambda task: tinymesh.fit(task, batch=None),
    "anneal must be true or false": lambda task: tinymesh.fit(task, anneal="never"),
    "lower window": lambda task: tinymesh.fit(task, steps=1, hidden=256, window=256, candidates=16),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_or_unused_parts_and_settings_are_rejected(task, message):
    with pytest.raises(InputError, match=message):
        INVALID_CALLS[message](task)
