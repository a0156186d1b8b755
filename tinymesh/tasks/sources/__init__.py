"""Data sources, which read new data for a fitted model as its training data was read.

To add a source, subclass `Source` in a new module and add it to `SOURCE_TYPES`.
"""

from collections.abc import Mapping

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.tasks.sources.mbta import MbtaSource
from tinymesh.tasks.sources.positions import PositionsSource
from tinymesh.tasks.sources.protocol import EventBatch, Source
from tinymesh.tasks.sources.series import SeriesSource
from tinymesh.tasks.sources.table import TableSource

__all__ = ["SOURCE_TYPES", "EventBatch", "Source", "create_source"]

SOURCE_TYPES: frozendict[str, type[Source]] = frozendict(
    {"table": TableSource, "positions": PositionsSource, "mbta": MbtaSource, "series": SeriesSource}
)
"""The implementation for each value of `Schema.reader`. The keys are stored in model files."""


def create_source(feature_spec: FeatureSpec, tables: Mapping[str, FloatArray]) -> Source:
    """Return the source of the model that has `feature_spec` and `tables`."""
    reader = feature_spec.schema.reader
    if reader not in SOURCE_TYPES:
        raise InputError(f"the model's reader must be one of {list(SOURCE_TYPES)}, got {reader!r}: upgrade tinymesh")
    return SOURCE_TYPES[reader](feature_spec, tables)
