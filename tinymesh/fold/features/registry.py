"""Registries of feature functions, which the batch path and the stream share.

A saved model lists its features by name. So a new feature changes no stored model, and a released one must never
change what it computes. A feature must not branch on its rows, and must index tables with `gather_rows`.
"""

from collections.abc import Callable, Collection, Set

import numpy as np
from attrs import frozen
from toolz import merge

from tinymesh.fold.common.array_ops import BoolArray, Float32Array, FloatArray, Int64Array
from tinymesh.fold.features.feature_spec import FeatureSpec

type Columns = dict[str, FloatArray | Float32Array | BoolArray | Int64Array]
type FeatureFunction[Context] = Callable[[FeatureSpec, Context], Columns]


@frozen
class Feature[Context]:
    """A feature `function`, and the names of the `requirements` that a model must meet to use it."""

    function: FeatureFunction[Context]
    requirements: frozenset[str]


class FeatureRegistry[Context]:
    """The features of one kind of context by stored name, in the order of registration."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.features: dict[str, Feature[Context]] = {}

    def register_feature(
        self, name: str, *, requires: Collection[str] = ()
    ) -> Callable[[FeatureFunction[Context]], FeatureFunction[Context]]:
        """Return a decorator that registers a function as `name`, for new models that provide all it `requires`."""

        def register_function(function: FeatureFunction[Context]) -> FeatureFunction[Context]:
            self.features[name] = Feature(function, frozenset(requires))
            return function

        return register_function

    def select_names(self, provided: Set[str]) -> tuple[str, ...]:
        """Return the names of the features whose requirements are all in `provided`."""
        return tuple(name for name, feature in self.features.items() if feature.requirements <= provided)

    def __call__(self, spec: FeatureSpec, context: Context) -> Columns:
        """Return the columns of the features that `spec` lists, computed from `context`."""
        functions = (self.features[name].function for name in spec.feature_names[self.name])
        columns: Columns = merge([function(spec, context) for function in functions])
        return columns


def split_columns(prefix: str, matrix: FloatArray | Float32Array | BoolArray) -> Columns:
    """Return the last axis of `matrix` as columns named `prefix0`, `prefix1` and so on."""
    columns = matrix.transpose(-1, *range(matrix.ndim - 1))
    return {f"{prefix}{index}": column for index, column in enumerate(columns)}


def stack_columns(columns: Columns) -> Float32Array:
    """Return `columns` along a new last axis. The result is a transposed view, which is faster to build."""
    stacked = np.stack(list(columns.values()), dtype=np.float32)
    return stacked.transpose(*range(1, stacked.ndim), 0)
