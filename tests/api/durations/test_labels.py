"""Which rows are censored, and at what time."""

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.durations.conftest import read_tickets
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh.fold import InputError

TASK_FUNCTIONS = {
    "gap": tinymesh.next_gap,
    "actor_gap": lambda log, **boundaries: tinymesh.next_gap(log, of="actor", **boundaries),
    "wait": lambda log, **boundaries: tinymesh.next_wait(log, 60, **boundaries),
    "arrival": lambda log, **boundaries: tinymesh.next_arrival(log, (1, 2), **boundaries),
    "node": tinymesh.next_node,
}


def test_open_gaps_are_censored_at_the_end_of_their_split():
    log = tinymesh.read_events({"time": [0, 10, 30, 60, 75, 115, 130]}, time="time")
    table = pd.DataFrame(tinymesh.next_gap(log, validation_from=50, test_from=100).table())
    assert table.split.tolist() == ["train"] * 3 + ["validation"] * 2 + ["test"]
    np.testing.assert_array_equal(table.target, [10, 20, np.nan, 15, np.nan, 15])
    np.testing.assert_array_equal(table.censored_at, [np.nan, np.nan, 20, np.nan, 25, np.nan])


@pytest.mark.parametrize("create_task", TASK_FUNCTIONS.values(), ids=TASK_FUNCTIONS)
@pytest.mark.parametrize("split_count", [1, 2])
def test_rows_do_not_depend_on_events_after_their_split(create_task, split_count):
    events = pd.DataFrame(simulate_shuttles()).rename(columns={"stop": "node", "trip": "actor"})
    times = np.quantile(events.time, [0.5, 0.75]).astype(int).tolist()
    is_later = events.time >= times[split_count - 1]
    changed = events.assign(time=events.time + 37 * is_later)[~is_later | (events.index % 3 > 0)]
    tables = [
        pd.DataFrame(create_task(read_tickets(table), validation_from=times[0], test_from=times[1]).table())
        for table in (events, changed)
    ]
    actual, expected = (table[table.cutoff < times[split_count - 1]].drop(columns="row") for table in tables)
    assert expected.censored_at.notna().any()
    pd.testing.assert_frame_equal(actual, expected)


def create_duration_task(minutes, censored):
    cutoffs = START_TIME + 600 * np.arange(len(minutes))
    queries = {"cutoff": cutoffs, "minutes": minutes, "known": cutoffs + 60 * np.nan_to_num(minutes).astype(int)}
    return tinymesh.from_queries(
        tinymesh.read_events({"time": cutoffs - 1}, time="time"),
        {**queries, "open": censored},
        cutoff="cutoff",
        label="minutes",
        label_time="known",
        kind="duration",
        censored="open",
        validation_from=START_TIME + 1500,
        test_from=START_TIME + 2400,
    )


@pytest.mark.parametrize(
    "censored", [[False, True, False, False, False], [0, 1, 0, 0, 0], ["no", " Yes", "FALSE", "0", "n"]]
)
def test_user_durations_are_censored_by_column_and_at_boundaries(censored):
    table = create_duration_task([3, 4, 8, 2, 6], censored).table()
    np.testing.assert_array_equal(table["target"], [3, np.nan, np.nan, 2, 6])
    np.testing.assert_array_equal(table["censored_at"], [np.nan, 4, 5, np.nan, np.nan])


@pytest.mark.parametrize(
    ("minutes", "censored", "message"),
    [
        ([3, 4, 8, 2, 6], [0, 2, 0, 0, 0], "must be true or false"),
        ([3, np.nan, 8, 2, 6], [0, 1, 0, 0, 0], "is missing"),
    ],
)
def test_invalid_censored_rows_are_rejected(minutes, censored, message):
    with pytest.raises(InputError, match=message):
        create_duration_task(minutes, censored)
