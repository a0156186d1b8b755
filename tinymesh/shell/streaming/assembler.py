"""The query assembler, which converts what queries read from memory to the inputs of a model's head."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tinymesh.fold.common.array_ops import NULL_INDEX, Float32Array, FloatArray
from tinymesh.fold.features.candidates import CandidateObservations
from tinymesh.fold.features.queries import QueryContext
from tinymesh.fold.index.actor_history import ActorFeatures
from tinymesh.fold.index.columns import Clock, Queries
from tinymesh.fold.memory import Memory
from tinymesh.fold.records import Event, Id
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.scalar_codegen import compile_scalar_function
from tinymesh.shell.inference.executors import ForwardExecutor
from tinymesh.shell.inference.input_buffers import InputBuffers, compute_inputs
from tinymesh.shell.inference.model import Model
from tinymesh.shell.runtime.device import DeviceArray, select_device
from tinymesh.shell.streaming.model_fold import CellState

MAX_CACHED_WORKSPACES = 32
CANDIDATE_FIELD_COUNT = 6
"""The number of scalar fields of `CandidateObservations`, which precede the event features."""


class NodeColumns(NamedTuple):
    """What queries read at their nodes and from their neighbors, as in `QueryContext`. Ages are in ticks."""

    category: NDArray[Any]
    persistence: FloatArray
    age: FloatArray
    latest_inputs: Float32Array
    upstream: FloatArray
    upstream_age: FloatArray


class Workspace:
    """CPU buffers for `query_count` queries, with a separate state row for each node and candidate that is read."""

    def __init__(self, model: Model, query_count: int) -> None:
        device = select_device("CPU")
        network = model.network
        candidate_count = model.feature_spec.candidate_count
        rows = slice(0, query_count)
        candidate_rows = np.arange(query_count * candidate_count).reshape(query_count, candidate_count)
        self.buffers = InputBuffers.create_empty(device, model.feature_spec, query_count)
        self.buffers.set_state_indices(rows, 0, np.arange(query_count)[:, None], 0)
        self.buffers.set_state_indices(rows, 1, candidate_rows, 0)

        def allocate_table(row_count: int, width: int) -> DeviceArray[np.float32]:
            return DeviceArray.create_zeros(device, (row_count, round_up(width)), np.float32)

        message_size = network.head.get_source_sizes("input").get("messages", 0)
        messages = allocate_table(len(self.buffers.tables.state_indices.host), message_size)
        row_counts = {"node": query_count, "actor": candidate_rows.size}
        # Row 0 of a state table is the initial state.
        states = {name: allocate_table(row_counts[name] + 1, cell.state_size) for name, cell in network.memories}
        self.messages = messages.host
        self.states = {name: table.host[1:] for name, table in states.items()}
        self.run_head = ForwardExecutor(
            device,
            network,
            DeviceArray(device, network.flatten_weights(model.weights)),
            evolve(self.buffers.tables, messages=messages),
            {name: (table, table) for name, table in states.items()},
        )
        tables = self.buffers.tables
        candidate_width = candidate_count * len(model.feature_spec.column_names["candidates"])
        self._context = self.buffers.context
        self._candidates = tables.candidates.host[:, :candidate_width]
        self._embedding_rows = tables.state_indices.host[:, 0]

    def write_row(self, index: int, context: Sequence[float], candidates: Sequence[float], embedding_row: int) -> None:
        """Write the inputs of query `index`, as `InputBuffers.write_rows` does but through precomputed views."""
        self._context[index] = context
        self._embedding_rows[index] = embedding_row
        if candidates:
            self._candidates[index] = candidates


class QueryAssembler:
    """Encodes ids and computes head inputs for all stream scorers. It is not thread-safe."""

    def __init__(self, model: Model, clock: Clock) -> None:
        self.model = model
        self.spec = model.feature_spec
        self.clock = clock
        self.event_feature_count = len(self.spec.column_names["events"])
        self.get_workspace = lru_cache(MAX_CACHED_WORKSPACES)(partial(Workspace, model))
        self._node_codes = {name: code for code, name in enumerate(self.spec.vocabulary.nodes)}
        self._category_codes = {name: code for code, name in enumerate(self.spec.vocabulary.categories)}

    def encode_node(self, node: Id) -> int:
        """Return the code of `node`, or the vocabulary size if it is unknown."""
        return self._node_codes.get(node, len(self._node_codes))

    def encode_category(self, event: Event) -> int:
        """Return the code of the categories of `event`, or the vocabulary size if they are unknown."""
        return self._category_codes.get(event.category, len(self._category_codes))

    def round_cutoff(self, cutoff: int) -> int:
        """Return `cutoff` rounded up to the time resolution of the training data."""
        resolution = self.spec.time_resolution
        return -(-cutoff // resolution) * resolution

    def assemble_columns(
        self,
        queries: Queries,
        node_columns: NodeColumns,
        idle_time: FloatArray,
        candidates: CandidateObservations | None,
        actor_features: ActorFeatures | None = None,
    ) -> list[NDArray[Any]]:
        """Return the context, candidate inputs, embedding rows, anchors, statuses and elapsed seconds of `queries`."""
        context = QueryContext.from_reads(self.spec, queries, *node_columns, actor_features)
        return compute_inputs(self.spec, context, idle_time, candidates)

    @cached_property
    def row_function(self) -> Callable[..., list[Any]]:
        """`assemble_columns` for one query, compiled to scalar arithmetic. See `_unpack_columns` for its arguments."""
        return compile_scalar_function(
            self._unpack_columns,
            (4,),
            (len(self.spec.covariate_scaler.center),),
            (2,),
            (5,),
            (self.event_feature_count,),
            (self.spec.candidate_count, CANDIDATE_FIELD_COUNT + self.event_feature_count),
        )

    @cached_property
    def missing_candidate(self) -> Sequence[float]:
        """The row of `candidate_fields` for an absent candidate."""
        return (False, NULL_INDEX, 0, 0, 0, 0.0, *[0.0] * self.event_feature_count)

    def _unpack_columns(
        self,
        query_fields: NDArray[Any],
        covariates: FloatArray,
        plan: FloatArray,
        node_fields: NDArray[Any],
        latest_inputs: Float32Array,
        candidate_fields: NDArray[Any],
    ) -> list[NDArray[Any]]:
        """Call `assemble_columns` with fields that are stacked along the last axis of each argument."""
        cutoff, node, local_time, idle_time = query_fields.T
        category, persistence, age, upstream, upstream_age = node_fields.T
        queries = Queries.from_columns(cutoff, node, local=local_time, known=covariates, plan=plan)
        node_columns = NodeColumns(category, persistence, age, latest_inputs, upstream, upstream_age)
        candidates = None
        if self.spec.candidate_count:
            scalar_fields = candidate_fields.transpose(2, 0, 1)[:CANDIDATE_FIELD_COUNT]
            candidates = CandidateObservations(*[*scalar_fields, candidate_fields[..., CANDIDATE_FIELD_COUNT:]])
        return self.assemble_columns(queries, node_columns, idle_time, candidates)


def compute_idle_time(memory: Memory[CellState], cutoff: int) -> float:
    """Return the ticks from the last event in `memory` to `cutoff`, or NaN if there is none."""
    return math.nan if memory.time is None else cutoff - memory.time
