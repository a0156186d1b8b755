"""Register-blocked matrix products on CPU tiles."""

from collections.abc import Sequence

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.contraction_axes import split_dot_axes, split_gradient_axes
from tinymesh.shell.compiler.cpu_vectors import VectorLanes, VectorLayout, sum_lanes
from tinymesh.shell.compiler.kernel_builder import ROW_ALIGNMENT
from tinymesh.shell.compiler.kernel_values import Accumulator, Index, Value
from tinymesh.shell.compiler.loops import iterate_row_blocks, iterate_rows
from tinymesh.shell.compiler.tiles import MAX_SPAN, TensorView, Tile, WeightBuffer

ACCUMULATOR_COUNTS = {8: 12, 16: 24}
"""For each SIMD width, the number of accumulators that fit in registers together with the operands."""

MAX_BLOCK_COLUMNS = 12


def choose_block_size(count: int, max_size: int) -> int:
    """Return a block size of at most `max_size`. Prefer a large divisor of `count`, which needs no remainder loop."""
    largest_size = min(max_size, count)
    return next((size for size in range(largest_size, (max_size - 1) // 2, -1) if count % size == 0), largest_size)


def emit_dot(
    layout: VectorLayout,
    tile: Tile,
    output_rows: Int64Array,
    left: TensorView,
    right: TensorView,
    bias: TensorView | None,
) -> None:
    """Implement `Backend.emit_dot`, with one accumulator for each of a block of `n`."""
    builder = layout.builder
    axes = split_dot_axes(output_rows, left, right, bias)
    layout = layout.widen_vectors(2 if builder.vector_width == 8 and len(axes.columns) > 2 else MAX_SPAN)
    max_block_size = min(ACCUMULATOR_COUNTS[builder.vector_width] // layout.span, MAX_BLOCK_COLUMNS)
    block_size = choose_block_size(len(axes.columns), max_block_size)

    def emit_output_row(lanes: VectorLanes, bases: Sequence[Index], row_offsets: Sequence[Index]) -> None:
        left_base, right_base, output_base, bias_base = bases
        left_row, output_row, bias_row = row_offsets
        for block in iterate_row_blocks(builder, axes.columns, block_size):
            biases = (0.0 if bias is None else bias.load(bias_base + bias_row + column, lanes) for *_, column in block)
            accumulators = [Accumulator(builder.broadcast_scalar(value, lanes.width)) for value in biases]
            for left_term, right_term in iterate_rows(builder, axes.terms):
                left_value = axes.left.load(left_base + left_row + left_term, lanes)
                for (column, *_), accumulator in zip(block, accumulators, strict=True):
                    accumulator.add_value(left_value * axes.right.load(right_base + right_term + column, lanes))
            for (_, column, _), accumulator in zip(block, accumulators, strict=True):
                lanes.store(tile, output_base + output_row + column, accumulator.get_value())

    for bases in iterate_rows(builder, axes.groups):
        for row_offsets in iterate_rows(builder, axes.rows):
            for lanes in layout.iterate_vectors():
                emit_output_row(lanes, bases, row_offsets)


def accumulate_weight_gradient(
    layout: VectorLayout, weights: WeightBuffer, offsets: Int64Array, operands: Sequence[TensorView]
) -> None:
    """Implement `Backend.accumulate_weight_gradient`, for a block of `m` by four `n` at a time."""
    builder = layout.builder
    axes = split_gradient_axes(offsets, operands)
    block_size = choose_block_size(len(axes.rows), 3 if builder.vector_width == 8 else 4)

    def emit_block(bases: Sequence[Index], rows: list[tuple[Index, ...]], columns: list[tuple[Index, ...]]) -> None:
        left_base, right_base, output_base = bases
        accumulators = [Accumulator.create_zeros(builder, builder.vector_width, len(columns)) for _ in rows]
        for left_term, right_term in iterate_rows(builder, axes.terms):
            for lanes in layout.iterate_vectors():
                factors = [
                    axes.left.load(left_base + left_term + row, lanes) if len(operands) > 1 else 1 for row, _ in rows
                ]
                for (column, _), *column_accumulators in zip(columns, *accumulators, strict=True):
                    right_value = axes.right.load(right_base + right_term + column, lanes)
                    for accumulator, factor in zip(column_accumulators, factors, strict=True):
                        accumulator.add_value(right_value * factor)
        for (_, row), row_accumulators in zip(rows, accumulators, strict=True):
            quad = sum_lanes(repeat_to_quad([accumulator.get_value() for accumulator in row_accumulators]))
            add_to_gradient(weights, [output_base + row + column for _, column in columns], quad)

    for bases in iterate_rows(builder, axes.groups):
        for columns in iterate_row_blocks(builder, axes.columns, ROW_ALIGNMENT):
            for rows in iterate_row_blocks(builder, axes.rows, block_size):
                emit_block(bases, rows, columns)


def repeat_to_quad(values: list[Value]) -> list[Value]:
    """Repeat `values` cyclically to a length of `ROW_ALIGNMENT`."""
    return (values * ROW_ALIGNMENT)[:ROW_ALIGNMENT]


def add_to_gradient(weights: WeightBuffer, offsets: Sequence[Index], quad: Value) -> None:
    """Add the lanes of `quad` to the gradient at up to four `offsets`. clang merges adjacent loads and stores."""
    gradients = weights.gradients
    assert gradients is not None
    offsets = [weights.shard_offset + weights.offset + offset for offset in offsets]
    previous = [gradients.load(offset) for offset in offsets]
    totals = (quad + gradients.builder.stack_lanes(repeat_to_quad(previous))).split_lanes()
    for offset, total in zip(offsets, totals, strict=False):
        gradients.store(offset, total)
