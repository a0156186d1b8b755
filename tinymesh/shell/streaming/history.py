"""The checkpoint of a stream after a history of events, computed with the compiled replay."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
from attrs import evolve
from rpds import HashTrieSet

from tinymesh.fold.common.array_ops import BoolArray, Int64Array, mark_run_starts
from tinymesh.fold.config.schema import MAX_TICKS
from tinymesh.fold.index.columns import Events, Queries
from tinymesh.fold.memory import Snapshot
from tinymesh.shell.inference.model import Model
from tinymesh.shell.inference.predictor import Predictor
from tinymesh.shell.streaming.checkpoint import StreamCheckpoint
from tinymesh.shell.streaming.ingestion import compute_deduplication_window
from tinymesh.shell.streaming.jump_rules import CONFIRMATION_STEP_COUNT, JUMP_FACTOR, JumpRules
from tinymesh.shell.streaming.replay_memory import build_memory

type PredictorFactory = Callable[[Events, Queries], tuple[Predictor, Queries]]
"""Replays events, and returns the predictor with the queries in the model's codes."""

WARM_UP_STEP_COUNT = 4 * CONFIRMATION_STEP_COUNT
"""The number of steps from which the mean step is estimated."""


def replay_history(
    model: Model, events: Events, queries: Queries, lateness: int, create_predictor: PredictorFactory
) -> StreamCheckpoint:
    """Return the checkpoint after `events`, including any jump that they do not confirm. `lateness` is in ticks."""
    rules = JumpRules.from_model(model, lateness)
    is_near = events.time < find_long_jump(events.time, rules)
    episode = events.episode[np.where(is_near, events.time, -MAX_TICKS).argmax()]
    jump_time, mean_step = find_recent_jump(events.time[is_near & (events.episode == episode)], rules)
    is_confirmed = is_near & ((events.time < jump_time) | (events.episode != episode))

    def replay_rows(rows: BoolArray, current_episode: int) -> StreamCheckpoint:
        selected_events = events if rows.all() else events[rows]
        return replay_episode(model, selected_events, queries, current_episode, lateness, create_predictor)

    checkpoint = evolve(replay_rows(is_confirmed, episode), mean_step=mean_step)
    if is_confirmed.all():
        return checkpoint
    # A stray time must not reopen an episode that has ended.
    has_ended = np.isin(events.episode, events.episode[is_confirmed]) & (events.episode != episode)
    if not (is_after_jump := ~is_confirmed & ~has_ended).any():
        return checkpoint
    last_episode = events.episode[np.where(is_after_jump, events.time, -MAX_TICKS).argmax()]
    jump_events = [
        *events[is_after_jump & (events.episode == code)].records() for code in dict.fromkeys([episode, last_episode])
    ]
    current = replay_rows(is_confirmed | is_after_jump, last_episode)
    return evolve(current, before_jump=checkpoint, jump_events=tuple(jump_events))


def find_long_jump(time: Int64Array, rules: JumpRules) -> int:
    """Return the time that ends the earliest unconfirmed long jump in `time`, or `MAX_TICKS`."""
    first_index = max(len(time) - rules.max_event_count - 1, 0)
    times = np.unique(np.partition(time, first_index)[first_index:])
    if not len(steps := np.diff(times)):
        return MAX_TICKS
    is_long = steps > max(rules.long_jump, JUMP_FACTOR * np.median(steps))
    # Each position's sum covers the later steps only.
    plausible_steps = np.where(is_long | (steps > rules.max_step), 0, steps)
    elapsed = plausible_steps.sum() - plausible_steps.cumsum()
    is_open = is_long & (elapsed <= steps)
    return int(times[1:][is_open][0]) if is_open.any() else MAX_TICKS


def find_recent_jump(time: Int64Array, rules: JumpRules) -> tuple[int, float]:
    """Return the end of the first jump in the last steps of the sorted `time` or `MAX_TICKS`, and the mean before."""
    times = time[mark_run_starts(time)][-WARM_UP_STEP_COUNT - CONFIRMATION_STEP_COUNT - 1 :].tolist()
    mean_step = rules.initial_step
    for index, (previous, current) in enumerate(pairwise(times), 1):
        is_recent = len(times) - index <= CONFIRMATION_STEP_COUNT
        if is_recent and current - previous > rules.compute_threshold(mean_step):
            return current, mean_step
        mean_step = rules.update_mean_step(mean_step, current - previous)
    return MAX_TICKS, mean_step


def replay_episode(
    model: Model, events: Events, queries: Queries, episode: int, lateness: int, create_predictor: PredictorFactory
) -> StreamCheckpoint:
    """Return the checkpoint after the `events` of `episode`. All other episodes in `events` have ended."""
    episode_names = events.names.episodes
    finished_episodes = HashTrieSet(episode_names[code] for code in np.unique(events.episode) if code != episode)
    events = model.feature_spec.subject.prepare_events(events[events.episode == episode])
    is_pending = events.time == events.time[-1]
    predictor, queries = create_predictor(events[~is_pending], queries[queries.episode == episode])
    memory = evolve(build_memory(predictor.states), episode=episode_names[episode], finished=finished_episodes)
    transitions = predictor.replay.index.asof_index.get_transition_history()
    window = compute_deduplication_window(lateness, model.feature_spec.schema.ticks_per_second)
    return StreamCheckpoint(
        memory=Snapshot.of(memory),
        pending_events=tuple(events[is_pending].records()),
        conformal_state=predictor.compute_conformal_state(queries),
        transition_history=tuple(transitions.items()),
        recent_events=tuple(events[events.time >= events.time[-1] - window].records()),
        lateness=lateness,
    )


def attach_poll_times(
    checkpoint: StreamCheckpoint, poll_times: Mapping[str, int], ticks_per_second: int
) -> StreamCheckpoint:
    """Return `checkpoint` with `poll_times`, which are in seconds. The state before a jump gets the earlier ones."""
    before_jump = checkpoint.before_jump
    if before_jump is not None:
        jump_seconds = checkpoint.jump_events[0].ingestion_time / ticks_per_second
        earlier_times = {key: time for key, time in poll_times.items() if time < jump_seconds}
        before_jump = evolve(before_jump, poll_times=earlier_times)
    return evolve(checkpoint, poll_times=poll_times, before_jump=before_jump)
