"""The stream engine, which applies events in time order and forecasts as the batch path does."""

from collections.abc import Callable

from rpds import HashTrieMap

from tinymesh.fold.common.errors import InputError, OrderError
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.index.columns import Clock
from tinymesh.fold.memory import Memory, Snapshot
from tinymesh.fold.records import Event
from tinymesh.fold.step import Fold
from tinymesh.shell.inference.model import Model
from tinymesh.shell.streaming.actor_scorer import ActorScorer
from tinymesh.shell.streaming.assembler import QueryAssembler
from tinymesh.shell.streaming.checkpoint import StreamCheckpoint
from tinymesh.shell.streaming.conformal import IntervalState
from tinymesh.shell.streaming.model_fold import CellState, create_fold
from tinymesh.shell.streaming.node_scorer import NodeScorer
from tinymesh.shell.streaming.pending_group import PendingGroup, compute_exact_memory
from tinymesh.shell.streaming.scorer import NO_FORECASTS, EngineState, StreamQueries, StreamScorer

SCORER_TYPES: frozendict[str, Callable[[QueryAssembler, Fold[CellState]], StreamScorer]] = frozendict(
    neighbor_messages=NodeScorer, candidate_actors=NodeScorer, named_actor=ActorScorer
)
"""The scorer for each `ContextReader.name`."""


class StreamEngine:
    """Maps an `EngineState` to the next one. It reuses scratch buffers, so it is not thread-safe."""

    def __init__(self, model: Model, clock: Clock) -> None:
        self.model = model
        self.fold = create_fold(model)
        self.assembler = QueryAssembler(model, clock)
        self.scorer = SCORER_TYPES[model.feature_spec.context_reader.name](self.assembler, self.fold)

    def restore_state(self, checkpoint: StreamCheckpoint) -> EngineState:
        """Return the engine's part of `checkpoint`."""
        return EngineState(
            PendingGroup.from_events(checkpoint.memory.restore(), checkpoint.pending_events),
            IntervalState.from_conformal_state(checkpoint.conformal_state, len(self.model.output_levels)),
            HashTrieMap(checkpoint.transition_history),
        )

    def create_checkpoint(self, state: EngineState) -> StreamCheckpoint:
        """Return a checkpoint with the engine's fields set from `state`."""
        return StreamCheckpoint(
            memory=Snapshot.of(state.group.base_memory),
            pending_events=tuple(state.group.events)[::-1],
            conformal_state=self.scorer.flush_intervals(state).to_conformal_state(),
            transition_history=tuple(sorted(state.transitions.items())),
        )

    def compute_memory(self, state: EngineState) -> Memory[CellState]:
        """Return the memory after all events in `state`."""
        return compute_exact_memory(self.fold, state.group)

    def append_event(self, state: EngineState, event: Event) -> EngineState:
        """Return `state` with `event`, which has the model's ids and does not precede an event of its episode."""
        latest = state.group.latest
        if latest is None:
            state = state._replace(group=PendingGroup.create_empty(state.group.base_memory, event.episode))
        elif event.episode != latest.episode:
            state = self._start_episode(state, event)
        elif event.ingestion_time != latest.ingestion_time:
            state = self.scorer.close_group(state, PendingGroup.create_empty(self.compute_memory(state), event.episode))
        group = state.group.add_event(self.scorer.prepare_event(state, event))
        return EngineState(group, state.intervals, state.transitions, NO_FORECASTS, state.pending_transitions)

    def forecast_queries(self, state: EngineState, queries: StreamQueries) -> tuple[EngineState, Forecast]:
        """Return an equivalent state with updated caches, and the forecast for `queries`."""
        validate_cutoff(state, queries.cutoff)
        return self.scorer.forecast_queries(state, queries)

    def _start_episode(self, state: EngineState, event: Event) -> EngineState:
        """Return the initial state of the episode of `event`."""
        memory = self.compute_memory(state)
        if event.episode is None:
            raise InputError(f"episode is required while episode {memory.episode!r} is in progress, got {event}")
        intervals = IntervalState.from_conformal_state(None, len(self.model.output_levels))
        return EngineState(PendingGroup.create_empty(memory, event.episode), intervals, HashTrieMap())


def validate_cutoff(state: EngineState, cutoff: int) -> None:
    """Raise `OrderError` if `cutoff` is before the latest event in `state`."""
    if (latest := state.group.latest) is not None and cutoff < latest.ingestion_time:
        raise OrderError(f"cutoff {cutoff} is before time {latest.ingestion_time} of the stream's latest event")
