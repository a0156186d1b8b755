"""Consistency checks of a loaded model. Kernels do no bounds checking, so every size is verified before they run."""

import math
from collections.abc import Mapping

import numpy as np

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.arms import MAX_QUANTILES
from tinymesh.fold.config.schema import MAX_TICKS
from tinymesh.fold.distributions.survival import SURVIVAL_POINT_COUNT, OutputColumn
from tinymesh.fold.evaluation.conformal import ConformalState
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.fitting import FEATURE_REGISTRIES, select_features
from tinymesh.shell.compiler.ir import OUTPUT, SOURCE_OPS, Graph
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import EMBEDDING, EMBEDDING_INDEX_COUNT, CellGraph, WeightShapes
from tinymesh.shell.inference.model import Model
from tinymesh.shell.storage.requirements import require_equal, require_range, require_unique
from tinymesh.shell.storage.table_validation import validate_series_tables, validate_tables
from tinymesh.shell.streaming.checkpoint import StreamCheckpoint

MIN_GRAPH_SIZE_LIMIT = 2**16
MAX_RESULTS_PER_OPERAND = 16
"""Only a matrix product has more results than operands, so a graph above both limits is not a traced network."""


def validate_model(model: Model) -> None:
    """Raise `InputError` if the features, weights and graphs of `model` do not fit together."""
    validate_tables(model.feature_spec)
    if model.feature_spec.schema.time_axis == "steps":
        validate_series_tables(model.tables, model.feature_spec)
    validate_features(model.feature_spec)
    validate_outputs(model)
    validate_weights(model)
    validate_graph("the head", model.network.head, get_head_input_sizes(model), model.network.shapes)
    for name, cell in model.network.memories:
        validate_cell(name, cell, model)


def validate_features(spec: FeatureSpec) -> None:
    """Check that this release has every feature of `spec`, and that they produce its columns."""
    for registry in FEATURE_REGISTRIES:
        for name in spec.feature_names[registry.name]:
            if name not in registry.features:
                raise InputError(f"the model needs the feature {name!r}, which this release lacks: upgrade tinymesh")
    require_equal("the feature columns", spec.column_names, select_features(spec, spec.feature_names).column_names)


def validate_weights(model: Model) -> None:
    """Check the weights' names and shapes against the network."""
    spec = model.feature_spec
    require_unique("weight names", [name for name, _ in model.network.all_shapes])
    expected_shapes = dict(model.network.all_shapes)
    if model.network.embedding_size:
        expected_shapes[EMBEDDING] = spec.embedding_count, model.network.embedding_size
    require_equal("the weight names", sorted(model.weights), sorted(expected_shapes))
    for name, shape in expected_shapes.items():
        require_equal(f"the shape of the weight {name!r}", model.weights[name].shape, shape)


def validate_outputs(model: Model) -> None:
    """Check the number of the head's outputs, and of the values that decode them."""
    levels = model.quantile_levels
    require_equal("the quantile levels", levels, tuple(sorted(set(levels))[:MAX_QUANTILES]))
    output_count = len(model.feature_spec.distribution.label_type.classes) or len(model.output_levels) or 1
    output_count += validate_survival_graph(model)
    output_sizes = {name: len(ids) for name, ids in model.network.head.outputs.items()}
    require_equal("the outputs of the head", output_sizes, {OUTPUT: output_count})
    if len(model.dispersion) > 2:
        horizon = np.max(model.tables.get("horizon", 1))
        require_range("the number of dispersion parameters", len(model.dispersion), 0, 2 * horizon + 1)
        require_equal("the number of dispersion parameters modulo 2", len(model.dispersion) % 2, 0)
    if model.calibration:
        require_equal("the number of calibration scales", len(model.calibration), len(model.output_levels))
    if len(model.marginal_quantiles):
        require_equal("the number of marginal quantiles", len(model.marginal_quantiles), len(levels))


def validate_survival_graph(model: Model) -> int:
    """Check the survival graph, which only a duration's full distribution has. Return the outputs that it adds."""
    graph = model.survival_graph
    require_equal(
        "the presence of a survival graph", graph is not None, bool(model.feature_spec.distribution.event_grid)
    )
    if graph is None:
        return 0
    column_count = graph.get_source_sizes("input")["context"]
    validate_graph("the survival function", graph, {"context": column_count}, model.network.shapes)
    output_sizes = {name: len(ids) for name, ids in graph.outputs.items()}
    require_equal("the outputs of the survival function", output_sizes, {OUTPUT: SURVIVAL_POINT_COUNT})
    return OutputColumn.PARAMETERS + column_count - SURVIVAL_POINT_COUNT


def get_head_input_sizes(model: Model) -> dict[str, int]:
    """Return the number of floats in each input that inference passes to the head."""
    spec = model.feature_spec
    state_sizes = {name: round_up(cell.state_size) for name, cell in model.network.memories}
    return {
        "context": len(spec.column_names["queries"]),
        "slots": spec.candidate_count * len(spec.column_names["candidates"]),
        EMBEDDING: round_up(model.network.embedding_size),
        "node": state_sizes.get("node", 0),
        "messages": 0 if spec.candidate_count else state_sizes.get("node", 0),
        "actor": state_sizes.get("actor", 0) * spec.candidate_count,
    }


def validate_cell(name: str, cell: CellGraph, model: Model) -> None:
    """Check the cell of the memory `name` against the event features and embeddings of `model`."""
    description = f"the {name} cell"
    if name not in model.feature_spec.context_reader.memory_names:
        raise InputError(f"the model's family has no memory {name!r}")
    require_equal(f"the input size of {description}", cell.input_size, len(model.feature_spec.column_names["events"]))
    require_equal(f"the state size of {description}", cell.state_size, len(cell.step.outputs[OUTPUT]))
    require_range(f"the hidden size of {description}", cell.hidden_size, 1, cell.state_size + 1)
    if cell.embedding_size:
        require_equal(f"the embedding size of {description}", cell.embedding_size, model.network.embedding_size)
    input_sizes = {
        "x": cell.input_size,
        "state": cell.state_size,
        EMBEDDING: EMBEDDING_INDEX_COUNT * round_up(cell.embedding_size),
    }
    validate_graph(description, cell.step, input_sizes, cell.shapes)


def validate_graph(description: str, graph: Graph, input_sizes: Mapping[str, int], shapes: WeightShapes) -> None:
    """Check that `graph` is well formed, and reads only inputs of `input_sizes` and weights of `shapes`."""
    if not graph.is_well_formed:
        raise InputError(f"the graph of {description} is malformed")
    operand_count = sum(ids.size for node in graph.nodes for ids in node.operands)
    result_count = sum(node.size for node in graph.nodes if node.op not in SOURCE_OPS)
    max_result_count = max(MIN_GRAPH_SIZE_LIMIT, MAX_RESULTS_PER_OPERAND * operand_count)
    require_range(f"the number of values in the graph of {description}", result_count, 0, max_result_count + 1)
    require_unique(f"sources of {description}", [(node.op, node.name) for node in graph.nodes if node.op in SOURCE_OPS])
    source_sizes = {"input": input_sizes, "weight": {name: math.prod(shape) for name, shape in shapes}, "noise": {}}
    for node in graph.nodes:
        if node.op in source_sizes:
            expected_size = source_sizes[node.op].get(node.name)
            require_equal(f"the size of the {node.op} {node.name!r} of {description}", node.size, expected_size)


def validate_pending_forecasts(state: ConformalState, model: Model) -> None:
    """Check the length and the integer conditions of each forecast in `state` that awaits its label."""
    output_count = len(model.output_levels) + 1
    for row in filter(None, (row for _, row in state.pending)):
        require_equal("the length of a pending forecast", len(row), output_count + model.label_feedback.condition_count)
        for condition in row[output_count:]:
            require_range("a condition of a pending forecast", condition, -MAX_TICKS, MAX_TICKS)


def validate_checkpoint(checkpoint: StreamCheckpoint, model: Model) -> None:
    """Check the sizes of the states and events of a stream's `checkpoint` against its `model`."""
    spec = model.feature_spec
    events = [*checkpoint.pending_events, *checkpoint.recent_events, *checkpoint.jump_events, *checkpoint.parked_events]
    for name, entries in {"node": checkpoint.memory.nodes, "actor": checkpoint.memory.actors}.items():
        events += [entry.last.event for entry in entries]
        if (cell := model.network.cells.get(name)) is not None:
            for state_size in {len(entry.state.hidden) for entry in entries}:
                require_equal(f"the size of a stored {name} state", state_size, round_up(cell.state_size))
        for input_count in {len(entry.state.inputs) for entry in entries} - {0}:
            require_equal("the number of stored inputs", input_count, len(spec.column_names["events"]))
    for value_count in {len(event.value) if isinstance(event.value, tuple) else 1 for event in events}:
        require_equal("the number of values of a stored event", value_count, spec.value_scaler.width)
    if checkpoint.conformal_state is not None and model.has_adaptive_intervals:
        validate_pending_forecasts(checkpoint.conformal_state, model)
    if checkpoint.mean_step is not None:
        require_range("the mean time step", checkpoint.mean_step, 0, math.inf)
    if checkpoint.before_jump is not None:
        # A series stream stores its steps among the model's tables.
        event_count = len(checkpoint.jump_events) + np.size(model.tables.get("stream_jump_rows", ()))
        require_range("the number of events after a timestamp jump", event_count, 1, math.inf)
        validate_checkpoint(checkpoint.before_jump, model)
