"""Families of duration distributions, for `distribution=`.

A family describes `x`, the logarithm of a duration, standardized so that the baseline's forecast is at zero and its
typical error is below one. It has an integer `parameter_count` and a method `log_survival(parameters, x)`,
which maps `[batch, parameter_count]` and `[batch, points]` to the `[batch, points]` log probabilities of exceeding
`x`. The parameters are unconstrained, and start at zero or at its optional list `initial_parameters`.
tinymesh adds the probability that the event never occurs,
the censoring, the conditioning on elapsed time, and the quantiles.
"""

from typing import Protocol

from attrs import field, frozen, validators
from tinygrad import Tensor

MIN_PROBABILITY = 1e-30
LOG_SCALE_RANGE = (-7.0, 3.0)
MIN_DIFFERENCE_WIDTH = 0.02
"""A narrower interval is widened to this before survivals are subtracted, since float32 would lose the difference."""
SERIES_LIMIT = 0.01


class DurationFamily(Protocol):
    """A family of distributions of the standardized log duration."""

    @property
    def parameter_count(self) -> int:
        """The number of head outputs that parameterize one distribution."""

    def log_survival(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Return `[batch, points]`: the log probability of exceeding each point of `x`, given `parameters`."""


@frozen
class Weibull:
    """The Weibull distribution, whose logarithm has a location and a scale."""

    parameter_count = 2

    def log_survival(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Return `[batch, points]`: the log probability of exceeding `x`, given `parameters`, `[batch, 2]`."""
        location, log_scale = parameters.chunk(2, dim=1)
        return -((x - location) * (-log_scale).exp()).minimum(4.0).exp()


@frozen
class LogLogisticMixture:
    """A mixture of log-logistic distributions, which is the default family.

    Args:
        component_count: The number of components. Each has a weight, a location and a scale.
    """

    component_count: int = field(default=4, validator=[validators.instance_of(int), validators.ge(1)])

    @property
    def parameter_count(self) -> int:
        """The number of head outputs that parameterize one mixture."""
        return 3 * self.component_count

    @property
    def initial_parameters(self) -> list[float]:
        """The parameters of an untrained model, whose outer components are wide and light."""
        positions = [(2 * index + 1) / self.component_count - 1 for index in range(self.component_count)]
        logits = [-abs(position) for position in positions]
        locations = [1.5 * position * abs(position) for position in positions]
        return [*logits, *locations, *(1.5 * abs(position) - 2.0 for position in positions)]

    def log_survival(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Return `[batch, points]`: the log probability of exceeding `x`, given `[batch, parameter_count]`."""
        return (self.compute_component_survivals(parameters, x).sum(2) + MIN_PROBABILITY).log()

    def log_cdf(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Return `[batch, 1]`: the log probability of not exceeding `x`, which is `[batch, 1]`."""
        weight, location, inverse_scale = split_mixture_parameters(parameters)
        return ((weight * ((x - location) * inverse_scale).sigmoid()).sum(1, keepdim=True) + MIN_PROBABILITY).log()

    def log_interval_probability(self, parameters: Tensor, start: Tensor, width: Tensor) -> Tensor:
        """Return `[batch, 1]`: the log probability of the interval of `width` from `start`, both `[batch, 1]`."""
        return (self.compute_component_masses(parameters, start, width).sum(1, keepdim=True) + MIN_PROBABILITY).log()

    def compute_component_survivals(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Return `[batch, points, components]`: each component's weight times its probability of exceeding `x`."""
        weight, location, inverse_scale = (part.unsqueeze(1) for part in split_mixture_parameters(parameters))
        return weight * ((location - x.unsqueeze(2)) * inverse_scale).sigmoid()

    def compute_component_masses(self, parameters: Tensor, start: Tensor, width: Tensor) -> Tensor:
        """Return `[batch, components]`: each one's weight times its probability of the interval."""
        weight, location, inverse_scale = split_mixture_parameters(parameters)
        lower = (start - location) * inverse_scale
        span = width * inverse_scale
        return weight * (-lower).sigmoid() * (lower + span).sigmoid() * compute_one_minus_exp(span)


def split_mixture_parameters(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each component's weight, location and inverse scale."""
    logits, location, log_scale = parameters.chunk(3, dim=1)
    return logits.softmax(1), location, (-log_scale.clip(*LOG_SCALE_RANGE)).exp()


def compute_one_minus_exp(x: Tensor) -> Tensor:
    """Return `1 - exp(-x)` for non-negative `x`, by its series where the subtraction would cancel."""
    return (x < SERIES_LIMIT).where(x * (1 - x / 2), 1 - (-x).exp())


def compute_log_cdf(family: DurationFamily, parameters: Tensor, x: Tensor) -> Tensor:
    """Return `[batch, 1]`: the log probability of not exceeding `x`, by the `family`'s own method if it has one."""
    if (method := getattr(family, "log_cdf", None)) is not None:
        log_probability: Tensor = method(parameters, x)
        return log_probability
    return (compute_one_minus_exp(-family.log_survival(parameters, x)) + MIN_PROBABILITY).log()


def compute_log_interval_probability(
    family: DurationFamily, parameters: Tensor, start: Tensor, width: Tensor
) -> Tensor:
    """Return `[batch, 1]`: the log probability of an interval, by the `family`'s own method if it has one."""
    if (method := getattr(family, "log_interval_probability", None)) is not None:
        log_probability: Tensor = method(parameters, start, width)
        return log_probability
    wide = width.maximum(MIN_DIFFERENCE_WIDTH)
    wide_start = start - (wide - width) / 2
    lower, upper = family.log_survival(parameters, wide_start.cat(wide_start + wide, dim=1)).chunk(2, dim=1)
    return lower + (compute_one_minus_exp((lower - upper).relu()) * (width / wide) + MIN_PROBABILITY).log()
