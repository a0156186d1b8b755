"""Exponentially decayed sums of counts, which are the only state that series features carry between steps."""

from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import FloatArray

DECAY_TIME_CONSTANTS = (1, 3, 24, 168)
"""The time constant of each sum, in steps."""

DECAY_FACTORS = 1 - 1 / np.array(DECAY_TIME_CONSTANTS)[:, None]
MAX_DECAY_STEPS = 40 * max(DECAY_TIME_CONSTANTS)
"""The age in steps at which a count's weight is below float64 precision."""


@frozen(eq=False)
class DecayedSums:
    """The decayed sums at consecutive cutoffs.

    Attributes:
        cutoff: The first cutoff.
        profile_step: The step of the training series, or of its continuation, that corresponds to `cutoff`.
        sums: Shape `[cutoffs, time constants, nodes]`.
    """

    cutoff: int
    profile_step: int
    sums: FloatArray

    def drop_first(self) -> Self:
        """Return the sums at every cutoff except the first."""
        return type(self)(self.cutoff + 1, self.profile_step + 1, self.sums[1:])

    def take_last(self) -> Self:
        """Return the sums at the last cutoff, copied so that the other rows can be freed."""
        offset = len(self.sums) - 1
        return type(self)(self.cutoff + offset, self.profile_step + offset, self.sums[offset:].copy())


def compute_decayed_sums(counts: FloatArray, initial_sums: FloatArray | float) -> FloatArray:
    """Return the `[steps + 1, time constants, nodes]` sums before each row of `counts` and after the last.

    >>> compute_decayed_sums(np.array([[3.0], [1.0]]), 0)[:, 1, 0].tolist()
    [0.0, 3.0, 3.0]
    """
    sums = np.empty((len(counts) + 1, len(DECAY_TIME_CONSTANTS), counts.shape[1]))
    sums[0] = initial_sums
    for step, step_counts in enumerate(counts):
        sums[step + 1] = sums[step] * DECAY_FACTORS + step_counts
    return sums
