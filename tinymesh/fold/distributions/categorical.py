"""The categorical distribution: one logit for each class, trained with cross-entropy."""

from typing import ClassVar, override

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.distributions.distribution import (
    DecodingInputs,
    Distribution,
    LossName,
    QuantileLevels,
    TrainingLabels,
)
from tinymesh.fold.distributions.label_types import ClassLabels
from tinymesh.fold.distributions.link_function import LinkFunction, LossInputs
from tinymesh.fold.evaluation.metrics import Forecast


@frozen
class Categorical(Distribution):
    """A softmax over `classes`. Labels are indexes into `classes`."""

    classes: tuple[str, ...]
    name: ClassVar[str] = "categorical"

    @property
    @override
    def label_type(self) -> ClassLabels:
        return ClassLabels(self.classes)

    @override
    def resolve_levels(self, requested: QuantileLevels | None, default: QuantileLevels) -> QuantileLevels:
        if requested:
            raise InputError(f"quantiles must be None for class labels, which have no quantiles, got {requested}")
        return ()

    @override
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        return LinkFunction(None, 0.0, 1.0, 1.0)

    @override
    def get_loss_name(self, levels: QuantileLevels) -> LossName:
        return "cross_entropy"

    @override
    def create_loss_inputs(self, loss: LossName | None, link: LinkFunction, training: TrainingLabels) -> LossInputs:
        return LossInputs.from_columns(training.labels)

    @override
    def decode_outputs(self, outputs: FloatArray, inputs: DecodingInputs) -> Forecast:
        probabilities = np.subtract(outputs, outputs.max(1, keepdims=True), dtype=np.float32)
        np.exp(probabilities, probabilities)
        probabilities /= probabilities.sum(1, keepdims=True)
        return Forecast.from_probabilities(probabilities)
