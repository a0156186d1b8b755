"""Recurrent cells. `Cell(inputs, hidden)` returns a module, and `module(x, state)` returns the next state.

`x` is `[batch, inputs]`. A state is `[batch, hidden]` or a tuple of such tensors, and starts as zeros. Attribute
paths are the weight names of saved models, so they never change.
"""

from collections.abc import Callable
from typing import Any

from tinygrad import Tensor, nn

type Cell = Callable[[int, int], Callable[[Tensor, Any], Any]]


class GRU:
    """A gated recurrent unit with PyTorch's weight names, gate order and initialization.

    Args:
        inputs: The size of each event's input.
        hidden: The size of the state.
    """

    def __init__(self, inputs: int, hidden: int) -> None:
        bound = hidden**-0.5
        self.weight_ih = Tensor.uniform(3 * hidden, inputs, low=-bound, high=bound)
        self.weight_hh = Tensor.uniform(3 * hidden, hidden, low=-bound, high=bound)
        self.bias_ih = Tensor.uniform(3 * hidden, low=-bound, high=bound)
        self.bias_hh = Tensor.uniform(3 * hidden, low=-bound, high=bound)

    def __call__(self, x: Tensor, state: Tensor) -> Tensor:
        """Return the next state, `[batch, hidden]`, from `x`, `[batch, inputs]`, and the previous `state`."""
        input_reset, input_update, input_candidate = x.linear(self.weight_ih.T, self.bias_ih).chunk(3, -1)
        state_reset, state_update, state_candidate = state.linear(self.weight_hh.T, self.bias_hh).chunk(3, -1)
        candidate = (input_candidate + (input_reset + state_reset).sigmoid() * state_candidate).tanh()
        return candidate.lerp(state, (input_update + state_update).sigmoid())


class LSTM:
    """A long short-term memory cell whose forget gate has a bias of one.

    Args:
        inputs: The size of each event's input.
        hidden: The size of each of the two parts of the state, `(output, cell_state)`.
    """

    def __init__(self, inputs: int, hidden: int) -> None:
        self.gates = nn.Linear(inputs + hidden, 4 * hidden)

    def __call__(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the next `(output, cell_state)`, each `[batch, hidden]`, from `x`, `[batch, inputs]`, and `state`."""
        output, cell_state = state
        input_gate, forget_gate, candidate, output_gate = self.gates(x.cat(output, dim=-1)).chunk(4, -1)
        cell_state = (forget_gate + 1).sigmoid() * cell_state + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell_state.tanh(), cell_state


class MinGRU:
    """A minimal gated recurrent unit, whose gate and candidate state depend on the input alone.

    Args:
        inputs: The size of each event's input.
        hidden: The size of the state.
    """

    def __init__(self, inputs: int, hidden: int) -> None:
        self.gate = nn.Linear(inputs, hidden)
        self.fresh = nn.Linear(inputs, hidden)

    def __call__(self, x: Tensor, state: Tensor) -> Tensor:
        """Return the next state, `[batch, hidden]`, from `x`, `[batch, inputs]`, and the previous `state`."""
        return state.lerp(self.fresh(x), self.gate(x).sigmoid())


class TimeEncodedCell:
    """Wraps `cell`, and appends learned cosines of the first input, which is the time since the last event."""

    FREQUENCY_COUNT = 2

    def __init__(self, cell: Cell, input_size: int, hidden_size: int) -> None:
        self.cell = cell(input_size + self.FREQUENCY_COUNT, hidden_size)
        self.waves = nn.Linear(1, self.FREQUENCY_COUNT)

    def __call__(self, x: Tensor, state: object) -> object:
        """Return the wrapped cell's next state, from `x`, `[batch, input_size]`, and the previous `state`."""
        return self.cell(x.cat(self.waves(x[:, :1]).cos(), dim=-1), state)
