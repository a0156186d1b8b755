"""Returns to a stop within 30 minutes, which are either laps or noise."""

import pytest

from tests.tasks.gtfs.builders import T0, Poll, create_messages, create_table, read_position_events
from tinymesh.tasks.gtfs.positions import extract_new_events


def create_polls(path, interval, has_sequence):
    """Return a poll for each letter of `path`: stopped at that stop if lowercase, and in transit to it otherwise."""
    return [
        Poll(
            T0 + interval * index,
            stop=letter.lower(),
            status="STOPPED_AT" if letter.islower() else "IN_TRANSIT_TO",
            stop_sequence=ord(letter.lower()) if has_sequence else None,
        )
        for index, letter in enumerate(path)
    ]


def format_path(events):
    return "".join(event.node[0].upper() if event.masked else event.node for event in events)


@pytest.mark.parametrize("has_sequence", [False, True])
@pytest.mark.parametrize(
    ("path", "interval", "expected"),
    [
        ("abc" * 8, 200, "abc" * 8),
        ("abc" * 3, 10, "abc" * 3),
        ("AAaaBBbbCCcc" * 3, 15, "AaBbCc" * 3),
        ("aBC" * 3, 60, "aBC" * 3),
        ("ab" * 4, 60, "ab" * 4),
        ("abcdeacdebd", 30, "abcdeacdebd"),
        ("ababc", 10, "abc"),
        ("aBaBb", 10, "aBb"),
        ("aBBBBBa", 60, "aB"),
        ("abcacab", 10, "abcab"),
    ],
)
def test_laps_are_events_and_oscillations_are_not(path, interval, expected, has_sequence):
    polls = create_polls(path, interval, has_sequence)
    assert format_path(read_position_events(create_table(polls))) == expected
    streamed_events = []
    last_poll_times = {}
    for message in create_messages(polls):
        events, last_poll_times = extract_new_events(message, last_poll_times)
        streamed_events += events
    assert format_path(streamed_events) == expected


def test_stale_report_is_not_a_lap():
    polls = create_polls("abca", 100, has_sequence=False)
    polls[-1] = polls[-1]._replace(time=T0)
    assert format_path(read_position_events(create_table(polls))) == "abc"


def test_jump_back_near_the_end_of_the_sequence_is_not_a_lap():
    polls = create_polls("abcdefghf", 100, has_sequence=True)
    assert format_path(read_position_events(create_table(polls))) == "abcdefgh"
