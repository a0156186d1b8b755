"""The link function between a head's outputs and the labels, as in a generalized linear model."""

from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import Float32Array, FloatArray

MAX_LOG_RESIDUAL = 30.0
MIN_LOG_SCALE = 1e-3
OFFSET_DIVISOR = 20
"""The offset of a logarithmic link is a typical duration divided by this."""


@frozen(eq=False)
class LossInputs:
    """The per-sample constants of a loss, which compares `label` with `shift + scale * f(output_scale * output)`.

    `table` is `[samples, 4]` with the columns label, scale, shift and output scale. `f` is `exp` if `exponential`,
    and otherwise the identity. A survival distribution defines other columns.
    """

    table: FloatArray | Float32Array
    exponential: bool

    @classmethod
    def from_columns(
        cls,
        labels: FloatArray,
        scale: FloatArray | float = 1,
        shift: FloatArray | float = 0,
        output_scale: float = 1,
        *,
        exponential: bool = False,
    ) -> Self:
        """Broadcast `scale`, `shift` and `output_scale` against `labels`, and stack the four columns."""
        return cls(np.stack(np.broadcast_arrays(labels, scale, shift, output_scale), 1), exponential)


@frozen
class LinkFunction:
    """The space in which a head predicts the residual of its anchor.

    The space is `log(label + offset)`, or the label itself if `offset` is None. `center` and `scale` standardize it.
    One unit of a head's output is `output_scale` units of the space.
    """

    offset: float | None
    center: float
    scale: float
    output_scale: float

    @classmethod
    def fit_logarithmic(cls, labels: FloatArray, offset: float) -> Self:
        """Fit the link `log(labels + offset)` to non-negative `labels`."""
        log_labels = np.log(labels + offset)
        deviation = float(log_labels.std())
        scale = deviation if deviation > MIN_LOG_SCALE else 1.0
        return cls(offset, float(log_labels.mean()), scale, scale)

    @classmethod
    def fit_linear(cls, labels: FloatArray, anchor: FloatArray) -> Self:
        """Fit the identity link to `labels` of either sign. `output_scale` is the MAE of `anchor`."""
        center = float(np.median(labels))
        scale = float(np.abs(labels - center).mean()) or 1.0
        return cls(None, center, scale, float(np.abs(labels - anchor).mean()) or scale)

    def standardize_values(self, values: FloatArray) -> FloatArray:
        """Return `values`, which are in the labels' unit, as a model input."""
        if self.offset is None:
            return np.arcsinh((values - self.center) / self.scale)
        return (np.log(np.maximum(values, 0) + self.offset) - self.center) / self.scale

    def encode_forecast(self, forecast: FloatArray, anchor: FloatArray) -> FloatArray:
        """Return a baseline's `forecast` as a model input. The identity link encodes it relative to `anchor`."""
        if self.offset is None:
            return np.arcsinh(self.compute_residual(forecast, anchor))
        return self.standardize_values(forecast)

    def compute_residual(self, values: FloatArray, anchor: FloatArray) -> FloatArray:
        """Return the head outputs that would forecast `values`, given `anchor`."""
        if self.offset is None:
            return (values - anchor) / self.output_scale
        return np.log((values + self.offset) / (anchor + self.offset)) / self.output_scale

    def apply_residual(self, outputs: FloatArray, anchor: FloatArray) -> FloatArray:
        """Return the forecasts for head `outputs`. This is the inverse of `compute_residual`."""
        if self.offset is None:
            return anchor + outputs * self.output_scale
        relative_change: FloatArray = np.expm1(np.minimum(outputs * self.output_scale, MAX_LOG_RESIDUAL))
        return anchor + (anchor + self.offset) * relative_change

    def create_residual_loss_inputs(self, labels: FloatArray, anchor: FloatArray) -> LossInputs:
        """Return inputs for a loss that compares raw head outputs with the residuals of `labels`."""
        return LossInputs.from_columns(self.compute_residual(labels, anchor))

    def create_scaled_loss_inputs(self, labels: FloatArray, anchor: FloatArray, unit: FloatArray | float) -> LossInputs:
        """Return inputs for a loss that compares decoded forecasts with `labels`, both divided by `unit`."""
        if self.offset is None:
            return LossInputs.from_columns(labels / unit, 1 / unit, anchor / unit, self.output_scale)
        scale = (anchor + self.offset) / unit
        return LossInputs.from_columns(labels / unit, scale, -self.offset / unit, self.output_scale, exponential=True)
