"""Losses. Each maps forecasts, `[batch, outputs]`, and labels, `[batch]`, to a loss for each sample, `[batch]`."""

from collections.abc import Callable, Sequence

from tinygrad import Tensor

type Loss = Callable[[Tensor, Tensor], Tensor]


def huber(outputs: Tensor, target: Tensor, delta: float = 0.25) -> Tensor:
    """Compute the Huber loss.

    Args:
        outputs: `[batch, 1]`: the forecasts.
        target: `[batch]`: the labels.
        delta: The absolute error up to which the loss is half the squared error. Beyond it the loss is linear.

    Returns:
        `[batch]`: the loss of each sample.
    """
    error = (outputs[:, 0] - target).abs()
    return (error < delta).where(error.square() / 2, delta * (error - delta / 2))


def squared_error(outputs: Tensor, target: Tensor) -> Tensor:
    """Compute the squared error, whose minimizer is the mean.

    Args:
        outputs: `[batch, 1]`: the forecasts.
        target: `[batch]`: the labels.

    Returns:
        `[batch]`: the loss of each sample.
    """
    return (outputs[:, 0] - target).square()


def poisson(outputs: Tensor, target: Tensor) -> Tensor:
    """Compute the Poisson negative log-likelihood, up to a constant.

    Args:
        outputs: `[batch, 1]`: the positive means.
        target: `[batch]`: the counts.

    Returns:
        `[batch]`: the loss of each sample.
    """
    return outputs[:, 0] - target * outputs[:, 0].log()


def pinball(outputs: Tensor, target: Tensor, levels: Sequence[float] = (0.1, 0.5, 0.9), band: float = 0.2) -> Tensor:
    """Compute the quantile loss, summed over the levels.

    Args:
        outputs: `[batch, len(levels)]`: the quantile forecasts.
        target: `[batch]`: the labels.
        levels: The quantile level of each column.
        band: The weight of each level other than the median, whose weight is one.

    Returns:
        `[batch]`: the loss of each sample.
    """
    total = target * 0
    for column, level in enumerate(levels):
        residual = target - outputs[:, column]
        total = total + (residual < 0).where(level - 1, level) * residual * (1.0 if level == 0.5 else band)
    return total


def cross_entropy(outputs: Tensor, target: Tensor) -> Tensor:
    """Compute the log loss of a softmax.

    Args:
        outputs: `[batch, classes]`: the logits.
        target: `[batch]`: the index of each sample's class.

    Returns:
        `[batch]`: the loss of each sample.
    """
    one_hot = target.unsqueeze(1) == Tensor([float(code) for code in range(outputs.shape[1])])
    return -one_hot.where(outputs.log_softmax(1), 0).sum(1)
