"""The benchmarked models, written once for PyTorch and JAX. Weights have tinymesh's names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tinymesh.fold.features.candidates import ESTIMATE_COLUMN, PRESENT_COLUMN
from tinymesh.shell.nn.output_layers import INITIAL_QUANTILE_SPACING
from tinymesh.shell.nn.sample_loss import MAX_EXPONENT

type Array = Any
type ArraysByName = Mapping[str, Array]
type State = tuple[Array, ...]

type CellFunction = Callable[[ArrayLibrary, ArraysByName, Array, State, int], State]
"""One cell step. The last argument is the feature axis: 1, or 0 so that SIMD vectors span the batch."""

type ModelFunction = Callable[[ArrayLibrary, ArraysByName, ArraysByName, Array], tuple[Array, Array]]
"""Maps weights, tables and sample rows to the samples' outputs and their summed loss."""

COMPARED_SEQUENCE_STRIDE = 25
"""The stride of the sequences whose states are compared. Comparing all would take longer than the benchmark."""

QUANTILE_LEVELS = 0.1, 0.5, 0.9
QUANTILE_WEIGHTS = 0.2, 1.0, 0.2
HUBER_DELTA = 0.25


@dataclass(frozen=True)
class ScanVariant:
    """An implementation of a scan. `run_scan` is timed, and `compute_outputs` must agree within `tolerance`.

    The outputs are NumPy arrays: the compared states, `[time, sequences, hidden]`, and any weight gradients.
    """

    run_scan: Callable[[], object]
    compute_outputs: Callable[[], tuple[Array, ArraysByName]]
    tolerance: float = 1e-4


@dataclass(frozen=True)
class TrainerVariant:
    """An implementation of training. `run_steps` runs a step for each row of its argument, `[steps, batch]`."""

    run_steps: Callable[[Array], None]
    get_weights: Callable[[], ArraysByName]


@dataclass(frozen=True)
class ArrayLibrary:
    """A peer's array `namespace`, and the functions whose names or signatures differ between the peers."""

    namespace: Any
    sigmoid: Callable[[Array], Array]
    relu: Callable[[Array], Array]
    softmax: Callable[[Array, int], Array]
    detach: Callable[[Array], Array]
    linear: Callable[[Array, Array, Array | None], Array]
    split: Callable[[Array, int, int], State]
    take_rows: Callable[[Array, Array], Array]


def project_gates(library: ArrayLibrary, weights: ArraysByName, suffix: str, inputs: Array, feature_axis: int) -> Array:
    """Apply the cell's linear layer whose weight and bias names end in `suffix`."""
    weight = weights[f"weight_{suffix}"]
    bias = weights[f"bias_{suffix}"]
    return library.linear(inputs, weight, bias) if feature_axis else weight @ inputs + bias[:, None]


def apply_gru(library: ArrayLibrary, weights: ArraysByName, inputs: Array, state: State, feature_axis: int) -> State:
    """Apply one step of `tinymesh.nn.GRU`."""
    (hidden,) = state
    input_gates = project_gates(library, weights, "ih", inputs, feature_axis)
    hidden_gates = project_gates(library, weights, "hh", hidden, feature_axis)
    input_reset, input_update, input_candidate = library.split(input_gates, 3, feature_axis)
    hidden_reset, hidden_update, hidden_candidate = library.split(hidden_gates, 3, feature_axis)
    candidate = library.namespace.tanh(input_candidate + library.sigmoid(input_reset + hidden_reset) * hidden_candidate)
    return (candidate + library.sigmoid(input_update + hidden_update) * (hidden - candidate),)


def apply_lstm(library: ArrayLibrary, weights: ArraysByName, inputs: Array, state: State, feature_axis: int) -> State:
    """Apply one step of tinygrad's `nn.LSTMCell`."""
    hidden, cell_state = state
    input_gates = project_gates(library, weights, "ih", inputs, feature_axis)
    hidden_gates = project_gates(library, weights, "hh", hidden, feature_axis)
    input_gate, forget_gate, candidate, output_gate = library.split(input_gates + hidden_gates, 4, feature_axis)
    tanh = library.namespace.tanh
    cell_state = library.sigmoid(forget_gate) * cell_state + library.sigmoid(input_gate) * tanh(candidate)
    return library.sigmoid(output_gate) * tanh(cell_state), cell_state


CELLS: dict[str, tuple[CellFunction, int]] = {"GRU": (apply_gru, 1), "LSTM": (apply_lstm, 2)}
"""Each cell's step, and the number of arrays in its state."""


def apply_linear(library: ArrayLibrary, weights: ArraysByName, name: str, inputs: Array) -> Array:
    """Apply the linear layer `name`."""
    return library.linear(inputs, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def apply_head_model(
    library: ArrayLibrary, weights: ArraysByName, tables: ArraysByName, rows: Array
) -> tuple[Array, Array]:
    """Apply one tanh hidden layer and the Huber loss."""
    context = library.take_rows(tables["context"], rows)
    hidden = library.namespace.tanh(apply_linear(library, weights, "head.layers.0", context))
    outputs = apply_linear(library, weights, "head.out", hidden)
    error = abs(outputs[:, 0] - library.take_rows(tables["loss_inputs"], rows)[:, 0])
    losses = library.namespace.where(error < HUBER_DELTA, error * error / 2, HUBER_DELTA * (error - HUBER_DELTA / 2))
    return outputs, losses.sum()


def recompute_states(
    library: ArrayLibrary,
    weights: ArraysByName,
    tables: ArraysByName,
    memory: str,
    state_rows: Array,
    depths: Array,
    bptt_length: int,
) -> Array:
    """Recompute the states at `state_rows` from the states stored `bptt_length` events earlier."""
    prefix = f"{memory}."
    cell_weights = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    state = library.take_rows(tables[f"{memory}.states"], (state_rows - bptt_length) * (depths > bptt_length))
    for lag in reversed(range(bptt_length)):
        event_rows = (state_rows - lag) * (depths > lag)
        embedding = sum(
            library.take_rows(weights["embedding"], library.take_rows(tables[f"{memory}.{column}"], event_rows))
            for column in ("node", "category")
        )
        inputs = library.namespace.concatenate(
            [library.take_rows(tables[f"{memory}.inputs"], event_rows), embedding], 1
        )
        state = apply_gru(library, cell_weights, inputs, (state,), 1)[0] * (depths > lag)[:, None]
    return state


def pool_candidates(
    library: ArrayLibrary, weights: ArraysByName, query: Array, candidates: Array, actor_states: Array
) -> Array:
    """Encode each candidate given `query`, and pool them with a null candidate. The last column is the estimate."""
    xp = library.namespace
    inputs = xp.concatenate([candidates, actor_states.reshape(*candidates.shape[:2], -1)], 2)
    query_term = apply_linear(library, weights, "candidates.query", query)[:, None]
    hidden = library.relu(apply_linear(library, weights, "candidates.first", inputs) + query_term)
    hidden = library.relu(apply_linear(library, weights, "candidates.second", hidden))
    estimates = candidates[..., ESTIMATE_COLUMN, None] + apply_linear(library, weights, "candidates.correction", hidden)
    encodings = xp.concatenate([hidden, estimates], 2)
    encodings = xp.concatenate([xp.broadcast_to(weights["candidates.nobody"], encodings[:, :1].shape), encodings], 1)
    is_present = xp.concatenate([xp.ones_like(candidates[:, :1, :1]), candidates[..., PRESENT_COLUMN, None]], 1) > 0
    scores = xp.where(is_present, apply_linear(library, weights, "pool.score", encodings), -xp.inf)
    return (library.softmax(scores, 1) * encodings).sum(1)


def compute_pinball_loss(library: ArrayLibrary, tables: ArraysByName, outputs: Array, loss_inputs: Array) -> Array:
    """Return the weighted pinball loss of `outputs` under an exponential link, summed over the samples."""
    xp = library.namespace
    labels, scale, shift, slope = library.split(loss_inputs, 4, 1)
    residuals = labels - shift - scale * xp.exp((slope * outputs).clip(-MAX_EXPONENT, MAX_EXPONENT))
    levels = tables["quantile_levels"]
    return (xp.where(residuals < 0, levels - 1, levels) * residuals * tables["quantile_weights"]).sum()


def apply_actor_model(
    bptt_length: int, library: ArrayLibrary, weights: ArraysByName, tables: ArraysByName, rows: Array
) -> tuple[Array, Array]:
    """Apply the `actor` arm: two GRU memories, embeddings, pooled candidates, an MLP and the pinball loss."""
    xp = library.namespace
    context, candidates, loss_inputs, nodes, state_rows, depths = (
        library.take_rows(tables[name], rows)
        for name in ("context", "candidates", "loss_inputs", "node", "state_rows", "depths")
    )
    node_states = recompute_states(library, weights, tables, "node", state_rows[:, 0], depths[:, 0], bptt_length)
    actor_states = recompute_states(
        library, weights, tables, "actor", state_rows[:, 1:].reshape(-1), depths[:, 1:].reshape(-1), bptt_length
    )
    query = xp.concatenate([context, library.take_rows(weights["embedding"], nodes), node_states], 1)
    pooled = pool_candidates(library, weights, query, candidates, actor_states)
    hidden = xp.concatenate([query, pooled], 1)
    for name in "head.layers.0", "head.layers.1":
        hidden = library.relu(apply_linear(library, weights, name, hidden))
    raw_outputs = apply_linear(library, weights, "head.out", hidden)
    median = raw_outputs[:, 0] + pooled[:, -1]
    spacings = xp.exp(raw_outputs[:, 1:].clip(-MAX_EXPONENT, MAX_EXPONENT)) * INITIAL_QUANTILE_SPACING
    outputs = xp.stack([library.detach(median) - spacings[:, 0], median, library.detach(median) + spacings[:, 1]], 1)
    return outputs, compute_pinball_loss(library, tables, outputs, loss_inputs)
