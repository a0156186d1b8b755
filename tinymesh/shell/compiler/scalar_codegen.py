"""Compilation of vectorized NumPy code into scalar Python code for one row.

A NumPy call costs about as much as 50 scalar additions, which would dominate a stream's latency. Code that batch
and streaming inference share is therefore written once, for columns, and traced here with symbolic arrays.
Traced code must not branch on its rows, and must index tables with `gather_rows`.
"""

import math
import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

EXPRESSION_TEMPLATES: Mapping[Callable[..., Any], str] = {
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.divide: "{0} / {1} if {1} else {0} * copysign(inf, {1})",
    np.floor_divide: "{0} // {1}",
    np.remainder: "{0} % {1}",
    np.negative: "-{0}",
    np.absolute: "abs({0})",
    np.maximum: "{0} if {0} > {1} or {0} != {0} else {1}",
    np.minimum: "{0} if {0} < {1} or {0} != {0} else {1}",
    np.less: "{0} < {1}",
    np.less_equal: "{0} <= {1}",
    np.greater: "{0} > {1}",
    np.greater_equal: "{0} >= {1}",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
    np.bitwise_and: "{0} and {1}",
    np.bitwise_or: "{0} or {1}",
    np.invert: "not {0}",
    np.isnan: "{0} != {0}",
    np.log: "log({0}) if {0} > 0 else -inf if {0} == 0 else nan",
    np.log1p: "log1p({0}) if {0} > -1 else -inf if {0} == -1 else nan",
    np.expm1: "inf if {0} > 709.78 else expm1({0})",
    np.arcsinh: "asinh({0})",
    np.sin: "sin({0}) if {0} - {0} == 0 else nan",
    np.cos: "cos({0}) if {0} - {0} == 0 else nan",
    np.where: "{1} if {0} else {2}",
    np.nan_to_num: f"{{0}} if {{0}} - {{0}} == 0 else 0.0 if {{0}} != {{0}} else copysign({sys.float_info.max}, {{0}})",
}
"""Scalar expressions that return NumPy's results without raising. `&`, `|` and `~` apply to booleans only."""


class Variable(str):
    """The name of a generated variable. No other string can enter the generated source."""


class Tape:
    """The traced expressions with their variables, and the global namespace of the generated function."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.namespace: dict[str, Any] = {**vars(math), "bisect_left": bisect_left}

    def emit_expression(self, template: str, *operands: object) -> Variable:
        """Return the variable that holds `template` applied to `operands`, reusing an identical expression."""
        expression = template.format(*map(format_operand, operands))
        return self.variables.setdefault(expression, Variable(f"v{len(self.variables)}"))

    def emit_elementwise(
        self, template: str, operands: Sequence[Any], method: str = "__call__", **options: Any
    ) -> SymbolicArray:
        """Emit `template` for each element of `operands`, with the semantics of the ufunc `method`."""
        input_count = len(operands) if method == "__call__" else 2
        ufunc = np.frompyfunc(partial(self.emit_expression, template), input_count, 1)
        return self.create_array(getattr(ufunc, method)(*map(np.asarray, operands), **options))

    def create_array(self, elements: Any) -> SymbolicArray:
        """Return a symbolic array of `elements`, which are variables or numbers."""
        array = np.asarray(elements, object).view(SymbolicArray)
        array.tape = self
        return array

    def register_table(self, table: NDArray[Any]) -> str:
        """Add a memoryview of `table` to the namespace and return its name."""
        name = f"table{len(self.namespace)}"
        self.namespace[name] = table.data
        return name

    def list_live_assignments(self, result: str) -> list[str]:
        """Return the assignments that the expression `result` depends on, in execution order."""
        live_names = set(re.findall(r"\w+", result))
        assignments = []
        for expression, variable in reversed(self.variables.items()):
            if variable in live_names:
                live_names.update(re.findall(r"\w+", expression))
                assignments.append(f"{variable} = {expression}")
        return assignments[::-1]


def format_operand(operand: object) -> str:
    """Return the source code of a variable, a number, or a nested list of them."""
    if isinstance(operand, list):
        return f"[{', '.join(map(format_operand, operand))}]"
    if not isinstance(operand, Variable | int | float):
        raise TypeError(f"operand must be a variable or a number, got {operand!r}")
    return str(operand)


class SymbolicArray(np.ndarray[Any, Any]):
    """An array of variables. NumPy performs indexing and reshaping, and arithmetic is recorded on `tape`."""

    tape: Tape

    @override
    def __array_finalize__(self, source: Any) -> None:
        self.tape = getattr(source, "tape", None)  # type: ignore[assignment]

    @override
    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, /, *operands: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        return self.tape.emit_elementwise(EXPRESSION_TEMPLATES[ufunc], operands, method, **options)

    @override
    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        tape = self.tape
        array = arguments[0]
        if function is np.stack:
            return tape.create_array(np.stack(list(map(np.asarray, array)), *arguments[1:]))
        if function is np.searchsorted:
            return tape.emit_elementwise(f"bisect_left({tape.register_table(array)}, {{0}})", arguments[1:])
        if function is np.sort:
            return tape.emit_elementwise("{0}[{1}]", [self._emit_rows("sorted({0})"), np.arange(self.shape[-1])])
        if function is np.take_along_axis and arguments[2] == -1:
            return tape.emit_elementwise("{0}[{1}]", [array._emit_rows("{0}"), arguments[1]])
        return tape.emit_elementwise(EXPRESSION_TEMPLATES[function], arguments, **options)

    def __gather_rows__(self, table: NDArray[Any], indices: Sequence[NDArray[Any]]) -> SymbolicArray:
        """Emit `table[indices]`. This is the hook that `gather_rows` dispatches to."""
        row_shape = table.shape[len(indices) :]
        row_axes = tuple(range(-len(row_shape), 0))
        coordinates = [*(np.expand_dims(np.asarray(index), row_axes) for index in indices), *np.indices(row_shape)]
        subscript = ", ".join(["{}"] * table.ndim)
        return self.tape.emit_elementwise(f"{self.tape.register_table(table)}[{subscript}]", coordinates)

    @override
    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        """Emit a cast to an integer `dtype`. Floats of any `dtype` remain double precision."""
        return self.tape.emit_elementwise("int({0})", [self]) if np.dtype(dtype).kind == "i" else self

    def _emit_rows(self, template: str) -> NDArray[Any]:
        rows = self.reshape(-1, self.shape[-1]).tolist()
        variables = [self.tape.emit_expression(template, row) for row in rows]
        return np.array(variables, object).reshape(*self.shape[:-1], 1)


def compile_scalar_function(
    function: Callable[..., Sequence[NDArray[Any]]], *shapes: tuple[int, ...]
) -> Callable[..., Any]:
    """Compile `function`, which maps columns to columns, into a function from one row to one row.

    `shapes` gives the shape of one row of each argument. Rows are Python numbers or sequences of them.

    >>> compute_row = compile_scalar_function(lambda x, pair: [np.maximum(pair - x[:, None], 0), pair.sum(1)], (), (2,))
    >>> compute_row(3, (1.0, 5.0))
    [[0, 2.0], 6.0]
    """
    tape = Tape()
    arguments = [
        tape.create_array([Variable(f"a{index}_{offset}") for offset in range(math.prod(shape))]).reshape(1, *shape)
        for index, shape in enumerate(shapes)
    ]
    parameters = format_operand([argument.tolist()[0] for argument in arguments])
    result = format_operand([column.tolist()[0] for column in function(*arguments)])
    body = [f"{parameters} = row", *tape.list_live_assignments(result), f"return {result}"]
    exec("\n    ".join(["def compute_row(*row):", *body]), tape.namespace)
    scalar_function: Callable[..., Any] = tape.namespace["compute_row"]
    return scalar_function
