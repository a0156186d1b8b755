"""A model's forecasts, as arrays and as a table."""

from collections import Counter
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cached_property
from typing import Any, Self, override

import numpy as np
import pyarrow as pa
from attrs import field, frozen
from numpy.typing import ArrayLike, NDArray

from tinymesh.fold.common.array_ops import Float32Array, FloatArray, Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.forecast_status import STATUSES
from tinymesh.fold.config.schema import Schema
from tinymesh.fold.distributions.label_types import LabelType
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.records import Id, normalize_id
from tinymesh.shell.forecasts.formatting import format_counts, format_quantile_name
from tinymesh.shell.forecasts.tabular import Columns, Tabular, convert_to_timestamps, format_preview
from tinymesh.shell.forecasts.units import DisplayUnit, choose_time_unit
from tinymesh.shell.inference.model import Model
from tinymesh.shell.inference.survival import compute_survival, compute_survival_curves, find_horizon
lazy from tinymesh.shell.forecasts.plotting import plot_forecast, plot_survival_curves

MAX_CLASS_COLUMNS = 64
MAX_PLOTTED_ROWS = 200
PREVIEW_ROW_COUNT = 5
SURVIVAL_PLOT_POINTS = 200
QUERY_KEY_COLUMNS = "cutoff", "node", "actor", "episode"


@frozen(eq=False, repr=False, kw_only=True)
class Predictions(Tabular):
    """The forecasts for a set of queries, with one row for each query.

    Attributes:
        row: The index of the query in its table, or of the event that it follows.
        node: The node of each query.
        actor: The actor of each query, or None.
        cutoff: The cutoff of each query, in ticks; see `rate`.
        schema: How the model's data was read.
        episode: The episode of each query, if the events have episodes.
        ahead: The number of steps ahead of each query, if the target has any.
        masks: The number of input rows that were excluded or repaired, by reason.
    """

    row: Int64Array
    node: NDArray[np.object_]
    actor: NDArray[np.object_]
    cutoff: Int64Array
    schema: Schema
    episode: NDArray[np.object_] | None = None
    ahead: Int64Array | None = None
    masks: Mapping[str, int] = field(factory=dict)
    _forecast: Forecast
    _model: Model
    _load_query_table: Callable[[], pa.Table] | None = None
    _compute_outcomes: Callable[[], NDArray[Any]] | None = None

    @classmethod
    def from_forecast(
        cls,
        model: Model,
        forecast: Forecast,
        node: NDArray[np.object_],
        cutoff: Int64Array,
        actor: NDArray[np.object_],
        row: Int64Array | None = None,
        **optional_fields: Any,
    ) -> Self:
        """Combine the `forecast` of `model` with the columns of its queries. By default `row` counts from zero."""
        return cls(
            row=np.arange(len(node)) if row is None else row,
            node=node,
            actor=actor,
            cutoff=cutoff,
            schema=model.feature_spec.schema,
            forecast=forecast,
            model=model,
            **optional_fields,
        )

    @property
    def _label_type(self) -> LabelType:
        return self._model.feature_spec.distribution.label_type

    @cached_property
    def prediction(self) -> NDArray[Any]:
        """The point forecast or the most probable class of each query; NaN or None where there is no forecast."""
        return self._label_type.format_labels(self._forecast.prediction, self.classes)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class of each column of `probabilities`; empty for a numeric target."""
        return self._label_type.classes

    @property
    def quantiles(self) -> FloatArray | None:
        """The `[queries, levels]` quantiles, or None if the model has none."""
        return self._forecast.quantiles

    @property
    def levels(self) -> tuple[float, ...]:
        """The level of each column of `quantiles`."""
        return self._forecast.quantile_levels

    @property
    def probabilities(self) -> Float32Array | None:
        """The `[queries, classes]` probabilities, or None for a numeric target."""
        return self._forecast.probabilities

    @property
    def event_probability(self) -> FloatArray | None:
        """The probability that each query's event ever occurs, on which the other forecasts are conditional.

        It is None unless the model forecasts a full distribution of a duration.
        """
        return self._forecast.event_probability

    def compute_survival(self, horizon: ArrayLike | timedelta) -> FloatArray:
        """Return the probability that no event occurs in `[cutoff, cutoff + horizon)`.

        Args:
            horizon: Seconds or a time span, for all queries or for each. For `from_queries`, the labels' unit.

        Returns:
            `[queries]` probabilities, which include that of the event never occurring; NaN if there is no forecast.

        Raises:
            InputError: If `horizon` is negative or has the wrong shape, or the model has no survival curve.
        """
        return compute_survival(self._model, self._forecast, parse_horizon(horizon, len(self)))

    @property
    def rate(self) -> int:
        """The number of ticks per second in `cutoff`."""
        return self.schema.ticks_per_second

    @property
    def _status_codes(self) -> Int64Array:
        assert self._forecast.status is not None
        return self._forecast.status

    @property
    def status(self) -> NDArray[np.object_]:
        """For each query `ok`, or the reason why its prediction interval is widened or it has no forecast."""
        statuses: NDArray[np.object_] = np.array(STATUSES, object)[self._status_codes]
        return statuses

    @property
    def seen(self) -> NDArray[np.object_]:
        """For each query `train` or `validation` if its cutoff lies in that period of the model's fit, or else None."""
        split_names = np.full(len(self), None, object)
        if (summary := self._model.training_summary) is not None:
            seconds = self.cutoff / self.rate
            split_names[(summary.first <= seconds) & (seconds <= summary.validated_until)] = "validation"
            split_names[(summary.first <= seconds) & (seconds <= summary.last)] = "train"
        return split_names

    def __len__(self) -> int:
        return len(self.cutoff)

    def __array__(self, dtype: type[np.generic] | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.prediction if self.probabilities is None else self.probabilities, dtype, copy=copy)

    @override
    def __repr__(self) -> str:
        columns = {name: column for name, column in self.table().items() if not name.startswith("p_")}
        return "\n".join([format_preview(columns, "predictions", PREVIEW_ROW_COUNT), *self.format_notes()])

    def format_notes(self) -> list[str]:
        """Return a line with the nonzero `masks`, and one with the counts of statuses other than `ok`."""
        status_counts = np.bincount(self._status_codes, minlength=len(STATUSES)).tolist()
        notes = {
            "Reading counted": format_counts(self.masks),
            "Not ok": format_counts(dict(zip(STATUSES[1:], status_counts[1:], strict=True))),
        }
        return [f"{title}: {text}." for title, text in notes.items() if text]

    @override
    def table(self) -> Columns:
        """Return the columns by name, for `pandas.DataFrame`, `polars.DataFrame` or `pyarrow.table`."""
        columns: Columns = {} if self.episode is None else {"episode": self.episode}
        columns |= {"node": self.node, "cutoff": self.cutoff, "prediction": np.ascontiguousarray(self.prediction)}
        if self.ahead is not None:
            columns["ahead"] = self.ahead
        if self.quantiles is not None:
            columns.update(zip(map(format_quantile_name, self.levels), self.quantiles.T.copy(), strict=True))
        if self.probabilities is not None:
            columns["probability"] = self.probabilities.max(1)
            if len(self.classes) <= MAX_CLASS_COLUMNS:
                columns.update(zip([f"p_{name}" for name in self.classes], self.probabilities.T.copy(), strict=True))
        if self.event_probability is not None:
            columns["event_probability"] = self.event_probability
        return columns | {"row": self.row, "actor": self.actor, "status": self.status, "seen": self.seen}

    @override
    def to_arrow(self) -> pa.Table:
        """Return an Arrow table with timestamps, followed by the columns of the query table if there was one.

        A query column whose name is already in use gets the prefix `query_`, unless it is a key such as `node`.
        """
        table = super().to_arrow()
        if self._load_query_table is None:
            return table
        query_table = self._load_query_table().take(self.row)
        for name, column in zip(query_table.column_names, query_table.columns, strict=True):
            if name not in table.column_names:
                table = table.append_column(name, column)
            elif name not in QUERY_KEY_COLUMNS:
                table = table.append_column(f"query_{name}", column)
        return table

    def happened(self) -> NDArray[Any]:
        """Return the outcome of each query.

        Returns:
            The outcomes that the events or the task contain, with NaN or None for the others.

        Raises:
            InputError: The outcomes cannot be derived from the events, as for custom labels or a stream's forecasts.
        """
        if self._compute_outcomes is None:
            raise InputError("the events of these forecasts do not contain their outcomes: pass happened= to plot")
        return self._compute_outcomes()

    def plot(self, node: Id | None = None, *, happened: ArrayLike | str | None = None, axes: Any = None) -> Any:
        """Plot one node's latest 200 forecasts against their outcomes.

        Args:
            node: The node to plot; by default the one with the most queries.
            happened: One outcome for each forecast, or the name of a column of the query table that holds them. By
                default they are derived from the events.
            axes: The matplotlib axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib axes.

        Raises:
            InputError: `node` has no forecast, or the outcomes are unavailable or of the wrong length.
        """
        outcomes = self._resolve_outcomes(happened)
        node = Counter(self.node.tolist()).most_common(1)[0][0] if node is None else normalize_id(node)
        rows = np.flatnonzero(self.node == node)
        if not len(rows):
            raise InputError(f"there is no forecast for the node {node!r}")
        rows = rows[np.argsort(self.cutoff[rows], kind="stable")][-MAX_PLOTTED_ROWS:]
        title = f"{node} (simulated data)" if self._model.simulated else str(node)
        cutoffs = convert_to_timestamps(pa.array(self.cutoff[rows]), self.schema).to_pylist()
        return plot_forecast(axes, title, cutoffs, self._forecast[rows], outcomes[rows], self._label_type)

    def plot_survival(
        self, rows: ArrayLike | None = None, *, horizon: float | timedelta | None = None, axes: Any = None
    ) -> Any:
        """Plot the survival curves of some forecasts.

        Args:
            rows: The indexes of the forecasts; by default the last five.
            horizon: The end of the time axis; by default the time by which 90% of their events have occurred.
            axes: The matplotlib axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib axes.

        Raises:
            InputError: An index is out of range, `horizon` is invalid, or the model has no survival curve.
        """
        all_rows = np.arange(len(self))
        try:
            indexes = all_rows[-PREVIEW_ROW_COUNT:] if rows is None else np.atleast_1d(all_rows[np.asarray(rows)])
        except IndexError:
            raise InputError(f"rows must be indexes below {len(self):,}, got {rows!r:.80}") from None
        forecast = self._forecast[indexes]
        end = find_horizon(self._model, forecast) if horizon is None else float(parse_horizon(horizon, 0))
        horizons = np.linspace(0, end, SURVIVAL_PLOT_POINTS)
        names = [f"row {index}: {self.actor[index] or self.node[index]}" for index in indexes]
        curves = dict(zip(names, compute_survival_curves(self._model, forecast, horizons), strict=True))
        is_seconds = self._model.feature_spec.schema.queries is None
        unit = choose_time_unit(end) if is_seconds else DisplayUnit("time", "")
        title = "simulated data" if self._model.simulated else ""
        return plot_survival_curves(axes, title, horizons / unit.size, curves, unit.name)

    def _resolve_outcomes(self, happened: ArrayLike | str | None) -> NDArray[Any]:
        """Return the outcomes that the `happened` argument of `plot` specifies."""
        if isinstance(happened, str):
            table = self.to_arrow()
            if happened not in table.column_names:
                raise InputError(f"happened must name a column, and the queries have no column {happened!r}")
            happened = table[happened].to_numpy()
        outcomes = np.asarray(self.happened() if happened is None else happened)
        if outcomes.shape != self.cutoff.shape:
            raise InputError(
                f"happened must have one outcome for each of {len(self):,} forecasts, got shape {outcomes.shape}"
            )
        return outcomes


def parse_horizon(horizon: Any, query_count: int) -> FloatArray:
    """Return `horizon` in seconds, as one value or one for each of `query_count` queries."""
    values = np.asarray(horizon.total_seconds() if isinstance(horizon, timedelta) else horizon)
    seconds: FloatArray = values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values
    if seconds.dtype.kind not in "iuf" or seconds.shape not in ((), (query_count,)) or not (seconds >= 0).all():
        raise InputError(
            f"horizon must be a non-negative number of seconds, or one for each of {query_count:,} queries, "
            f"got {horizon!r:.80}"
        )
    return seconds.astype(np.float64)
