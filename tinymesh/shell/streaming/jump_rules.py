"""The rules that classify a time step as a jump, and decide whether later input confirms or contradicts it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from attrs import frozen

from tinymesh.fold.common.time_units import DAY, HOUR
from tinymesh.fold.features.status import STALENESS_FACTOR
from tinymesh.fold.records import Event, Id
from tinymesh.shell.inference.model import Model

JUMP_FACTOR = 8
"""A step of more than this many mean steps is a jump."""

CONFIRMATION_STEP_COUNT = 32
"""The minimum number of steps that confirm a jump, and the time constant of the mean step."""

LONG_JUMP_SECONDS = 20 * DAY
"""A longer jump may be a wrong month or year."""

MAX_UNCONFIRMED_EVENTS = 50_000
"""This many events confirm any jump, which bounds the memory that rollbacks need."""


class Timeline(NamedTuple):
    """Time statistics of the applied events. A *step* is the difference between consecutive distinct times.

    Attributes:
        time: The latest time, or None before the first event.
        episode: The episode in progress.
        mean_step: The exponential moving average of the steps, each clipped so that jumps barely affect it.
        event_count: The number of events.
        step_count: The number of steps of at most `JumpRules.max_step`.
        elapsed: The sum of those steps.
        reapplied_count: The value of `event_count` after the last event that had been parked. Such events are no
            evidence for a jump, so they add no steps and do not advance `time`.
    """

    time: int | None
    episode: Id | None
    mean_step: float
    event_count: int = 0
    step_count: int = 0
    elapsed: int = 0
    reapplied_count: int = 0

    def is_followed_by(self, time: int, episode: Id | None) -> bool:
        """Return whether input at `time` in `episode` is in order."""
        return self.time is not None and time >= self.time and episode == self.episode


class Jump[S](NamedTuple):
    """A step of `length` ticks to `event`, from `state` with the timeline `before` to the timeline `after`.

    An episode's first event has no predecessor, so it is always a jump. Its `length` is zero unless it is long.
    """

    state: S
    before: Timeline
    after: Timeline
    event: Event
    length: float


@frozen
class JumpRules:
    """Thresholds in ticks.

    Attributes:
        lateness: The maximum delay of an event that needs no rollback.
        initial_step: The mean step of a stream that has no events.
        max_step: The longest step that is plausible given the training data.
        max_excess: A step that exceeds the mean by more than this is a jump, however large the mean is.
        long_jump: `LONG_JUMP_SECONDS` in ticks.
        training_end: The time from which a stream's first event jumps, or None if it is unknown.
        max_event_count: More events than this confirm any jump.
    """

    lateness: int
    initial_step: float
    max_step: float
    max_excess: float
    long_jump: float
    training_end: float | None
    max_event_count: int = MAX_UNCONFIRMED_EVENTS

    @classmethod
    def from_model(cls, model: Model, lateness: int) -> JumpRules:
        """Return the rules for an event stream of `model`. `lateness` is in ticks."""
        spec = model.feature_spec
        ticks_per_second = spec.schema.ticks_per_second
        max_step = STALENESS_FACTOR * spec.max_idle_time if 0 < spec.max_idle_time < math.inf else DAY
        summary = model.training_summary
        return cls(
            lateness=lateness,
            initial_step=min(spec.time_scale, max_step, HOUR) * ticks_per_second,
            max_step=max_step * ticks_per_second,
            max_excess=HOUR * ticks_per_second,
            long_jump=LONG_JUMP_SECONDS * ticks_per_second,
            training_end=None if summary is None else summary.last * ticks_per_second,
        )

    @classmethod
    def from_series_model(cls, model: Model, step_seconds: int) -> JumpRules:
        """Return the rules for a series stream of `model`, whose ticks and events are steps of `step_seconds`."""
        summary = model.training_summary
        node_count = len(model.feature_spec.vocabulary.nodes)
        return cls(
            lateness=0,
            initial_step=1,
            max_step=JUMP_FACTOR,
            max_excess=1,
            long_jump=max(LONG_JUMP_SECONDS / max(step_seconds, 1), JUMP_FACTOR),
            training_end=None if summary is None else summary.last,
            max_event_count=max(MAX_UNCONFIRMED_EVENTS // node_count, 2 * CONFIRMATION_STEP_COUNT),
        )

    def compute_threshold(self, mean_step: float) -> float:
        """Return the length above which a step is a jump, given `mean_step`."""
        return min(JUMP_FACTOR * mean_step, mean_step + self.max_excess, self.max_step)

    def update_mean_step(self, mean_step: float, step: int) -> float:
        """Return `mean_step` after one more `step`."""
        return mean_step + (min(step, JUMP_FACTOR * mean_step, self.max_step) - mean_step) / CONFIRMATION_STEP_COUNT

    def is_jump(self, timeline: Timeline, time: int) -> bool:
        """Return whether the step from `timeline` to `time` is a jump."""
        return timeline.time is None or time - timeline.time > self.compute_threshold(timeline.mean_step)

    def advance_timeline(self, timeline: Timeline, event: Event) -> Timeline:
        """Return `timeline` after `event`."""
        time, episode, mean_step, event_count, step_count, elapsed, reapplied_count = timeline
        if time is None or event.episode != episode:
            time = event.ingestion_time
        elif (step := event.ingestion_time - time) > 0:
            time += step
            mean_step = self.update_mean_step(mean_step, step)
            if step <= self.max_step:
                step_count += 1
                elapsed += step
        return Timeline(time, event.episode, mean_step, event_count + 1, step_count, elapsed, reapplied_count)

    def detect_jump[S](self, state: S, before: Timeline, after: Timeline, event: Event) -> Jump[S] | None:
        """Return the jump from `state` to `event`, or None for an ordinary step."""
        time = event.ingestion_time
        if before.time is not None and event.episode == before.episode:
            return Jump(state, before, after, event, time - before.time) if self.is_jump(before, time) else None
        origin = self._get_origin(before)
        length = 0 if origin is None else time - origin
        return Jump(state, before, after, event, length if length > self.long_jump else 0)

    def is_confirmed(self, jumps: Sequence[Jump[Any]], index: int, timeline: Timeline) -> bool:
        """Return whether the stream has run for enough steps after `jumps[index]`, and for longer than it skipped."""
        jump = jumps[index]
        step_count, elapsed = measure_run(jumps, index, timeline)
        if step_count > CONFIRMATION_STEP_COUNT and elapsed > jump.length:
            return True
        return timeline.event_count - max(jump.before.event_count, timeline.reapplied_count) > self.max_event_count

    def find_contradicted_jump(
        self, jumps: Sequence[Jump[Any]], timeline: Timeline, time: int, episode: Id | None
    ) -> int | None:
        """Return the index of the jump that skips `time` in `episode`, if input there contradicts it."""
        for index in reversed(range(len(jumps))):
            if self._follows_origin(jumps[index], time, episode):
                return index if self._is_contradicted(jumps, index, timeline, time) else None
        return None

    def _get_origin(self, timeline: Timeline) -> float | None:
        return self.training_end if timeline.time is None else timeline.time

    def _follows_origin(self, jump: Jump[Any], time: int, episode: Id | None) -> bool:
        """Return whether input at `time` in `episode` would be valid in the state before `jump`."""
        before = jump.before
        if before.time is not None and episode == before.episode:
            # An episode that has ended can return only if its successor's name may be a wrong date.
            is_reachable = jump.event.episode == episode or jump.length > self.long_jump
            return is_reachable and time >= before.time - self.lateness
        if episode != jump.event.episode:
            return False
        # An episode may start at any time. Of two starts that are far apart, the one nearer the origin is valid.
        origin = self._get_origin(before)
        jump_time = jump.event.ingestion_time
        return origin is None or jump_time - time <= self.long_jump or abs(time - origin) < abs(jump_time - origin)

    def _is_contradicted(self, jumps: Sequence[Jump[Any]], index: int, timeline: Timeline, time: int) -> bool:
        """Return whether input at `time`, which follows the origin of `jumps[index]`, causes its rollback."""
        jump = jumps[index]
        lead = jump.event.ingestion_time - time
        min_lead = min(self.compute_threshold(jump.before.mean_step), jump.length / 2 or math.inf)
        if lead <= max(self.lateness, min_lead) or self.is_confirmed(jumps, index, timeline):
            return False
        step_count, elapsed = measure_run(jumps, index, timeline)
        if step_count <= CONFIRMATION_STEP_COUNT:
            return True
        if jump.length > self.long_jump:
            return lead > jump.length / 2
        # The corrected clock of a feed has advanced during the run, whereas a straggler's time has not.
        return jump.length - lead >= elapsed / 2


def measure_run(jumps: Sequence[Jump[Any]], index: int, timeline: Timeline) -> tuple[int, int]:
    """Return the step count and elapsed ticks from `jumps[index]` to `timeline`, or to a much longer later jump."""
    jump = jumps[index]
    min_length = 2 * jump.length
    end = next((later.before for later in jumps[index + 1 :] if later.length > min_length), timeline)
    return end.step_count - jump.after.step_count, end.elapsed - jump.after.elapsed
