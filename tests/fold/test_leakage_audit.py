"""The leakage audit passes causal feature functions, and locates the leak in others."""

import numpy as np
import pytest

from tinymesh.fold import Event, Fold, InputError, Query, audit, moving_average

pd = pytest.importorskip("pandas")


@pytest.fixture(params=["int64", "int32", "timezone-aware"])
def tables(request):
    """Events and queries as pandas frames, with each type of time column."""
    rng = np.random.default_rng(0)
    times = rng.permutation(np.arange(0, 600, 3))
    nodes = rng.choice(["a", "b"], len(times))
    events = pd.DataFrame({"time": times, "node": nodes, "value": rng.normal(size=len(times))})
    queries = pd.DataFrame({"cutoff": np.arange(40, 560, 13), "node": ["a", "b"] * 20})

    def convert_times(column):
        if request.param == "timezone-aware":
            return pd.to_datetime(column, unit="s", utc=True).dt.tz_convert("Asia/Tokyo")
        return column.astype(request.param)

    return events.assign(time=convert_times(events.time)), queries.assign(cutoff=convert_times(queries.cutoff))


def join_asof(events, queries, allow_exact_matches=False, direction="backward"):
    options = {"allow_exact_matches": allow_exact_matches, "direction": direction}
    return pd.merge_asof(queries, events.sort_values("time"), left_on="cutoff", right_on="time", by="node", **options)


def get_previous_value(events, queries):
    return join_asof(events, queries)[["value"]]


def compute_age_at_next_event(events, queries):
    next_events = join_asof(events, queries, allow_exact_matches=True, direction="forward")
    return next_events.time - join_asof(events, queries).time


def get_value_at_or_before_cutoff(events, queries):
    return join_asof(events, queries, allow_exact_matches=True).value


def standardize_with_global_statistics(events, queries):
    return get_previous_value(events.assign(value=(events.value - events.value.mean()) / events.value.std()), queries)


def smooth_with_centered_window(events, queries):
    events = events.sort_values("time")
    return get_previous_value(events.assign(value=events.value.rolling(3, center=True, min_periods=1).mean()), queries)


def test_causal_features_pass(tables):
    result = audit(get_previous_value, *tables)
    assert result
    assert result.comparisons > 500
    assert "No leak" in str(result)


@pytest.mark.parametrize(
    "featurizer",
    [
        compute_age_at_next_event,
        get_value_at_or_before_cutoff,
        standardize_with_global_statistics,
        smooth_with_centered_window,
    ],
)
def test_leak_is_attributed_to_a_future_event(tables, featurizer):
    events, queries = tables
    leak = audit(featurizer, events, queries).leak
    assert events.time[leak.event] >= queries.cutoff[leak.query]
    assert leak.before != leak.after
    assert f"query {leak.query}" in str(leak)
    assert f"row {leak.event}" in str(leak)


def test_inclusive_join_is_attributed_to_the_event_at_the_cutoff(tables):
    events, queries = tables
    leak = audit(get_value_at_or_before_cutoff, events, queries).leak
    assert events.time[leak.event] == queries.cutoff[leak.query]
    assert events.node[leak.event] == queries.node[leak.query]


def test_forward_join_is_attributed_to_the_next_event(tables):
    events, queries = tables
    leak = audit(compute_age_at_next_event, events, queries).leak
    query = queries.iloc[leak.query]
    assert events.time[leak.event] == events.time[(events.node == query.node) & (events.time >= query.cutoff)].min()


def test_dependence_on_the_order_of_tied_events_is_detected():
    def get_last_row_value(events, queries):
        return [events["value"][events["time"] < cutoff][-1] for cutoff in queries["cutoff"]]

    events = {"time": np.array([1, 5, 5]), "value": np.array([1.0, 2.0, 3.0])}
    leak = audit(get_last_row_value, events, {"cutoff": np.array([3, 6])}).leak
    assert leak.alteration == "reversing tied events"
    assert leak.query == 1
    assert leak.event_time == 5


def test_dependence_on_later_queries_is_detected(tables):
    assert audit(lambda _, queries: queries.cutoff.shift(-1), *tables).leak.alteration == "dropping later queries"


def test_late_events_are_audited_from_known_at(tables):
    def join_on_known_at(events, queries):
        return get_previous_value(events.assign(time=events.known), queries)

    events, queries = tables
    events["known"] = events.time + (events.time.max() - events.time.min()) // 10
    assert not audit(get_previous_value, events, queries, known_at="known")
    assert audit(join_on_known_at, events, queries, known_at="known")


@pytest.mark.parametrize(("index_name", "expected_first_label"), [(None, 0), ("id", 10)])
def test_only_a_named_pandas_index_is_preserved(index_name, expected_first_label):
    def check_index(events, queries):
        assert queries.index[0] == expected_first_label
        assert not events.isna().any(axis=None)
        return np.zeros(len(queries))

    index = pd.Index([10, 30, 20], name=index_name)
    events = pd.DataFrame({"time": [1, 2, 3], "value": [1.0, 2.0, 3.0]}, index)
    assert audit(check_index, events, pd.DataFrame({"cutoff": [2, 3, 4]}, index))


@pytest.mark.parametrize("dtype_name", ["Int64", "Datetime", "Date"])
def test_polars_frames_are_audited(dtype_name):
    pl = pytest.importorskip("polars")
    dtype = getattr(pl, dtype_name)
    events = pl.DataFrame({"time": range(30), "value": np.arange(30.0)}).cast({"time": dtype})
    queries = pl.DataFrame({"cutoff": [5, 17]}).cast({"cutoff": dtype})

    def sum_past_values(events, queries):
        return [events.filter(pl.col("time") < cutoff)["value"].sum() for cutoff in queries["cutoff"]]

    assert audit(sum_past_values, events, queries)
    assert not audit(lambda events, queries: [events["value"].max()] * len(queries), events, queries)


def test_fold_passes_the_audit():
    def read_states(events, queries):
        return [read.state for read in Fold(moving_average(0.3)).reads(events, queries)]

    events = [Event(time // 2, "a", float(time), known_at=time if time % 3 == 0 else None) for time in range(40)]
    assert audit(read_states, events, [Query(cutoff, "a") for cutoff in range(2, 25)])


@pytest.mark.parametrize(
    ("featurizer", "message"),
    [
        (lambda _, queries: np.random.default_rng().random(len(queries)), "must be deterministic"),
        (lambda *_: [1], "a row for each"),
    ],
)
def test_invalid_featurizer_is_rejected(tables, featurizer, message):
    with pytest.raises(InputError, match=message):
        audit(featurizer, *tables)


@pytest.mark.parametrize(("events", "message"), [([], "got list"), ({"when": [1]}, "no column 'time'")])
def test_invalid_table_is_rejected(events, message):
    with pytest.raises(InputError, match=message):
        audit(lambda *_: [0], events, {"cutoff": [1]})
