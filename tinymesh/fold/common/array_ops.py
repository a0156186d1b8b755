"""Array type aliases, and the grouped array operations that the vectorized passes share."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

type Int64Array = NDArray[np.int64]
type Int32Array = NDArray[np.int32]
"""Indices that are stored for every event, at half the memory. Cast to int64 before multiplying."""

type IntArray = NDArray[np.signedinteger[Any]]
type FloatArray = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type BoolArray = NDArray[np.bool_]

NULL_INDEX = -1
"""The index or code of a missing item. It selects the last row of a table, which may be a sentinel row."""


class Mapper(Protocol):
    """The signature of `map` and `Executor.map`, through which a caller parallelizes a pure function."""

    def __call__[T, R](self, function: Callable[[T], R], items: Iterable[T], /) -> Iterator[R]:
        """Apply `function` to each of `items`, preserving their order."""


def map_serially[T, R](function: Callable[[T], R], items: Iterable[T], /) -> Iterator[R]:
    """Apply `function` to each of `items` in the calling thread."""
    return map(function, items)


def gather_rows[T: np.generic](table: NDArray[T], *indices: NDArray[Any]) -> NDArray[T]:
    """Return `table[indices]`, dispatching to the `__gather_rows__` method of an index array that defines one.

    NumPy has no override protocol for index arrays, so code that may be traced symbolically uses this function.
    """
    for index in indices:
        if hook := getattr(index, "__gather_rows__", None):
            return cast("NDArray[T]", hook(table, indices))
    return cast("NDArray[T]", table[indices])


def append_sentinel_row[T: np.generic](table: NDArray[T], fill_value: float) -> NDArray[T]:
    """Return `table` with a last row of `fill_value`, which `NULL_INDEX` selects.

    >>> append_sentinel_row(np.array([5, 6]), 0)[[1, NULL_INDEX]].tolist()
    [6, 0]
    """
    return np.concatenate([table, np.full((1, *table.shape[1:]), fill_value, table.dtype)])


def fill_nan(values: FloatArray, fallback: FloatArray | float) -> FloatArray:
    """Return `values` with each NaN replaced by `fallback`."""
    return np.where(np.isnan(values), fallback, values)


def take_with_default[T: np.generic](column: NDArray[T], rows: IntArray, default: float) -> NDArray[T]:
    """Return `column[rows]` with `default` where `rows` is `NULL_INDEX`, without copying `column`.

    >>> take_with_default(np.array([5, 6]), np.array([1, NULL_INDEX]), 0).tolist()
    [6, 0]
    """
    values: NDArray[T] = (column if len(column) else append_sentinel_row(column, default))[rows]
    values[rows == NULL_INDEX] = default
    return values


def create_constant_column[T: np.generic](row_count: int, value: T) -> NDArray[T]:
    """Return a read-only, zero-stride column that repeats `value` `row_count` times."""
    return np.broadcast_to(value, row_count)


def is_constant_column(column: NDArray[Any]) -> bool:
    """Return whether `column` has zero stride, like the result of `create_constant_column`."""
    return not column.strides[0]


def take_rows[T: np.generic](column: NDArray[T], rows: IntArray | BoolArray | slice) -> NDArray[T]:
    """Return `column[rows]`. This is faster for 2-D columns, and a zero-stride column keeps its zero stride."""
    if isinstance(rows, slice):
        return column[rows]
    is_mask = rows.dtype == bool
    if len(column) and is_constant_column(column):
        row_count = int(np.count_nonzero(rows)) if is_mask else len(rows)
        return np.broadcast_to(column[0], (row_count, *column.shape[1:]))
    return column.compress(rows, 0) if is_mask else column.take(rows, 0)


def concatenate_columns[T: np.generic](first: NDArray[T], second: NDArray[T]) -> NDArray[T]:
    """Concatenate two columns. The result has zero stride if `first` does and `second` repeats its value."""
    if (
        len(first)
        and is_constant_column(first)
        and np.array_equal(np.broadcast_to(first[0], second.shape), second, equal_nan=True)
    ):
        return np.broadcast_to(first[0], (len(first) + len(second), *first.shape[1:]))
    return np.concatenate([first, second])


def mask_to_indexer(mask: BoolArray) -> BoolArray | slice:
    """Return the slice equivalent to `mask` if it selects contiguous rows, which avoids a copy; else `mask`.

    >>> mask_to_indexer(np.array([False, True, True]))
    slice(1, 3, None)
    """
    start = int(mask.argmax()) if len(mask) else 0
    rows = slice(start, start + int(np.count_nonzero(mask)))
    return rows if mask[rows].all() else mask


def argsort_stable(codes: Int64Array) -> Int64Array:
    """Return `np.argsort(codes, kind="stable")` for non-negative `codes`, by sorting packed (code, index) keys.

    >>> argsort_stable(np.array([1, 0, 1, 0])).tolist()
    [1, 3, 0, 2]
    """
    index_bits = len(codes).bit_length()
    if int(codes.max(initial=0)).bit_length() + index_bits > 63:
        return np.argsort(codes, kind="stable")
    keys = codes << index_bits
    keys |= np.arange(len(codes), dtype=np.min_scalar_type(-len(codes)))
    keys.sort()
    keys &= (1 << index_bits) - 1
    return keys


def mark_run_starts(*columns: NDArray[np.generic]) -> BoolArray:
    """Mark the first row, and each row that differs from the previous row in any of `columns`.

    >>> mark_run_starts(np.array([4, 4, 7])).tolist()
    [True, False, True]
    """
    is_start = np.zeros(len(columns[0]), bool)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def mark_duplicates(*columns: NDArray[np.generic]) -> BoolArray:
    """Mark each row that equals an adjacent row in all of `columns`.

    >>> mark_duplicates(np.array([4, 4, 7])).tolist()
    [True, True, False]
    """
    is_start = mark_run_starts(*columns)
    is_unique: BoolArray = is_start & np.append(is_start[1:], True)
    return ~is_unique


def find_previous_occurrence(codes: Int64Array) -> Int64Array:
    """Return the index of the previous occurrence of each of `codes`, or `NULL_INDEX`.

    >>> find_previous_occurrence(np.array([4, 7, 4])).tolist()
    [-1, -1, 0]
    """
    order = argsort_stable(codes)
    previous_rows = np.empty(len(codes), np.int64)
    previous_rows[order] = np.where(mark_run_starts(codes[order]), NULL_INDEX, np.roll(order, 1))
    return previous_rows


def get_run_bounds(is_start: BoolArray) -> tuple[Int64Array, Int64Array]:
    """Return the start index and the length of each run whose first row `is_start` marks."""
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=len(is_start))


def concatenate_ranges(starts: Int64Array, lengths: Int64Array) -> Int64Array:
    """Concatenate `range(start, start + length)` over `starts` and `lengths`.

    >>> concatenate_ranges(np.array([10, 3]), np.array([2, 3])).tolist()
    [10, 11, 3, 4, 5]
    """
    indices: Int64Array = np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
    indices += np.arange(len(indices))
    return indices


def find_sorted(sorted_keys: Int64Array, search_keys: Int64Array) -> Int64Array:
    """Return the index in `sorted_keys` of each of `search_keys`, or `NULL_INDEX` if it is absent.

    >>> find_sorted(np.array([2, 5]), np.array([5, 3])).tolist()
    [1, -1]
    """
    if not len(sorted_keys):
        return np.full(search_keys.shape, NULL_INDEX)
    insertion_index = np.searchsorted(sorted_keys[:-1], search_keys)
    is_match = gather_rows(sorted_keys, insertion_index) == search_keys
    # Branchless, which is faster than `np.where` when matches are unpredictable.
    indices: Int64Array = (insertion_index + 1) * is_match + NULL_INDEX
    return indices


def compute_group_quantiles(
    keys: Int64Array, values: FloatArray, *levels: float
) -> tuple[Int64Array, Int64Array, FloatArray]:
    """Return the sorted unique `keys`, their counts, and the quantiles of their `values`, shaped `[levels, keys]`.

    >>> compute_group_quantiles(np.array([7, 7, 2]), np.array([1.0, 2.0, 5.0]), 0.5)[2].tolist()
    [[5.0, 1.5]]
    """
    value_order = np.argsort(values)
    order = value_order[argsort_stable(keys[value_order])]
    keys = keys[order]
    values = values[order]
    starts, counts = get_run_bounds(mark_run_starts(keys))
    rank = np.outer(levels, counts - 1)
    lower = values[starts + np.floor(rank).astype(np.int64)]
    upper = values[starts + np.ceil(rank).astype(np.int64)]
    return keys[starts], counts, lower + (upper - lower) * (rank % 1)


def create_chunk_slices(row_count: int, chunk_size: int) -> list[slice]:
    """Return consecutive slices of at most `chunk_size` rows that cover `row_count` rows."""
    return [slice(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size)]


def subsample_evenly(rows: Int64Array, max_count: int) -> Int64Array:
    """Return at most `max_count` evenly spaced elements of `rows`.

    >>> subsample_evenly(np.arange(6), 3).tolist()
    [0, 2, 4]
    """
    return rows if len(rows) <= max_count else rows[np.arange(max_count) * len(rows) // max_count]


def partition_by_cost(costs: Int64Array, budget: int) -> list[slice]:
    """Return at least one consecutive slice of rows, such that the `costs` of each sum to about `budget`.

    >>> partition_by_cost(np.array([2, 2, 2, 2]), 4)
    [slice(0, 2, None), slice(2, 4, None)]
    """
    cumulative_costs = np.cumsum(costs[:-1])
    thresholds = np.arange(budget, cumulative_costs[-1:].sum() + 1, budget)
    boundaries = np.unique(cumulative_costs.searchsorted(thresholds)) + 1
    return [slice(*bounds) for bounds in itertools.pairwise([0, *boundaries.tolist(), len(costs)])]


def label_components(node_count: int, sources: Int64Array, destinations: Int64Array) -> Int64Array:
    """Label each node with the smallest node of its weakly connected component.

    >>> label_components(4, np.array([3]), np.array([1])).tolist()
    [0, 1, 2, 1]
    """
    labels = np.arange(node_count)
    while (labels[sources] != labels[destinations]).any():
        endpoint_labels = labels[sources], labels[destinations]
        np.minimum.at(labels, np.maximum(*endpoint_labels), np.minimum(*endpoint_labels))
        while (labels[labels] != labels).any():
            labels = labels[labels]
    return labels
