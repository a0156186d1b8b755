"""Loop rerolling: converts a table of addresses, with one row for each iteration, to affine loop nests."""

from collections.abc import Iterator

import numpy as np
from attrs import frozen
from toolz import groupby, partition

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.kernel_builder import KernelBuilder
from tinymesh.shell.compiler.kernel_values import Index

type Loop = tuple[int, tuple[int, ...]]
"""An iteration count, and the stride of each address."""


@frozen
class LoopNest:
    """The addresses of the first iteration, and the `loops` from outermost to innermost."""

    start: tuple[int, ...]
    loops: tuple[Loop, ...] = ()


def find_loop_nests(table: Int64Array) -> list[LoopNest]:
    """Return loop nests that together visit each row of `table` once, in any order.

    >>> find_loop_nests(np.array([[0], [1], [2], [10], [11], [12]]))
    [LoopNest(start=(0,), loops=((2, (10,)), (3, (1,))))]
    """
    strides = np.diff(table, axis=0)
    stride_changes = np.append(np.flatnonzero((strides[1:] != strides[:-1]).any(1)) + 1, len(strides))
    runs: list[tuple[Loop, int]] = []
    row = 0
    while row < len(strides):
        last_row = int(stride_changes[stride_changes.searchsorted(row, "right")])
        runs.append(((last_row - row + 1, tuple(strides[row].tolist())), row))
        row = last_row + 1
    nests = [
        LoopNest(outer_nest.start, (*outer_nest.loops, loop))
        for loop, equal_runs in groupby(0, runs).items()
        for outer_nest in find_loop_nests(table[[first_row for _, first_row in equal_runs]])
    ]
    return nests + [LoopNest(tuple(addresses)) for addresses in table[row:].tolist()]


def iterate_rows(builder: KernelBuilder, table: Int64Array) -> Iterator[list[Index]]:
    """Emit loops over the rows of `table`. Yield a row's addresses inside each nest, for the caller to emit a body."""

    def emit_nest(loops: tuple[Loop, ...], offsets: list[Index]) -> Iterator[list[Index]]:
        if not loops:
            yield offsets
            return
        count, strides = loops[0]
        with builder.emit_loop(count) as iteration:
            # Addresses with an equal offset and stride share one expression.
            keys = list(zip(offsets, strides, strict=True))
            inner_offsets = {
                (offset, stride): offset + iteration * stride if stride else offset
                for offset, stride in dict.fromkeys(keys)
            }
            yield from emit_nest(loops[1:], [inner_offsets[key] for key in keys])

    for nest in find_loop_nests(table):
        for offsets in emit_nest(nest.loops, [0] * len(nest.start)):
            yield [offset + start for offset, start in zip(offsets, nest.start, strict=True)]


def iterate_row_blocks(builder: KernelBuilder, table: Int64Array, block_size: int) -> Iterator[list[tuple[Index, ...]]]:
    """Like `iterate_rows`, but yield `block_size` rows at a time, followed by any remaining rows."""
    row_count, column_count = table.shape
    remainder_start = row_count // block_size * block_size
    full_blocks = table[:remainder_start].reshape(-1, block_size * column_count)
    for blocks in full_blocks, table[remainder_start:].reshape(1, -1):
        if blocks.size:
            for addresses in iterate_rows(builder, blocks):
                yield list(partition(column_count, addresses))


def stack_columns(*columns: Int64Array) -> Int64Array:
    """Return the address table whose columns are `columns`."""
    return np.stack(columns, 1)


def split_axes(addresses: Int64Array) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Return separable 3-D `addresses` as base addresses along axis 0, and offsets along axes 1 and 2."""
    origin = addresses[0, 0, 0]
    return addresses[:, 0, 0], addresses[0, :, 0] - origin, addresses[0, 0] - origin


def is_separable(addresses: Int64Array) -> bool:
    """Return whether the 3-D `addresses` are a sum of one term for each axis."""
    bases, row_offsets, column_offsets = split_axes(addresses)
    return np.array_equal(addresses, bases[:, None, None] + row_offsets[:, None] + column_offsets)


def is_affine(addresses: Int64Array) -> bool:
    """Return whether the 3-D `addresses` have a constant stride along each axis."""
    return is_separable(addresses) and not any(np.diff(offsets, 2).any() for offsets in split_axes(addresses))
