"""Classification of a return to a recent state as either a new lap or noise in the feed."""

from collections.abc import Sequence
from statistics import median

from tinymesh.tasks.gtfs.position_table import STOPPED_AT
from tinymesh.tasks.gtfs.state_keys import Poll

MIN_SHUTTLE_LAP_SECONDS = 120
"""A feed can alternate between adjacent stops for a short time, so a lap of only two stops must take this long."""


def is_new_lap(poll: Poll, previous_time: int, history: Sequence[Poll]) -> bool:
    """Return whether the vehicle has completed a lap since `previous_time`, when it last had the state of `poll`.

    `history` has the last poll of each of its recent states before `poll`.
    """
    lap_polls = [earlier for earlier in history if earlier.feed_time > previous_time]
    other_polls = [earlier for earlier in lap_polls if earlier.stop != poll.stop]
    is_loop = len({earlier.stop for earlier in other_polls}) >= 2
    has_other_arrival = any(earlier.status == str(STOPPED_AT) for earlier in other_polls)
    is_shuttle = has_other_arrival and poll.feed_time - previous_time >= MIN_SHUTTLE_LAP_SECONDS
    return (is_loop or is_shuttle) and has_sequence_restart([*lap_polls, poll], history)


def has_sequence_restart(lap_polls: Sequence[Poll], history: Sequence[Poll]) -> bool:
    """Return whether `lap_polls` reach the lower half of the stop sequences in `history`, or either has none.

    A lap restarts the sequence, whereas a vehicle that is mislocated near the end of its trip does not.
    """
    lap_sequences = parse_sequences(lap_polls)
    all_sequences = parse_sequences(history)
    return not lap_sequences or not all_sequences or min(lap_sequences) <= median(all_sequences)


def parse_sequences(polls: Sequence[Poll]) -> set[float]:
    """Return the distinct numeric stop sequences of `polls`."""
    return {float(poll.sequence) for poll in polls if poll.sequence.isdecimal()}
