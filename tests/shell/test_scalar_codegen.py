"""Compiled scalar functions equal the vectorized code that they were traced from."""

import itertools

import numpy as np
import pytest

from tinymesh.fold.baselines.time_of_day import TimeOfDayNeighbors
from tinymesh.fold.common.array_ops import gather_rows
from tinymesh.fold.common.time_units import DAY
from tinymesh.fold.index.columns import Queries
from tinymesh.shell.compiler.scalar_codegen import EXPRESSION_TEMPLATES, compile_scalar_function

FLOAT_EDGE_CASES = (0.0, -0.0, 1.0, -1.0, 0.3, -7.5, 800.0, 1e308, np.inf, -np.inf, np.nan)
NON_FLOAT_OPERANDS = {
    **dict.fromkeys((np.floor_divide, np.remainder), (-7, 3, 86400)),
    **dict.fromkeys((np.bitwise_and, np.bitwise_or, np.invert), (False, True)),
}


@pytest.mark.parametrize("operation", EXPRESSION_TEMPLATES, ids=lambda operation: operation.__name__)
def test_scalar_expression_matches_numpy(operation):
    operand_count = {np.where: 3, np.nan_to_num: 1}.get(operation) or operation.nin
    rows = list(itertools.product(NON_FLOAT_OPERANDS.get(operation, FLOAT_EDGE_CASES), repeat=operand_count))
    compute_row = compile_scalar_function(lambda *columns: [operation(*columns)], *[()] * operand_count)
    with np.errstate(all="ignore"):
        expected = operation(*np.array(rows).T)
    np.testing.assert_allclose([compute_row(*row)[0] for row in rows], expected, rtol=1e-14)


@pytest.mark.parametrize("column_index", [0, -1])
def test_searchsorted_and_gather_rows_match_numpy(column_index):
    sorted_keys = np.array([2, 5, 9])
    table = np.arange(24.0).reshape(4, 3, 2)[:, ::-1]

    def compute_columns(keys, column_indices):
        return [gather_rows(table, np.searchsorted(sorted_keys, keys), column_indices)]

    compute_row = compile_scalar_function(compute_columns, (), ())
    (expected,) = compute_columns(np.arange(11), np.full(11, column_index))
    assert [compute_row(key, column_index)[0] for key in range(11)] == expected.tolist()


@pytest.mark.parametrize("max_open_seconds", [0, DAY])
def test_compiled_time_of_day_medians_match_the_vectorized_ones(max_open_seconds):
    rng = np.random.default_rng(0)
    queries = Queries.from_columns(rng.integers(3 * DAY, size=300) * 3, rng.integers(3, size=300))
    labels = rng.integers(900, size=300) * 1.0
    neighbors = TimeOfDayNeighbors.from_labels(queries, labels, rng.random((300, 2)) * max_open_seconds)
    nodes = rng.integers(4, size=200)
    local_seconds = rng.integers(14 * DAY, size=200)
    compute_row = compile_scalar_function(lambda *columns: neighbors.compute_medians(*columns, 7200), (), ())
    expected = neighbors.compute_medians(nodes, local_seconds, 7200).T
    assert 0.1 < np.isnan(expected).mean() < 0.9
    np.testing.assert_array_equal(list(map(compute_row, nodes.tolist(), local_seconds.tolist(), strict=True)), expected)


def test_string_operand_is_rejected_instead_of_becoming_source_code():
    with pytest.raises(TypeError, match="operand must be a variable or a number"):
        compile_scalar_function(lambda column: [column - "print(1)"], ())
