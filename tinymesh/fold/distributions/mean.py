"""The conditional mean of a number, trained with the squared error."""

from typing import ClassVar, override

from attrs import frozen

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.distributions.distribution import LossName, QuantileLevels
from tinymesh.fold.distributions.quantiles import RealQuantiles


@frozen
class ConditionalMean(RealQuantiles):
    """A point forecast with the link of `RealQuantiles`."""

    name: ClassVar[str] = "quantiles"

    @override
    def resolve_levels(self, requested: QuantileLevels | None, default: QuantileLevels) -> QuantileLevels:
        if requested:
            raise InputError(f"quantiles must be None for kind='mean', got {requested}: use kind='value' for quantiles")
        return ()

    @override
    def get_loss_name(self, levels: QuantileLevels) -> LossName:
        return "squared_error"
