"""A loss function bound to the labels and link constants of a batch."""

from functools import partial

from attrs import frozen
from tinygrad import Tensor

from tinymesh.fold.distributions.distribution import LossName
from tinymesh.shell.nn import losses
from tinymesh.shell.nn.losses import Loss
from tinymesh.shell.nn.shapes import require_shape

MAX_EXPONENT = 8.0


@frozen(eq=False)
class SampleLoss:
    """`loss` for quantiles at `levels`. `table` and `exponential` are those of the batch's `LossInputs`."""

    loss: LossName | Loss
    levels: tuple[float, ...]
    table: Tensor
    exponential: bool

    def __call__(self, outputs: Tensor) -> Tensor:
        """Return `[batch, 1]`: the loss of the forecasts that `table` makes of `outputs`."""
        labels, scale, shift, output_scale = self.table.split(1, dim=1)
        scaled = output_scale * outputs
        if self.exponential:
            scaled = scaled.clip(-MAX_EXPONENT, MAX_EXPONENT).exp()
        sample_losses = self._resolve_function()(shift + scale * scaled, labels[:, 0])
        if isinstance(sample_losses, Tensor) and sample_losses.shape == labels.shape:
            return sample_losses
        return require_shape("a loss", sample_losses, labels.shape[0]).unsqueeze(1)

    def _resolve_function(self) -> Loss:
        """Return the custom loss, or the built-in one of that name."""
        if not isinstance(self.loss, str):
            return self.loss
        built_in_losses: dict[str, Loss] = {
            "huber": losses.huber,
            "poisson": losses.poisson,
            "cross_entropy": losses.cross_entropy,
            "pinball": partial(losses.pinball, levels=self.levels),
            "squared_error": losses.squared_error,
        }
        return built_in_losses[self.loss]
