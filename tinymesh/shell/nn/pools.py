"""Pools. `Pool(width)` returns a module, and `module(slots, mask)` returns `[batch, width]`.

`slots` is `[batch, candidates, width]`. `mask` is `[batch, candidates]`, and is true for the candidates that are
present. The first one always is.
"""

from collections.abc import Callable

from tinygrad import Tensor

from tinymesh.shell.nn.heads import ZeroInitLinear

type PoolModule = Callable[[Tensor, Tensor], Tensor]
type Pool = Callable[[int], PoolModule] | PoolModule


class SoftmaxPool:
    """The mean of the candidates, weighted by the softmax of a learned score.

    Args:
        width: The size of each candidate's encoding.
    """

    def __init__(self, width: int) -> None:
        self.score = ZeroInitLinear(width, 1)

    def __call__(self, slots: Tensor, mask: Tensor) -> Tensor:
        """Pool the `slots`, `[batch, candidates, width]`, for which `mask` is true into `[batch, width]`."""
        weights = mask.where(self.score(slots)[..., 0], -float("inf")).softmax(-1)
        return (weights.unsqueeze(-1) * slots).sum(1)
