"""Transforms that map durations to model inputs of order one, given a typical duration `time_scale`."""

import numpy as np

from tinymesh.fold.common.array_ops import FloatArray


def encode_log_duration(seconds: FloatArray, time_scale: float) -> FloatArray:
    """Return the offset logarithm of `seconds / time_scale`. Negative values count as zero."""
    return np.log(np.maximum(seconds, 0) / time_scale + 0.05)


def encode_signed_duration(seconds: FloatArray, time_scale: float) -> FloatArray:
    """Return `seconds` of either sign on a scale that is linear near zero and logarithmic far from it."""
    return np.arcsinh(seconds * (8 / time_scale))


def encode_linear_duration(seconds: FloatArray, time_scale: float) -> FloatArray:
    """Return `seconds` on a clipped linear scale, so that a head can add and subtract durations."""
    return np.minimum(seconds / (2 * time_scale), 4.0)
