"""The output layer of each `Distribution`: from a head's raw outputs to the distribution's parameters."""

from abc import ABC, abstractmethod
from itertools import accumulate
from typing import ClassVar, override

from tinygrad import Tensor

from tinymesh.fold.common.errors import InputError
from tinymesh.shell.nn.context_blocks import GraphInputs
from tinymesh.shell.nn.durations import DurationFamily
from tinymesh.shell.nn.sample_loss import MAX_EXPONENT, SampleLoss
from tinymesh.shell.nn.shapes import DecoderSizes

INITIAL_QUANTILE_SPACING = 0.3

type LossTerms = dict[str, Tensor]
"""Per-sample terms by name, each `[batch, 1]`. Training minimizes "loss" plus any "penalty"."""


class OutputLayer(ABC):
    """A layer of some `sizes`, with the duration `family` of `resolve_family`. `modules` holds its weights by name.

    The layer reads the last `trailing_column_count` query columns, which the head does not.
    """

    trailing_column_count: ClassVar[int] = 0

    def __init__(self, sizes: DecoderSizes, family: DurationFamily | None = None) -> None:
        self.sizes = sizes
        self.modules: dict[str, Tensor] = {}

    @classmethod
    def resolve_family(cls, family: DurationFamily | None) -> DurationFamily | None:
        """Return the family of durations that the layer uses, given the user's `family`."""
        if family is not None:
            raise InputError("distribution= requires a duration or next_node target with the built-in loss")
        return None

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of outputs of the head."""

    @abstractmethod
    def __call__(self, outputs: Tensor, estimate: Tensor | float, inputs: GraphInputs) -> Tensor:
        """Return the distribution's parameters, from the head's `outputs` and the context block's `estimate`."""

    def compute_loss_terms(
        self, outputs: Tensor, estimate: Tensor | float, inputs: GraphInputs, loss: SampleLoss
    ) -> LossTerms:
        """Return the terms of `loss` for the same arguments as `__call__`."""
        return {"loss": loss(self(outputs, estimate, inputs))}


class ResidualLayer(OutputLayer):
    """Outputs a residual of the anchor for each quantile level, or one if there are no levels.

    The head's first output is the median. The others are log spacings between quantiles, so quantiles never cross.
    """

    @property
    @override
    def width(self) -> int:
        return len(self.sizes.levels) or 1

    @override
    def __call__(self, outputs: Tensor, estimate: Tensor | float, inputs: GraphInputs) -> Tensor:
        median = outputs[:, 0] + estimate
        lower_count = sum(level < 0.5 for level in self.sizes.levels)
        spacings = [
            outputs[:, column].clip(-MAX_EXPONENT, MAX_EXPONENT).exp() * INITIAL_QUANTILE_SPACING
            for column in range(1, self.width)
        ]
        lower_offsets = list(accumulate(spacings[:lower_count]))
        upper_offsets = list(accumulate(spacings[lower_count:]))
        detached_median = median.detach()
        lower = (detached_median - offset for offset in reversed(lower_offsets))
        return Tensor.stack(*lower, median, *(detached_median + offset for offset in upper_offsets), dim=1)


class LogitLayer(OutputLayer):
    """Outputs a logit for each class, plus a learned multiple of each block of log priors among the query's columns."""

    def __init__(self, sizes: DecoderSizes, family: DurationFamily | None = None) -> None:
        super().__init__(sizes)
        if sizes.priors:
            self.modules["trust"] = Tensor.ones(sizes.priors // sizes.classes, 1)

    @property
    @override
    def width(self) -> int:
        return self.sizes.classes

    @override
    def __call__(self, outputs: Tensor, estimate: Tensor | float, inputs: GraphInputs) -> Tensor:
        return self.add_log_priors(outputs, inputs)

    def add_log_priors(self, logits: Tensor, inputs: GraphInputs) -> Tensor:
        """Return `logits` plus the weighted log priors, which precede the trailing columns."""
        sizes = self.sizes
        if not sizes.priors:
            return logits
        prior_weights = self.modules["trust"]
        end = sizes.context - self.trailing_column_count
        log_priors = inputs["context"][:, end - sizes.priors : end].reshape(-1, prior_weights.shape[0], sizes.classes)
        return logits + (prior_weights * log_priors).sum(1)
