"""The address tables over which both backends loop in a matrix product.

The suffixes `_g`, `_m`, `_n` and `_k` name address offsets along the group, row, column and reduction axes.
"""

from collections.abc import Sequence

from attrs import frozen

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.loops import split_axes, stack_columns
from tinymesh.shell.compiler.tiles import TensorView


@frozen(eq=False)
class ContractionAxes:
    """The operands of a product, and a table of address offsets for each axis.

    The table columns are `(left, right, *results)` in `groups`, `(left, *results)` in `rows`, `(right, *results)` in
    `columns`, and `(left, right)` in `terms`.
    """

    left: TensorView
    right: TensorView
    groups: Int64Array
    rows: Int64Array
    columns: Int64Array
    terms: Int64Array


def split_dot_axes(
    output_rows: Int64Array, left: TensorView, right: TensorView, bias: TensorView | None
) -> ContractionAxes:
    """Return the axes of a `dot`, with the results `(output, bias)`. `right` is the weight, or the larger operand."""
    results = output_rows, output_rows if bias is None else bias.addresses
    is_transposed = (left.is_weight, output_rows.shape[1]) > (right.is_weight, output_rows.shape[2])
    return split_contraction_axes(left, right, results, is_transposed=is_transposed)


def split_gradient_axes(offsets: Int64Array, operands: Sequence[TensorView]) -> ContractionAxes:
    """Return the axes of a weight gradient, oriented so that its result, `offsets`, is consecutive along `columns`."""
    has_consecutive_rows = offsets.shape[1] > 1 and offsets[0, 1, 0] - offsets[0, 0, 0] == 1
    is_transposed = offsets.shape[2] == 1 or has_consecutive_rows
    return split_contraction_axes(operands[0], operands[-1], [offsets], is_transposed=is_transposed)


def split_contraction_axes(
    left: TensorView, right: TensorView, results: Sequence[Int64Array], *, is_transposed: bool
) -> ContractionAxes:
    """Return the axes of a product with `[groups, m, n]` `results`. If `is_transposed`, swap the operands."""
    if is_transposed:
        left, right = right, left
        results = [addresses.transpose(0, 2, 1) for addresses in results]
    left_g, left_m, left_k = split_axes(left.addresses)
    right_g, right_n, right_k = split_axes(right.addresses)
    results_g, results_m, results_n = zip(*map(split_axes, results), strict=True)
    return ContractionAxes(
        left,
        right,
        groups=stack_columns(left_g, right_g, *results_g),
        # A sum has one operand, which is both `left` and `right`, and a single result row.
        rows=stack_columns(left_m[: results[0].shape[1]], *results_m),
        columns=stack_columns(right_n, *results_n),
        terms=stack_columns(left_k, right_k),
    )
