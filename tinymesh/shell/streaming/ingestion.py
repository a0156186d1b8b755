"""Ingestion of real feeds, whose events may be late, repeated or wrongly timestamped."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from attrs import evolve

from tinymesh.fold.common.errors import OrderError
from tinymesh.fold.common.time_units import HOUR
from tinymesh.fold.config.schema import MAX_TICKS
from tinymesh.fold.records import Event
from tinymesh.shell.streaming.checkpoint import StreamCheckpoint
from tinymesh.shell.streaming.deduplication import RecentEvents, get_identity_key
from tinymesh.shell.streaming.engine import StreamEngine
from tinymesh.shell.streaming.jump_rules import JumpRules, Timeline
from tinymesh.shell.streaming.jumps import JumpRecord, JumpState, JumpTracker
from tinymesh.shell.streaming.scorer import EngineState

MIN_DEDUPLICATION_SECONDS = HOUR


class FeedState(NamedTuple):
    """The part of a stream's state that a rollback restores."""

    engine: EngineState
    recent_events: RecentEvents
    poll_times: Mapping[str, int]


type StreamState = JumpState[FeedState]
"""The entire state of an event stream."""


class EventIngestor:
    """Puts normalized events in time order for `engine`. An event may be up to `lateness` ticks late."""

    def __init__(self, engine: StreamEngine, lateness: int) -> None:
        model = engine.model
        self._engine = engine
        self._lateness = lateness
        self._ticks_per_second = model.feature_spec.schema.ticks_per_second
        self._deduplicates = model.options.merges_repeated_events
        self._rules = JumpRules.from_model(model, lateness)
        self._tracker = JumpTracker(self._rules, self._append_event, self._is_repeated)

    def restore_state(self, checkpoint: StreamCheckpoint) -> StreamState:
        """Return the state that `checkpoint` stores."""
        current = self._restore_feed(checkpoint)
        base = checkpoint.before_jump or checkpoint
        before = current if base is checkpoint else self._restore_feed(base)
        latest = before.engine.group.latest
        timeline = Timeline(
            time=None if latest is None else latest.ingestion_time,
            episode=base.memory.episode if latest is None else latest.episode,
            mean_step=base.mean_step or self._rules.initial_step,
            event_count=base.memory.seen + len(base.pending_events),
        )
        record = JumpRecord(checkpoint.jump_events, checkpoint.parked_events, checkpoint.reapplied_indices)
        return self._tracker.restore_state(current, before, timeline, record)

    def create_checkpoint(self, state: StreamState) -> StreamCheckpoint:
        """Return `state` as plain records."""
        timeline = state.jumps[0].before if state.jumps else state.timeline
        # Events that are recent relative to the oldest jump's origin are stored too.
        window_end = -MAX_TICKS if timeline.time is None else timeline.time
        mean_step = None if timeline.mean_step == self._rules.initial_step else timeline.mean_step
        checkpoint = evolve(
            self._store_feed(state.current, window_end), lateness=self._lateness, parked_events=state.parked
        )
        if not state.jumps:
            return evolve(checkpoint, mean_step=mean_step)
        before_jump = evolve(self._store_feed(state.jumps[0].state, window_end), mean_step=mean_step)
        events, _, reapplied_indices = state.to_record()
        return evolve(checkpoint, before_jump=before_jump, jump_events=events, reapplied_indices=reapplied_indices)

    def ingest_event(self, state: StreamState, event: Event) -> StreamState:
        """Return `state` with `event`, unless it is a repeat. Raise `OrderError` if it is too late."""
        return self._tracker.add_event(state, event)

    def roll_back(self, state: StreamState, event: Event) -> StreamState:
        """Return `state` without any unconfirmed jump that `event` contradicts."""
        return self._tracker.roll_back(state, event.ingestion_time, event.episode)

    def run_query[R](
        self, state: StreamState, cutoff: int, query: Callable[[EngineState], tuple[EngineState, R]]
    ) -> tuple[StreamState, R]:
        """Return the state to commit, and the result of `query` on the engine's state as of `cutoff`."""

        def query_feed(feed: FeedState) -> tuple[FeedState, R]:
            engine_state, result = query(feed.engine)
            return FeedState(engine_state, feed.recent_events, feed.poll_times), result

        return self._tracker.run_query(state, cutoff, query_feed)

    def _is_repeated(self, state: FeedState, event: Event) -> bool:
        """Return whether `event` repeats a recent one."""
        if (latest := state.engine.group.latest) is None or not self._deduplicates:
            return False
        original = state.recent_events.find_event(get_identity_key(event), latest.ingestion_time)
        # Equal events with no actor are ties while their time is the latest.
        return original is not None and (event.actor is not None or original.ingestion_time < latest.ingestion_time)

    def _append_event(self, state: FeedState, event: Event) -> FeedState:
        """Return `state` with `event`, or the same object if `event` is a repeat."""
        latest = state.engine.group.latest
        # An event that occurred after the latest ingestion time of its episode is neither repeated nor late.
        if latest is not None and (event.time <= latest.ingestion_time or event.episode != latest.episode):
            if self._is_repeated(state, event):
                return state
            if event.episode == latest.episode and event.ingestion_time < latest.ingestion_time:
                event = self._delay_event(event, latest.ingestion_time)
        recent_events = state.recent_events.add_event(event)
        return FeedState(self._engine.append_event(state.engine, event), recent_events, state.poll_times)

    def _delay_event(self, event: Event, latest_time: int) -> Event:
        """Return the late `event` as known at `latest_time`."""
        delay = latest_time - event.ingestion_time
        if delay > self._lateness:
            raise OrderError(
                f"time {event.ingestion_time} is out of order after time {latest_time}: a stream only moves forward, "
                f"unless it is started with lateness={delay / self._ticks_per_second:g} seconds or more"
            )
        return evolve(event, known_at=latest_time)

    def _restore_feed(self, checkpoint: StreamCheckpoint) -> FeedState:
        window = compute_deduplication_window(self._lateness, self._ticks_per_second)
        recent_events = RecentEvents.from_events(checkpoint.recent_events, window)
        return FeedState(self._engine.restore_state(checkpoint), recent_events, checkpoint.poll_times)

    def _store_feed(self, state: FeedState, window_end: int) -> StreamCheckpoint:
        recent_events = state.recent_events.list_events(window_end)
        checkpoint = self._engine.create_checkpoint(state.engine)
        return evolve(checkpoint, recent_events=recent_events, poll_times=state.poll_times)


def compute_deduplication_window(lateness: int, ticks_per_second: int) -> int:
    """Return the ticks for which a repeated event is detected, given `lateness` in ticks."""
    return max(lateness, MIN_DEDUPLICATION_SECONDS * ticks_per_second)
