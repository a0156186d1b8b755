"""The as-of gather kernels, which read the rows of a table that an index selects."""

from collections.abc import Iterable, Sequence

import numpy as np

from tinymesh.shell.compiler.kernel_builder import ROW_ALIGNMENT, KernelBuilder
from tinymesh.shell.compiler.kernel_values import Accumulator, Index, Value
from tinymesh.shell.compiler.loops import iterate_row_blocks

ACCUMULATOR_COUNT = 8
"""The number of vectors of a row that are summed in one pass over a query's messages."""

CPU_QUERIES_PER_JOB = 1024


def count_gather_jobs(vector_width: int, query_count: int, column_count: int) -> int:
    """Return the job count of `emit_weighted_gather`.

    A CPU job is many queries, which avoids false sharing. A GPU job is four columns, which coalesces the accesses.
    """
    if vector_width == 1:
        return query_count * (column_count // ROW_ALIGNMENT)
    return -(-query_count // CPU_QUERIES_PER_JOB)


def emit_weighted_gather(builder: KernelBuilder, column_count: int) -> None:
    """Compute `output[query] = sum(weights[i] * table[rows[i], :column_count] for i in range(*bounds[query:][:2]))`.

    The results are written to `output` starting at `first_row` and `first_column`.
    """
    output, table, weights = (builder.declare_array() for _ in range(3))
    rows, bounds = (builder.declare_index_array() for _ in range(2))
    job_count, query_count, table_width, output_width, first_row, first_column = builder.declare_integers(6)
    width = min(builder.vector_width, ROW_ALIGNMENT)

    def emit_sums(query: Value, column_blocks: Iterable[Sequence[tuple[Index, ...]]]) -> None:
        start, stop = (bounds.load(query + offset).to_index() for offset in range(2))
        for block in column_blocks:
            accumulators = Accumulator.create_zeros(builder, width, len(block))
            with builder.emit_loop(stop - start) as message:
                weight = weights.load(start + message)
                row = rows.load(start + message).to_index()
                for accumulator, (column,) in zip(accumulators, block, strict=True):
                    accumulator.add_value(table.load(row * table_width + column, width) * weight)
            for accumulator, (column,) in zip(accumulators, block, strict=True):
                output.store((first_row + query) * output_width + first_column + column, accumulator.get_value())

    with builder.emit_grid_stride_loop(job_count) as job:
        if builder.vector_width == 1:
            quad_count = column_count // ROW_ALIGNMENT
            columns = [(job % quad_count * ROW_ALIGNMENT + offset,) for offset in range(ROW_ALIGNMENT)]
            emit_sums(job // quad_count, [columns])
            return
        remaining_count = query_count - job * CPU_QUERIES_PER_JOB
        job_size = remaining_count.select_less(CPU_QUERIES_PER_JOB, remaining_count, CPU_QUERIES_PER_JOB)
        with builder.emit_loop(job_size) as query_offset:
            column_table = np.arange(0, column_count, width)[:, None]
            emit_sums(
                job * CPU_QUERIES_PER_JOB + query_offset, iterate_row_blocks(builder, column_table, ACCUMULATOR_COUNT)
            )


def emit_take(builder: KernelBuilder) -> None:
    """Compute `output[query] = table[rows[query]]` for 64-bit elements, which are copied as two int32 words."""
    output, table, rows = (builder.declare_index_array() for _ in range(3))
    (query_count,) = builder.declare_integers(1)
    with builder.emit_grid_stride_loop(query_count) as query:
        row = rows.load(query).to_index()
        for word in range(2):
            output.store(query * 2 + word, table.load(row * 2 + word))
