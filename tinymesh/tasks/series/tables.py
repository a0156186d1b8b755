"""The typed form of the arrays that a series task or model stores in its `tables` mapping."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import FloatArray, Int64Array
from tinymesh.fold.index.columns import Names
from tinymesh.tasks.io.time_grid import Grid

CAUSAL_EVENT_PROFILES_KEY = "causal_event_profiles"
CROSS_FIT_DAY_TYPES_KEY = "cross_fit_day_types"


@frozen
class ProfileOptions:
    """Which training steps a profile may be fitted on. Only the migration of old model files disables an option.

    Attributes:
        causal_event_profiles: Compare an event with a profile of earlier days only, not the cross-fitted profile.
        cross_fit_day_types: Exclude the held-out days when grouping days into types.
    """

    causal_event_profiles: bool = True
    cross_fit_day_types: bool = True


@frozen(eq=False)
class ProfileSpec:
    """The inputs of the seasonal profile: `[steps, nodes]` training counts, and the season lengths in steps."""

    history: FloatArray
    steps_per_day: int
    period: int
    options: ProfileOptions = ProfileOptions()


@frozen(eq=False)
class SeriesTables:
    """The parameters for reading and featurizing a new series.

    Attributes:
        column_codes: The node code of each column of the training series.
        grid: The time grid of the training series; None if it had no dates.
        profile_spec: None if the series does not hold counts.
        horizon: The number of steps ahead that the profile features cover.
    """

    column_codes: Int64Array
    grid: Grid | None
    profile_spec: ProfileSpec | None
    horizon: int

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, FloatArray]) -> Self | None:
        """Parse the `tables` of a task or model. Return None if they are not those of a series."""
        if "columns" not in arrays:
            return None
        return cls(
            column_codes=arrays["columns"].astype(np.int64),
            grid=Grid(*map(int, arrays["grid"])) if "grid" in arrays else None,
            profile_spec=_parse_profile_spec(arrays) if "history" in arrays else None,
            horizon=int(arrays["horizon"][0]) if "horizon" in arrays else 1,
        )

    def to_arrays(self) -> dict[str, FloatArray]:
        """Return the stored form. An option is stored only if it is disabled."""
        arrays: dict[str, FloatArray] = {}
        if (spec := self.profile_spec) is not None:
            arrays["history"] = spec.history
            arrays["steps"] = np.array([spec.steps_per_day, spec.period], np.float64)
            arrays["horizon"] = np.array([self.horizon], np.float64)
            if not spec.options.causal_event_profiles:
                arrays[CAUSAL_EVENT_PROFILES_KEY] = np.zeros(1)
            if not spec.options.cross_fit_day_types:
                arrays[CROSS_FIT_DAY_TYPES_KEY] = np.zeros(1)
        arrays["columns"] = self.column_codes.astype(np.float64)
        if self.grid is not None:
            arrays["grid"] = self.grid.to_array()
        return arrays

    def get_node_names(self, vocabulary: Names) -> tuple[str, ...]:
        """Return the nodes of `vocabulary` in the column order of the training series."""
        return tuple(str(vocabulary.nodes[code]) for code in self.column_codes)


def _parse_profile_spec(arrays: Mapping[str, FloatArray]) -> ProfileSpec:
    steps_per_day, period = map(int, arrays["steps"])
    enabled = np.ones(1)
    options = ProfileOptions(
        causal_event_profiles=bool(arrays.get(CAUSAL_EVENT_PROFILES_KEY, enabled)[0]),
        cross_fit_day_types=bool(arrays.get(CROSS_FIT_DAY_TYPES_KEY, enabled)[0]),
    )
    return ProfileSpec(arrays["history"], steps_per_day, period, options)
