"""The stored keys of a model file. Format 3 adds optional keys to format 2.

Fields may be renamed; the keys in `store_as` never change.
"""

import math
from typing import Any

import numpy as np
from attrs import evolve, frozen
from toolz import identity

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.evaluation.conformal import LEARNING_RATE
from tinymesh.shell.compiler.ir import Graph, Node
from tinymesh.shell.compiler.parameter_layout import CellGraph, Network
from tinymesh.shell.inference.model import Model, ModelOptions, TrainingSummary
from tinymesh.shell.storage.checkpoint_schema import STREAM_CHECKPOINT
from tinymesh.shell.storage.codecs import (
    BOOLEAN,
    COUNT,
    FINITE_FLOAT,
    FLOAT,
    FLOAT_VECTOR,
    FLOATS,
    FRACTION,
    INTEGER_VECTOR,
    STRING,
    STRINGS,
    Codec,
    Tensors,
    declare_array,
    declare_converted,
    declare_fixed_tuple,
    declare_mapping,
    declare_optional,
    declare_record,
    declare_scalar,
    declare_tuple,
    is_number,
    store_as,
)
from tinymesh.shell.storage.feature_schema import FEATURE_SPEC
from tinymesh.shell.streaming.checkpoint import StreamCheckpoint


@frozen
class StoredModel:
    """The content of a model file. `checkpoint` is None unless a stream was saved."""

    model: Model
    checkpoint: StreamCheckpoint | None = None


SHAPE = declare_tuple(COUNT)
GRAPH_NODES = declare_tuple(declare_fixed_tuple(STRING, COUNT, STRING, declare_tuple(SHAPE)))


def encode_graph(graph: Graph, path: str, tensors: Tensors) -> dict[str, Any]:
    """Store each node as `[op, size, name, operand shapes]`, and all operand and output ids as one tensor."""
    id_arrays = [*(*node.operands for node in graph.nodes), *graph.outputs.values()]
    flat_ids = np.concatenate([ids.ravel() for ids in id_arrays]).astype(np.int32)
    return {
        "nodes": [[node.op, node.size, node.name, [ids.shape for ids in node.operands]] for node in graph.nodes],
        "outputs": {name: len(ids) for name, ids in graph.outputs.items()},
        "constants": graph.constants.tolist(),
        "ids": INTEGER_VECTOR.encode(flat_ids, path, tensors),
    }


def decode_graph(document: dict[str, Any], tensors: Tensors) -> Graph:
    """Invert `encode_graph`."""
    stored_nodes = GRAPH_NODES.decode(document["nodes"], tensors)
    output_sizes = declare_mapping(COUNT).decode(document["outputs"], tensors)
    flat_ids = INTEGER_VECTOR.decode(document["ids"], tensors).astype(np.int64)
    shapes = [*operand_shapes for *_, operand_shapes in stored_nodes] + [(size,) for size in output_sizes.values()]
    sizes = [math.prod(shape) for shape in shapes]
    if sum(sizes) != len(flat_ids):
        raise InputError(f"expected {sum(sizes)} operand and output ids, got {len(flat_ids)}")
    id_arrays = map(np.reshape, np.split(flat_ids, np.cumsum(sizes)[:-1]), shapes, strict=True)
    nodes = tuple(
        Node(op, size, tuple(next(id_arrays) for _ in operand_shapes), name)
        for op, size, name, operand_shapes in stored_nodes
    )
    constants = np.array(FLOATS.decode(document["constants"], tensors), np.float64)
    return Graph(nodes, constants, dict(zip(output_sizes, id_arrays, strict=True)))


def set_series_options(tables: Tensors) -> Tensors:
    """Disable the profile options that release 0.1.0 lacked, in a series model of that release: it has no `horizon`."""
    if "history" not in tables or "horizon" in tables:
        return tables
    return tables | {"causal_event_profiles": np.zeros(1), "cross_fit_day_types": np.zeros(1)}


GRAPH = Codec(encode_graph, decode_graph)
WEIGHT_SHAPES = declare_tuple(declare_fixed_tuple(STRING, SHAPE))
CELL_GRAPH = declare_record(CellGraph)(
    shapes=store_as("shapes", WEIGHT_SHAPES),
    input_size=store_as("inputs", COUNT),
    hidden_size=store_as("hidden", COUNT),
    state_size=store_as("size", COUNT),
    embedding_size=store_as("embedding", COUNT),
    step=store_as("step", GRAPH),
)
CELL_GRAPHS = declare_converted(declare_mapping(CELL_GRAPH), dict, lambda cells: tuple(cells.items()))
NETWORK = declare_record(Network)(
    shapes=store_as("shapes", WEIGHT_SHAPES),
    embedding_size=store_as("embedding", COUNT),
    head=store_as("head", GRAPH),
    memories=store_as("memories", CELL_GRAPHS),
)
TRAINING_SUMMARY = declare_record(TrainingSummary)(
    targets=store_as("targets", COUNT),
    first=store_as("first", FINITE_FLOAT),
    last=store_as("last", FINITE_FLOAT),
    validated_until=store_as("validated_until", FINITE_FLOAT),
)
QUANTILE_LEVEL = declare_scalar("a number between 0 and 1", lambda level: is_number(level) and 0 < level < 1)
TABLES = declare_converted(declare_mapping(declare_array(np.floating)), identity, set_series_options)
FORMAT_2_FEEDBACK = ["node"]
"""Before format 3, intervals adapted only to labels at nodes."""
MODEL_RECORD = declare_record(Model)(
    arm=store_as("arm", STRING),
    seed=store_as("seed", COUNT),
    title=store_as("title", STRING),
    simulated=store_as("simulated", BOOLEAN),
    quantile_levels=store_as("levels", declare_tuple(QUANTILE_LEVEL)),
    calibration=store_as("calibration", FLOATS),
    parameter_count=store_as("parameters", COUNT),
    best_step=store_as("step", declare_optional(COUNT)),
    curve=store_as("curve", declare_tuple(declare_fixed_tuple(COUNT, FLOAT))),
    feature_spec=store_as("features", FEATURE_SPEC),
    network=store_as("network", NETWORK),
    weights=store_as("weights", declare_mapping(declare_array(np.float32))),
    dispersion=store_as("spread", FLOAT_VECTOR),
    marginal_quantiles=store_as("marginal", FLOAT_VECTOR),
    training_summary=store_as("learned", declare_optional(TRAINING_SUMMARY)),
    tables=store_as("tables", TABLES),
    adaptation_rate=store_as("adaptation_rate", FRACTION, omit_if=LEARNING_RATE),
    feedback_names=store_as("feedback", STRINGS, if_absent=FORMAT_2_FEEDBACK, omit_if=FORMAT_2_FEEDBACK),
    longest_duration=store_as("longest_duration", FLOAT, omit_if=math.inf),
    survival_graph=store_as("survival_graph", declare_optional(GRAPH), omit_if=None),
)
FORMAT_1_OPTIONS = ModelOptions(adapts_intervals=False, bounds_by_elapsed_time=False, merges_repeated_events=False)


def restore_model_options(model: Model) -> Model:
    """Set the options of `model`. Format 2 stores a model that was migrated from format 1 with a null `learned`."""
    return evolve(model, options=FORMAT_1_OPTIONS) if model.training_summary is None else model


MODEL = declare_converted(MODEL_RECORD, identity, restore_model_options)
STORED_MODEL = declare_record(StoredModel)(
    model=store_as("model", MODEL),
    checkpoint=store_as("progress", declare_optional(STREAM_CHECKPOINT)),
)
