"""Rollback of timestamp jumps, so that an event with a wrong future time does not block valid events.

An event far ahead of the stream is either the end of a real pause or a stray. It is applied immediately, and the
state before it is retained. If a later event or cutoff falls in the skipped interval, that state is restored and the
events since the jump are *parked* until the stream reaches their times. A rollback therefore discards no event.
"""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from rpds import List

from tinymesh.fold.common.errors import OrderError, TinymeshWarning
from tinymesh.fold.records import Event, Id
from tinymesh.shell.streaming.deduplication import get_identity_key
from tinymesh.shell.streaming.jump_rules import CONFIRMATION_STEP_COUNT, Jump, JumpRules, Timeline

MAX_OPEN_JUMPS = 64
INITIAL_REPLAY_BUDGET = 1024
REPLAYS_PER_EVENT = 4
"""The amortized number of parked events that may be reapplied across a jump for each ingested event."""

PACKAGE_DIRECTORY = str(Path(__file__).parents[2])
get_ingestion_time = attrgetter("ingestion_time")


class LogEntry(NamedTuple):
    """An applied `event`, and the parked events that were applied just before it because it made them due."""

    event: Event
    reapplied_events: Sequence[Event] = ()


EMPTY_LOG: List[LogEntry] = List()


class JumpRecord(NamedTuple):
    """The `events` since the oldest unconfirmed jump and the `parked` events, for storage.

    `reapplied_indices` are the indices of the `events` that had been parked.
    """

    events: tuple[Event, ...] = ()
    parked: tuple[Event, ...] = ()
    reapplied_indices: tuple[int, ...] = ()


class JumpState[S](NamedTuple):
    """A state of type `S`, with what is needed to roll it back.

    Attributes:
        current: The state after all applied events.
        timeline: The time statistics of `current`.
        jumps: The unconfirmed jumps, oldest first.
        log: The events applied since the oldest of `jumps`, newest first.
        parked: The events that rollbacks removed, in time order.
        replay_budget: The number of parked events that may still be reapplied across a jump.
        last_rollback: The jump that was rolled back last.
    """

    current: S
    timeline: Timeline
    jumps: tuple[Jump[S], ...] = ()
    log: List[LogEntry] = EMPTY_LOG
    parked: tuple[Event, ...] = ()
    replay_budget: int = INITIAL_REPLAY_BUDGET
    last_rollback: Jump[S] | None = None

    def to_record(self) -> JumpRecord:
        """Return what `JumpTracker.restore_state` needs besides the states before and after the jumps."""
        events: list[Event] = []
        reapplied_indices: list[int] = []
        for entry in reversed(list(self.log)):
            reapplied_indices += range(len(events), len(events) + len(entry.reapplied_events))
            events += [*entry.reapplied_events, entry.event]
        return JumpRecord(tuple(events), self.parked, tuple(reapplied_indices))

    def replace_current(self, current: S) -> JumpState[S]:
        """Return this state with `current`, which must include the same events."""
        return JumpState(current, *self[1:])


class JumpTracker[S]:
    """Applies events to a state of type `S`, and rolls back the jumps that later input contradicts.

    `append_event` returns the same object for a repeated event, and raises `OrderError` for one that is too late.
    """

    def __init__(
        self, rules: JumpRules, append_event: Callable[[S, Event], S], is_repeated: Callable[[S, Event], bool]
    ) -> None:
        self._rules = rules
        self._append_event = append_event
        self._is_repeated = is_repeated

    def restore_state(self, current: S, before: S, timeline: Timeline, record: JumpRecord) -> JumpState[S]:
        """Return the state in which `record.events` lead from `before`, with `timeline`, to `current`."""
        events = record.events
        state = JumpState(current, timeline, parked=record.parked)
        reapplied_indices = set(record.reapplied_indices)
        start = 0
        for index, event in enumerate(events):
            if index not in reapplied_indices:
                state = self._record_event(state, LogEntry(event, events[start:index]), current)
                start = index + 1
        # Only the oldest jump's state is stored, so that of any later jump is recomputed.
        jumps = []
        applied_count = 0
        for jump in state.jumps:
            event_count = jump.before.event_count - timeline.event_count
            before = reduce(self._append_event, events[applied_count:event_count], before)
            applied_count = event_count
            jumps.append(jump._replace(state=before))
        return state._replace(jumps=tuple(jumps))

    def add_event(self, state: JumpState[S], event: Event) -> JumpState[S]:
        """Return `state` with `event`, after any rollback that it causes and with any parked events that are due."""
        time = event.ingestion_time
        if state.jumps and not state.timeline.is_followed_by(time, event.episode):
            if any(self._is_repeated(past, event) for past in (state.current, *[jump.state for jump in state.jumps])):
                return state
            state = self.roll_back(state, time, event.episode)
        if state.parked and state.parked[0].ingestion_time <= time:
            return self._add_with_parked_events(state, event)
        return self._apply_event(state, event)

    def roll_back(self, state: JumpState[S], time: int, episode: Id | None) -> JumpState[S]:
        """Return the state before the jump that input at `time` in `episode` contradicts, if there is one."""
        index = self._rules.find_contradicted_jump(state.jumps, state.timeline, time, episode)
        if index is None:
            return state
        jump = state.jumps[index]
        entries = take_newest_entries(state.log, state.timeline.event_count - jump.before.event_count)
        log = state.log
        for _ in entries:
            log = log.drop_first()
        parked = insert_by_time(state.parked, [*(*entry.reapplied_events, entry.event) for entry in reversed(entries)])
        return JumpState(jump.state, jump.before, state.jumps[:index], log, parked, state.replay_budget, jump)

    def run_query[R](
        self, state: JumpState[S], cutoff: int, query: Callable[[S], tuple[S, R]]
    ) -> tuple[JumpState[S], R]:
        """Return the state after any rollback that `cutoff` causes, and the result of `query` as of `cutoff`.

        `query` also returns an equivalent of its argument. It sees the parked events before `cutoff`, but they stay
        parked, since a cutoff may be hypothetical.
        """
        episode = state.timeline.episode
        if state.jumps and not state.timeline.is_followed_by(cutoff, episode):
            state = self.roll_back(state, cutoff, episode)
        if state.parked and (due_count := bisect_left(state.parked, cutoff, key=get_ingestion_time)):
            due_events = [event for event in state.parked[:due_count] if event.episode == episode]
            current, _ = self._reapply_events(state.current, due_events)
            return state, query(current)[1]
        current, result = query(state.current)
        return state.replace_current(current), result

    def _add_with_parked_events(self, state: JumpState[S], event: Event) -> JumpState[S]:
        """Apply `event` in time order with the parked events up to its time. Those of other episodes expire."""
        if self._is_repeated(state.current, event):
            return state
        time = event.ingestion_time
        due_count = bisect_right(state.parked, time, key=get_ingestion_time)
        if self._rules.is_jump(state.timeline, time):
            # Reapplying all earlier outliers for each new one would take quadratic time. The budget is waived if they
            # outnumber the applied events, since they are then probably the valid ones.
            if state.replay_budget < due_count <= REPLAYS_PER_EVENT * state.timeline.event_count:
                parked = insert_by_time(state.parked, [event])
                return state._replace(parked=parked, replay_budget=state.replay_budget + REPLAYS_PER_EVENT)
            state = state._replace(replay_budget=max(state.replay_budget - due_count, 0))

        due_events = [other for other in state.parked[:due_count] if other.episode == event.episode]
        return self._merge_events(state._replace(parked=state.parked[due_count:]), event, due_events)

    def _merge_events(self, state: JumpState[S], event: Event, due_events: Sequence[Event]) -> JumpState[S]:
        """Apply `event` and the formerly parked `due_events`, none of which is later, in time order."""
        earlier_count = bisect_left(due_events, event.ingestion_time, key=get_ingestion_time)
        current, reapplied_events = self._reapply_events(state.current, due_events[:earlier_count])
        # A jump to `event` starts before the reapplied events, so that its rollback parks them again.
        state = self._record_event(state, LogEntry(event, reapplied_events), self._append_event(current, event))
        for tied_event in due_events[earlier_count:]:
            if get_identity_key(tied_event) != get_identity_key(event):
                with suppress(OrderError):
                    state = self._apply_event(state, tied_event)
        return state

    def _reapply_events(self, current: S, events: Sequence[Event]) -> tuple[S, list[Event]]:
        """Return `current` after `events`, and those that it accepted. A series rejects a second row for a step."""
        accepted_events = []
        for event in events:
            with suppress(OrderError):
                current = self._append_event(current, event)
                accepted_events.append(event)
        return current, accepted_events

    def _apply_event(self, state: JumpState[S], event: Event) -> JumpState[S]:
        current = self._append_event(state.current, event)
        return state if current is state.current else self._record_event(state, LogEntry(event), current)

    def _record_event(self, state: JumpState[S], entry: LogEntry, current: S) -> JumpState[S]:
        """Return `state` after `entry`, given that applying it results in `current`."""
        timeline = state.timeline
        if entry.reapplied_events:
            event_count = timeline.event_count + len(entry.reapplied_events)
            timeline = timeline._replace(event_count=event_count, reapplied_count=event_count)
        timeline = self._rules.advance_timeline(timeline, entry.event)
        jumps = state.jumps
        log = state.log
        if (jump := self._rules.detect_jump(state.current, state.timeline, timeline, entry.event)) is not None:
            jumps = (*jumps, jump)
        if jumps:
            log = log.push_front(entry)
            if len(jumps) > MAX_OPEN_JUMPS or timeline.event_count % CONFIRMATION_STEP_COUNT == 0:
                jumps, log = self._prune_jumps(jumps, log, timeline)
        replay_budget = state.replay_budget + REPLAYS_PER_EVENT
        return JumpState(current, timeline, jumps, log, state.parked, replay_budget, state.last_rollback)

    def _prune_jumps(
        self, jumps: tuple[Jump[S], ...], log: List[LogEntry], timeline: Timeline
    ) -> tuple[tuple[Jump[S], ...], List[LogEntry]]:
        """Remove the confirmed `jumps`, and the events of `log` that precede the remaining ones."""
        open_jumps = [jump for index, jump in enumerate(jumps) if not self._rules.is_confirmed(jumps, index, timeline)]
        if len(open_jumps) > MAX_OPEN_JUMPS:
            # The oldest jumps are the likeliest to precede all outliers, and the newest to be outliers.
            del open_jumps[MAX_OPEN_JUMPS // 2 : -MAX_OPEN_JUMPS // 4]
        if not open_jumps:
            return (), EMPTY_LOG
        if open_jumps[0] is not jumps[0]:
            log = List(take_newest_entries(log, timeline.event_count - open_jumps[0].before.event_count))
        return tuple(open_jumps), log


def take_newest_entries(log: List[LogEntry], event_count: int) -> list[LogEntry]:
    """Return the first entries of `log`, which together hold `event_count` events."""
    entries = []
    for entry in log:
        if event_count <= 0:
            break
        entries.append(entry)
        event_count -= 1 + len(entry.reapplied_events)
    return entries


def insert_by_time(parked: tuple[Event, ...], events: Sequence[Event]) -> tuple[Event, ...]:
    """Return `parked`, which is in time order, merged with `events`."""
    times = [event.ingestion_time for event in events]
    start = bisect_right(parked, min(times), key=get_ingestion_time)
    end = bisect_right(parked, max(times), key=get_ingestion_time)
    return parked[:start] + tuple(sorted([*parked[start:end], *events], key=get_ingestion_time)) + parked[end:]


def warn_of_rollback(previous: JumpState[Any], state: JumpState[Any]) -> None:
    """Warn if a rollback occurred between `previous` and `state`."""
    if (jump := state.last_rollback) is not previous.last_rollback and jump is not None:
        message = (
            f"time {jump.event.ingestion_time} is far ahead of later input, "
            "so the events from that time on are parked until the stream reaches them"
        )
        warnings.warn(message, TinymeshWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))
