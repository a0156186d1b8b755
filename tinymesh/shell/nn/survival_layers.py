"""The output layers of the survival distributions: quantiles by root finding, and the censored likelihood."""

import math
from typing import override

from tinygrad import Tensor

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.distributions.survival import MAX_RESIDUAL, LossColumn
from tinymesh.shell.nn.context_blocks import GraphInputs
from tinymesh.shell.nn.durations import (
    MIN_PROBABILITY,
    DurationFamily,
    LogLogisticMixture,
    compute_log_cdf,
    compute_log_interval_probability,
)
from tinymesh.shell.nn.output_layers import LogitLayer, LossTerms, OutputLayer
from tinymesh.shell.nn.sample_loss import SampleLoss
from tinymesh.shell.nn.shapes import DecoderSizes, require_shape

INITIAL_OUTPUTS = "initial_outputs"
INITIAL_NEVER_LOGIT = -4.0
MAX_NEVER_LOGIT = 20.0
NEVER_LOGIT_SCALE = 3.0
COMPONENT_LOGIT_SCALE = 10.0
"""These two scales let logits that must become large do so within a short training run."""
COMPETING_COMPONENT_COUNT = 8

SECTION_COUNT = 8
QUANTILE_SEARCH_STEPS = 4
MEDIAN_SEARCH_STEPS = 3
MEDIAN_SEARCH_RADIUS = 8.0
MIN_DENSITY = 0.05
MAX_ERROR_EXPONENT = 16.0

MEDIAN_LOSS_WEIGHT = 10.0
CLASS_LOSS_WEIGHT = 2.0
MAX_TAIL_MASS = 0.3


def find_crossings(
    family: DurationFamily, parameters: Tensor, log_levels: Tensor, radius: float, step_count: int
) -> tuple[Tensor, Tensor]:
    """Return the points within `radius` of zero at which the log survival equals `log_levels`, and the hazard there.

    Both are `[batch, points]`. Each of `step_count` steps narrows a bracket to one of its `SECTION_COUNT` sections,
    which makes a much smaller graph than bisection. The last bracket is interpolated, so that the result is continuous.
    """
    batch_size, point_count = log_levels.shape
    steps = Tensor([float(step) for step in range(1, SECTION_COUNT)])
    lower = Tensor.full((batch_size, point_count), -radius)
    width = 2 * radius
    for _ in range(step_count):
        width /= SECTION_COUNT
        points = (lower.unsqueeze(2) + steps * width).flatten(1)
        log_survival = family.log_survival(parameters, points).reshape(batch_size, point_count, -1)
        lower = lower + width * (log_survival > log_levels.unsqueeze(2)).where(1.0, 0.0).sum(2)
    at_lower, at_upper = family.log_survival(parameters, lower.cat(lower + width, dim=1)).chunk(2, dim=1)
    drop = (at_lower - at_upper).maximum(1e-12)
    return lower + width * ((at_lower - log_levels) / drop).clip(0, 1), drop / width


def take_minimum(left: Tensor, right: Tensor | float) -> Tensor:
    """Return the elementwise minimum, whose gradient is a smaller graph than that of `Tensor.minimum`."""
    return (left < right).where(left, right)


class Curves:
    """A batch of survival curves of `family`, conditioned on no event before the residual `origin`.

    `outputs` holds the family's parameters, and then the logit of the event never occurring. The curves are shifted
    by `estimate`. Every member is `[batch, 1]`.
    """

    def __init__(self, family: DurationFamily, outputs: Tensor, estimate: Tensor | float, origin: Tensor) -> None:
        self.family = family
        self.parameters = outputs[:, :-1]
        self.shift = estimate.unsqueeze(1) if isinstance(estimate, Tensor) else origin * 0
        self.origin = origin
        self.log_origin_survival = self.compute_family_survival(origin)
        self._never_odds = take_minimum(NEVER_LOGIT_SCALE * outputs[:, -1:], MAX_NEVER_LOGIT).exp()
        pending_odds = self.log_origin_survival.exp()
        self.origin_odds = self._never_odds + pending_odds + MIN_PROBABILITY
        self.event_probability = pending_odds / self.origin_odds

    def compute_family_survival(self, position: Tensor) -> Tensor:
        """Return the family's log probability of exceeding the residual `position`."""
        log_survival = self.family.log_survival(self.parameters, position - self.shift)
        return require_shape("log_survival", log_survival, *position.shape)

    def compute_survival_odds(self, position: Tensor) -> Tensor:
        """Return `origin_odds` times the probability of no event before the residual `position`."""
        return self._never_odds + self.compute_family_survival(position).exp() + MIN_PROBABILITY

    def get_median_level(self) -> Tensor:
        """Return the family's log survival at the unconditional median. That is infinite if the level is clipped."""
        return (self.origin_odds / 2 - self._never_odds).maximum(MIN_PROBABILITY).log()

    def compute_outputs(self, levels: tuple[float, ...]) -> tuple[Tensor, Tensor]:
        """Return the residuals `[batch, len(levels)]` of the quantiles given an event, and the `OutputColumn`s."""
        log_levels = [self.log_origin_survival + Tensor([1 - level for level in levels]).log()] if levels else []
        log_levels.append(self.get_median_level())
        crossings, _ = find_crossings(
            self.family, self.parameters, Tensor.cat(*log_levels, dim=1), MAX_RESIDUAL, QUANTILE_SEARCH_STEPS
        )
        residuals = (crossings + self.shift).maximum(self.origin)
        others = self.event_probability.cat(residuals[:, -1:], self.shift, self.parameters, dim=1)
        return residuals[:, :-1], others

    def compute_tail_penalty(self, loss_inputs: Tensor) -> Tensor:
        """Return a penalty on a family whose median is beyond all observed durations.

        No data distinguishes such a tail from the event never occurring, and it would make the quantiles arbitrary.
        """
        end = get_column(loss_inputs, LossColumn.OBSERVATION_END) - self.shift
        log_mass = compute_log_cdf(self.family, self.parameters, end)
        return (math.log(1 - MAX_TAIL_MASS) - log_mass).relu()

    def compute_median_error(self, loss_inputs: Tensor) -> Tensor:
        """Return the censored absolute error of the unconditional median, differentiated implicitly."""
        root, hazard = find_crossings(
            self.family, self.parameters, self.get_median_level(), MEDIAN_SEARCH_RADIUS, MEDIAN_SEARCH_STEPS
        )
        limit = get_column(loss_inputs, LossColumn.CENSORING_POSITION)
        label = get_column(loss_inputs, LossColumn.START) + get_column(loss_inputs, LossColumn.WIDTH) / 2
        median = (root + self.shift).detach()
        is_limited = (median >= limit) | (self.event_probability <= 0.5)
        output_scale = get_column(loss_inputs, LossColumn.OUTPUT_SCALE)
        forecast, actual = (
            get_column(loss_inputs, LossColumn.ERROR_SCALE) * take_minimum(output_scale * x, MAX_ERROR_EXPONENT).exp()
            for x in (is_limited.where(limit, median), take_minimum(label, limit))
        )
        # The survival at a fixed median is 1/2, so a change in it moves the median by that change over the density.
        survival = self.compute_survival_odds(median) / self.origin_odds
        density = (hazard * (1 - self._never_odds / (self.origin_odds / 2)) / 2).maximum(MIN_DENSITY)
        slope = is_limited.where(0, (forecast > actual).where(1.0, -1.0) * forecast * output_scale / density)
        return (forecast - actual).abs().detach() + slope.detach() * (survival - survival.detach())


def get_column(loss_inputs: Tensor, column: LossColumn) -> Tensor:
    """Return `column` of `loss_inputs` as `[batch, 1]`."""
    return loss_inputs[:, column.value : column.value + 1]


def create_initial_outputs(family: DurationFamily) -> Tensor:
    """Return the constant weight that is added to the head's outputs for `family`."""
    parameters = getattr(family, "initial_parameters", [0.0] * family.parameter_count)
    return Tensor([*map(float, parameters), INITIAL_NEVER_LOGIT / NEVER_LOGIT_SCALE]).is_param_(False)


def create_curves(
    layer: OutputLayer, family: DurationFamily, outputs: Tensor, estimate: Tensor | float, inputs: GraphInputs
) -> Curves:
    """Return the curves for the head's `outputs`. The last query column is the residual of the elapsed time."""
    return Curves(family, outputs + layer.modules[INITIAL_OUTPUTS], estimate, inputs["context"][:, -1:])


class DurationLayer(OutputLayer):
    """Outputs the quantiles of a duration and its `OutputColumn`s."""

    trailing_column_count = 1

    def __init__(self, sizes: DecoderSizes, family: DurationFamily | None = None) -> None:
        super().__init__(sizes)
        self.family = self.resolve_family(family)
        self.modules[INITIAL_OUTPUTS] = create_initial_outputs(self.family)

    @classmethod
    @override
    def resolve_family(cls, family: DurationFamily | None) -> DurationFamily:
        if family is None:
            return LogLogisticMixture()
        parameter_count = getattr(family, "parameter_count", None)
        if isinstance(family, type) or not isinstance(parameter_count, int) or not hasattr(family, "log_survival"):
            raise InputError(
                "distribution must be an object with an integer `parameter_count` and a method "
                f"`log_survival(parameters, x)`, such as tinymesh.nn.Weibull(), got {family!r}"
            )
        return family

    @property
    @override
    def width(self) -> int:
        return self.family.parameter_count + 1

    @override
    def __call__(self, outputs: Tensor, estimate: Tensor | float, inputs: GraphInputs) -> Tensor:
        curves = create_curves(self, self.family, outputs, estimate, inputs)
        return Tensor.cat(*curves.compute_outputs(self.sizes.levels), dim=1)

    @override
    def compute_loss_terms(
        self, outputs: Tensor, estimate: Tensor | float, inputs: GraphInputs, loss: SampleLoss
    ) -> LossTerms:
        """Return the negative log-likelihood plus a multiple of the median's error, which sharpens the median."""
        curves = create_curves(self, self.family, outputs, estimate, inputs)
        start = get_column(loss.table, LossColumn.START)
        log_interval = compute_log_interval_probability(
            self.family, curves.parameters, start - curves.shift, get_column(loss.table, LossColumn.WIDTH)
        )
        is_censored = get_column(loss.table, LossColumn.IS_CENSORED) > 0
        log_odds = is_censored.where(curves.compute_survival_odds(start).log(), log_interval)
        log_likelihood = log_odds - curves.origin_odds.log()
        median_loss = MEDIAN_LOSS_WEIGHT * curves.compute_median_error(loss.table)
        return {
            "loss": median_loss - log_likelihood,
            "log_likelihood": log_likelihood,
            "penalty": curves.compute_tail_penalty(loss.table),
        }


class CompetingRisksLayer(LogitLayer):
    """Outputs a logit for each class and the duration's `OutputColumn`s.

    The duration is a mixture. Each component adds its own learned offsets to the class logits, which makes the class
    depend on the duration.
    """

    trailing_column_count = 1

    def __init__(self, sizes: DecoderSizes, family: DurationFamily | None = None) -> None:
        super().__init__(sizes)
        self.family = self.resolve_family(family)
        self.modules[INITIAL_OUTPUTS] = create_initial_outputs(self.family)
        self.modules["component_logits"] = Tensor.zeros(self.family.component_count, sizes.classes)

    @classmethod
    @override
    def resolve_family(cls, family: DurationFamily | None) -> LogLogisticMixture:
        if not isinstance(family, LogLogisticMixture | None):
            raise InputError(
                "distribution must be a LogLogisticMixture for next_node, whose classes depend on its components, "
                f"got {family!r}"
            )
        return family or LogLogisticMixture(COMPETING_COMPONENT_COUNT)

    @property
    @override
    def width(self) -> int:
        return self.sizes.classes + self.family.parameter_count + 1

    @override
    def __call__(self, outputs: Tensor, estimate: Tensor | float, inputs: GraphInputs) -> Tensor:
        curves, class_probabilities = self._split_outputs(outputs, inputs)
        weights = self.family.compute_component_survivals(curves.parameters, curves.origin)[:, 0]
        weights = weights / weights.sum(1, keepdim=True)
        logits = ((weights.unsqueeze(2) * class_probabilities).sum(1) + MIN_PROBABILITY).log()
        return logits.cat(curves.compute_outputs(())[1], dim=1)

    @override
    def compute_loss_terms(
        self, outputs: Tensor, estimate: Tensor | float, inputs: GraphInputs, loss: SampleLoss
    ) -> LossTerms:
        """Return the joint negative log-likelihood plus a multiple of the log loss of the outcome at censoring time."""
        curves, class_probabilities = self._split_outputs(outputs, inputs)
        loss_inputs = loss.table
        codes = Tensor([float(code) for code in range(self.sizes.classes)])
        one_hot = get_column(loss_inputs, LossColumn.CLASS_CODE) == codes
        label_probability = one_hot.unsqueeze(1).where(class_probabilities, 0).sum(2)
        start = get_column(loss_inputs, LossColumn.START)
        limit = get_column(loss_inputs, LossColumn.CENSORING_POSITION)
        width = get_column(loss_inputs, LossColumn.WIDTH)
        interval_masses = self.family.compute_component_masses(curves.parameters, start, width)
        window_masses = self.family.compute_component_masses(
            curves.parameters, curves.origin, (limit - curves.origin).relu()
        )

        def sum_components(masses: Tensor) -> Tensor:
            return (masses.sum(1, keepdim=True) + MIN_PROBABILITY).log() - curves.origin_odds.log()

        is_censored = get_column(loss_inputs, LossColumn.IS_CENSORED) > 0
        log_unresolved = curves.compute_survival_odds(limit).log() - curves.origin_odds.log()
        log_class = sum_components(window_masses * label_probability)
        log_likelihood = is_censored.where(log_unresolved, sum_components(interval_masses * label_probability))
        censored_log_loss = -is_censored.where(log_unresolved, log_class)
        return {
            "loss": CLASS_LOSS_WEIGHT * censored_log_loss - log_likelihood,
            "log_likelihood": log_likelihood,
            "penalty": curves.compute_tail_penalty(loss_inputs),
            "class_log_loss": sum_components(window_masses) - log_class,
        }

    def _split_outputs(self, outputs: Tensor, inputs: GraphInputs) -> tuple[Curves, Tensor]:
        """Return the duration's curves, and each component's class probabilities, `[batch, components, classes]`."""
        class_count = self.sizes.classes
        logits = self.add_log_priors(outputs[:, :class_count], inputs)
        curves = create_curves(self, self.family, outputs[:, class_count:], 0, inputs)
        return curves, (logits.unsqueeze(1) + COMPONENT_LOGIT_SCALE * self.modules["component_logits"]).softmax(2)
