"""The state of a stream as plain records, for storage and pickling."""

from collections.abc import Mapping

from attrs import frozen

from tinymesh.fold.evaluation.conformal import ConformalState
from tinymesh.fold.memory import Memory, Snapshot
from tinymesh.fold.records import Event
from tinymesh.shell.streaming.model_fold import CellState


@frozen
class StreamCheckpoint:
    """Everything that is needed to resume a stream. Times are in ticks.

    Attributes:
        memory: The memory before `pending_events`.
        pending_events: The events at the latest time, in arrival order. More may arrive at that time.
        conformal_state: The scales of the prediction intervals, or None for the initial ones.
        transition_history: The latest actor transitions for each key, newest first.
        recent_events: The events within the deduplication window.
        lateness: The maximum delay of an accepted event.
        before_jump: The checkpoint before the oldest unconfirmed timestamp jump, if there is one.
        jump_events: The events ingested since `before_jump`.
        parked_events: The events that a rollback removed, in time order.
        poll_times: The last feed time of each recent trip state, for a feed of vehicle positions.
        mean_step: The moving average of the time steps, or None for its initial value.
        reapplied_indices: The indices of the `jump_events` that had been parked.
    """

    memory: Snapshot[CellState]
    pending_events: tuple[Event, ...]
    conformal_state: ConformalState | None = None
    transition_history: tuple[tuple[int, tuple[float, ...]], ...] = ()
    recent_events: tuple[Event, ...] = ()
    lateness: int = 0
    before_jump: StreamCheckpoint | None = None
    jump_events: tuple[Event, ...] = ()
    parked_events: tuple[Event, ...] = ()
    poll_times: Mapping[str, int] = frozendict()
    mean_step: float | None = None
    reapplied_indices: tuple[int, ...] = ()

    @classmethod
    def create_empty(cls) -> StreamCheckpoint:
        """Return the checkpoint of a stream that has ingested no event."""
        return cls(Snapshot.of(Memory()), ())
