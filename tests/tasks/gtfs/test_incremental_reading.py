"""Reading vehicle positions one snapshot at a time, as a stream does."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tasks.gtfs.builders import (
    EXPECTED_EVENTS,
    POLLS,
    T0,
    Poll,
    create_message,
    create_messages,
    create_table,
    group_by_feed_time,
    read_position_events,
)
from tinymesh.tasks.gtfs.positions import extract_new_events

SPARSE_POLLS = st.builds(
    Poll,
    feed_time=st.sampled_from([T0 + offset for offset in (0, 10, 1800, 1801, 1810, 3601, 3611, 90_000)]),
    time=st.sampled_from([None, T0 - 9, T0 + 1805]),
    trip=st.sampled_from(["t", None]),
    stop=st.sampled_from(["a", "a", "b", None]),
    status=st.sampled_from(["STOPPED_AT", "STOPPED_AT", None]),
    stop_sequence=st.sampled_from([1, 1, None]),
    route=st.sampled_from(["R", "S", None]),
    vehicle=st.sampled_from(["t", "v", None]),
    start_time=st.sampled_from([None, None, "8:00:00"]),
    start_date=st.sampled_from([None, None, "20240304"]),
)
LOOP_POLLS = st.builds(
    lambda step, stop_index, status, has_sequence: Poll(
        T0 + 100 * step, stop="abcd"[stop_index], status=status, stop_sequence=stop_index if has_sequence else None
    ),
    st.integers(1, 22),
    st.integers(0, 3),
    st.sampled_from(["STOPPED_AT", "STOPPED_AT", None]),
    st.shared(st.booleans()),
)


@given(st.lists(SPARSE_POLLS, max_size=30), st.booleans())
def test_incremental_events_equal_batch_events_of_every_prefix(polls, use_messages):
    polls = [POLLS[0], *polls]
    actual = []
    last_poll_times = {}
    for feed_time, snapshot_polls in group_by_feed_time(polls):
        snapshot = create_message(feed_time, snapshot_polls) if use_messages else create_table(snapshot_polls)
        new_events, updated_times = extract_new_events(snapshot, frozendict(last_poll_times))
        actual += new_events
        last_poll_times = json.loads(json.dumps(updated_times))
        prefix = [poll for poll in polls if poll.feed_time <= feed_time]
        assert actual == read_position_events(create_table(prefix[::-1]))


@settings(max_examples=25)
@given(st.lists(LOOP_POLLS, min_size=10, max_size=20))
def test_incremental_laps_equal_batch_laps(polls):
    actual = []
    last_poll_times = {}
    for message in create_messages(polls):
        new_events, last_poll_times = extract_new_events(message, last_poll_times)
        actual += new_events
    assert actual == read_position_events(create_table(polls))


@pytest.mark.parametrize("start_time", [None, "08:00:00"])
def test_released_state_keys_continue_the_trip_in_progress(start_time):
    released_times = {'["t", "a", "1", 1]': T0, '["t", "b", "", 1]': T0 + 100}
    polls = [Poll(T0 + 110, stop="b", start_time=start_time), Poll(T0 + 120, stop="b", start_time=start_time)]
    events, last_poll_times = extract_new_events(create_table(polls[:1]), released_times)
    assert events == []
    events, _ = extract_new_events(create_table([*polls[1:], polls[1]._replace(stop="c")]), last_poll_times)
    assert [(event.node, event.actor) for event in events] == [("c", "t")]
    events, _ = extract_new_events(create_table([Poll(T0 + 130, start_time="08:10:00")]), last_poll_times)
    assert [(event.node, event.actor) for event in events] == [("a", "t@08:10:00")]


def test_resent_snapshots_add_no_events():
    events, last_poll_times = extract_new_events(create_messages(), {})
    assert events == EXPECTED_EVENTS
    assert extract_new_events(create_messages()[2], last_poll_times) == ([], last_poll_times)
    assert extract_new_events(create_messages(), last_poll_times) == ([], last_poll_times)


def test_states_expire_after_the_timeout():
    _, last_poll_times = extract_new_events(create_messages(), {})
    assert sorted(last_poll_times.values()) == [T0, T0 + 30, T0 + 40, T0 + 40, T0 + 50]
    _, last_poll_times = extract_new_events(create_message(T0 + 1841, POLLS[:1]), last_poll_times)
    assert sorted(last_poll_times.values()) == [T0 + 50, T0 + 1841]


@pytest.mark.parametrize(
    "source",
    [[], create_message(T0), create_table([]), pd.DataFrame(create_table())[:0], create_table(POLLS[1:2])],
    ids=["list", "message", "dict", "frame", "no stop"],
)
def test_source_without_positions_changes_nothing(source):
    assert extract_new_events(source, {"key": T0}) == ([], {"key": T0})


def test_header_only_file_changes_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("feed_time,trip,stop\n")
    assert extract_new_events(tmp_path / "a.csv", {"key": T0}) == ([], {"key": T0})
