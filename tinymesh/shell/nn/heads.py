"""Heads. `Head(inputs, outputs)` returns a module that maps `[batch, inputs]` to `[batch, outputs]`."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from tinygrad import Tensor, nn

type Head = Callable[[int, int], Callable[[Tensor], Tensor]]


class ZeroInitLinear:
    """A linear layer that is initialized to zero, so that an untrained model forecasts its anchor."""

    def __init__(self, input_size: int, output_size: int) -> None:
        self.weight = Tensor.zeros(output_size, input_size)
        self.bias = Tensor.zeros(output_size)

    def __call__(self, x: Tensor) -> Tensor:
        """Map `x`, `[..., input_size]`, to `[..., output_size]`."""
        return x.linear(self.weight.T, self.bias)


class MLP:
    """A multilayer perceptron whose output layer is initialized to zero.

    Args:
        inputs: The number of input columns.
        outputs: The number of output columns.
        widths: The size of each hidden layer.
        activation: The name of the `Tensor` method that follows each hidden layer.
    """

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int] = (64, 64), activation: str = "relu") -> None:
        sizes = (inputs, *widths)
        self.layers = [nn.Linear(input_size, output_size) for input_size, output_size in pairwise(sizes)]
        self.out = ZeroInitLinear(sizes[-1], outputs)
        self.activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        """Map `x`, `[batch, inputs]`, to `[batch, outputs]`."""
        for layer in self.layers:
            x = getattr(layer(x), self.activation)()
        return self.out(x)
