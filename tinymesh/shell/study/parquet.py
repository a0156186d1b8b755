"""The content of `predictions.parquet`: every scored forecast of a study or a backtest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tinymesh.fold.common.array_ops import FloatArray, Int64Array
from tinymesh.fold.distributions.label_types import ClassLabels, NumericLabels
from tinymesh.fold.evaluation.metrics import DEFAULT_QUANTILE_LEVELS, Forecast
from tinymesh.fold.evaluation.model_selection import SeedResult
from tinymesh.fold.task import Task
from tinymesh.shell.forecasts.formatting import format_quantile_name
from tinymesh.shell.study.results import SplitResult, StudyResult


def serialize_predictions(results: Sequence[StudyResult], *, has_fold_column: bool) -> bytes:
    """Return a Parquet file with a row for each scored label, arm and seed. A fold is an index into `results`."""
    arm_levels = {*entries[0].forecast.quantile_levels for entries in results[0].validation.entries.values()}
    quantile_levels = sorted(arm_levels.union(DEFAULT_QUANTILE_LEVELS))
    tables = (
        create_table(result.task, split, entry, quantile_levels, fold_index if has_fold_column else None)
        for fold_index, result in enumerate(results)
        for split in result.scored_splits
        for entries in split.entries.values()
        for entry in entries
    )
    first_table = next(tables)
    dictionary_columns = [column.name for column in first_table.schema if column.type != pa.float64()]
    buffer = pa.BufferOutputStream()
    with pq.ParquetWriter(
        buffer, first_table.schema, use_dictionary=dictionary_columns, write_statistics=False, store_schema=False
    ) as writer:
        writer.add_key_value_metadata({"simulated": str(results[0].task.simulated).lower()})
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)
    return bytes(buffer.getvalue())


def create_table(
    task: Task, split: SplitResult, entry: SeedResult, quantile_levels: Sequence[float], fold_index: int | None
) -> pa.Table:
    """Return the rows of `split` that the forecast of `entry` covers."""
    forecast = entry.forecast[entry.forecast.is_covered]
    rows = split.rows[entry.forecast.is_covered]
    row_count = len(rows)
    queries = task.queries[rows]
    columns = {
        "split": create_text_column([split.name], np.zeros(row_count)),
        "arm": create_text_column([entry.arm], np.zeros(row_count)),
        "seed": pa.repeat(pa.scalar(entry.seed, pa.int32()), row_count),
        "node": create_text_column(task.events.names.nodes, queries.node),
        "cutoff": queries.cutoff,
    }
    label_columns = LABEL_COLUMN_BUILDERS[task.label_type.name](task, forecast, task.target[rows])
    columns["target"] = label_columns.pop("target")
    columns["prediction"] = label_columns.pop("prediction")
    for level in quantile_levels:
        columns[format_quantile_name(level)] = forecast.quantiles_by_level.get(level, pa.nulls(row_count, pa.float64()))
    columns |= label_columns
    if (task.queries.actor >= 0).any():
        columns["actor"] = create_text_column(task.events.names.actors, queries.actor)
    if task.queries.ahead.any():
        columns["ahead"] = np.ascontiguousarray(queries.ahead)
    if task.censoring is not None:
        is_censored = np.isnan(task.target[rows])
        columns["censored_at"] = create_nullable_column(np.where(is_censored, task.censoring.limit[rows], np.nan))
        no_probability = np.full(row_count, np.nan)
        probability = no_probability if forecast.event_probability is None else forecast.event_probability
        columns["event_probability"] = create_nullable_column(probability)
    if fold_index is not None:
        columns["fold"] = np.full(row_count, fold_index, np.int32)
    return pa.table(columns)


def create_numeric_columns(task: Task, forecast: Forecast, labels: FloatArray) -> dict[str, Any]:
    """Return the columns for numeric `labels`."""
    return {"target": create_nullable_column(labels), "prediction": forecast.prediction}


def create_class_columns(task: Task, forecast: Forecast, labels: FloatArray) -> dict[str, Any]:
    """Return the columns for the class codes `labels`."""
    return {
        "target": create_text_column(task.class_names, labels),
        "prediction": create_text_column(task.class_names, forecast.prediction),
        "target_probability": create_nullable_column(forecast.get_label_probability(labels)),
    }


LABEL_COLUMN_BUILDERS = frozendict({NumericLabels.name: create_numeric_columns, ClassLabels.name: create_class_columns})


def create_nullable_column(values: FloatArray) -> pa.Array:
    """Return `values` with null for NaN."""
    return pa.array(values, mask=np.isnan(values))


def create_text_column(vocabulary: Sequence[object], codes: Int64Array | FloatArray) -> pa.DictionaryArray:
    """Return a dictionary-encoded column of `vocabulary[codes]`, with null for a negative or NaN code."""
    codes = np.nan_to_num(codes, nan=-1)
    dictionary = pa.array(map(str, vocabulary), pa.string())
    return pa.DictionaryArray.from_arrays(codes.astype(np.int32), dictionary, mask=codes < 0)
