"""Explanations of forecasts: the candidate actors that each query read, and the effect of each."""

from typing import ClassVar, override

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray, Int64Array
from tinymesh.fold.config.schema import Schema
from tinymesh.fold.index.columns import Queries
from tinymesh.shell.forecasts.tabular import Columns, Tabular, format_preview
from tinymesh.shell.inference.batch_replay import QueryBatch
from tinymesh.shell.inference.predictor import QUERY_CHUNK_SIZE, Predictor, score_batch

PREVIEW_ROW_COUNT = 12
MIN_EFFECT = 1e-12


@frozen(eq=False, repr=False)
class Explanation(Tabular):
    """A table with a row for each query and each actor that it read, nearest first.

    The `actor` was `last_seen` at `last_node`, `age` seconds before the cutoff, and actors usually need `travel`
    seconds from there. `effect` is the forecast minus the forecast without that actor; for classes, it is the total
    variation distance between the two. `weight` is the actor's fraction of the query's absolute effects.
    """

    columns: Columns
    schema: Schema
    time_columns: ClassVar[tuple[str, ...]] = ("cutoff", "last_seen")

    def __len__(self) -> int:
        return len(self.columns["row"])

    @override
    def __repr__(self) -> str:
        return format_preview(self.columns, "actors read", PREVIEW_ROW_COUNT)

    @override
    def table(self) -> Columns:
        """Return the columns by name, with times in ticks."""
        return dict(self.columns)


def explain_queries(predictor: Predictor, queries: Queries, rows: Int64Array) -> Explanation:
    """Explain `queries`, whose indices in the caller's table are `rows`. Occlusion works for any pooling function."""
    spec = predictor.model.feature_spec
    reach = spec.context_reader.get_reach()
    chunks = [explain_chunk(predictor, chunk) for chunk in queries.iterate_chunks(QUERY_CHUNK_SIZE)]
    columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    is_present = columns["event"] != NULL_INDEX
    query_indices = np.nonzero(is_present)[0]
    event_rows = columns["event"][is_present]
    edges = columns["edge"][is_present]
    events = predictor.replay.index.events
    node_names = np.array(events.names.nodes, object)
    ticks_per_second = spec.schema.ticks_per_second
    return Explanation(
        {
            "row": rows[query_indices],
            "node": node_names[columns["node"][query_indices]],
            "cutoff": queries.cutoff[query_indices],
            "actor": np.array(events.names.actors, object)[events.actor[event_rows]],
            "last_node": node_names[events.node[event_rows]],
            "last_seen": events.event_time[event_rows],
            "age": (queries.cutoff[query_indices] - events.event_time[event_rows]) / ticks_per_second,
            "travel": np.where(edges == NULL_INDEX, np.nan, reach.edge_statistics[1][edges] / ticks_per_second),
            "effect": columns["effect"][is_present],
            "weight": columns["weight"][is_present],
        },
        spec.schema,
    )


def explain_chunk(predictor: Predictor, queries: Queries) -> Columns:
    """Return each query's node, and `[queries, candidates]` arrays of the event rows, edges, effects and weights."""
    spec = predictor.model.feature_spec
    reads = predictor.replay.index.read_queries(queries)
    batch = QueryBatch.from_reads(predictor.replay.device, spec, reads)
    candidates = reads.get_candidates()
    reference = compute_forecast_matrix(predictor, batch)
    effects = np.full(candidates.row.shape, np.nan)
    for candidate_index in range(spec.context_reader.optional_candidate_count):
        difference = reference - forecast_without_candidate(predictor, batch, candidate_index)
        effects[:, candidate_index] = difference[:, 0] if difference.shape[1] == 1 else np.abs(difference).sum(1) / 2
    magnitudes = np.where(candidates.row == NULL_INDEX, 0, np.nan_to_num(np.abs(effects)) + MIN_EFFECT)
    return {
        "node": reads.queries.node,
        "event": candidates.row,
        "edge": candidates.edge,
        "effect": effects,
        "weight": magnitudes / np.maximum(magnitudes.sum(1, keepdims=True), MIN_EFFECT),
    }


def forecast_without_candidate(predictor: Predictor, batch: QueryBatch, candidate_index: int) -> FloatArray:
    """Return the forecast matrix of `batch` with the inputs of one candidate set to zero."""
    width = len(predictor.model.feature_spec.column_names["candidates"])
    inputs = batch.buffers.tables.candidates.host[:, candidate_index * width : (candidate_index + 1) * width]
    original_inputs = inputs.copy()
    inputs[:] = 0
    batch.buffers.copy_to_device()
    forecast_matrix = compute_forecast_matrix(predictor, batch)
    inputs[:] = original_inputs
    return forecast_matrix


def compute_forecast_matrix(predictor: Predictor, batch: QueryBatch) -> FloatArray:
    """Return the `[queries, 1]` predictions of `batch`, or its `[queries, classes]` probabilities."""
    forecast = predictor.model.create_forecast(score_batch(predictor.states, batch))
    if forecast.probabilities is None:
        return forecast.prediction[:, None]
    return forecast.probabilities.astype(np.float64)
