"""Default settings, derived from the training events.

Actors on fixed routes need little memory. If they choose their transitions, as cases in a process do, or if a node's
categories keep changing, then cells are larger, gradients reach further back, and embeddings start as noise, so that
states distinguish the transitions from the first step.
"""

from collections.abc import Callable

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray, Int64Array, get_run_bounds, mark_run_starts
from tinymesh.fold.config.settings import Settings, Training
from tinymesh.fold.index.asof_join import Sequences
from tinymesh.fold.index.columns import Events, compute_sort_key
from tinymesh.fold.index.event_deltas import find_actor_transitions
from tinymesh.fold.index.reachability import MAX_AGE_IN_HOPS

FIXED_ROUTE_SHARE = 0.9
"""Routes count as fixed if at least this share of transitions are the most frequent one from their location."""
MIN_BPTT_LENGTH = 4
MAX_BPTT_LENGTH = 16
HIDDEN_SIZE = 32
EMBEDDING_SIZE = 16
WAIT_WIDTHS = (192, 64)
NEXT_STEP_EPOCHS = 16
STEP_RANGE = (1000, 8000)
WEIGHT_DECAY_EVENTS = 5000
"""Weight decay is this number divided by the number of events."""
MAX_AGE_FACTOR = 4
MAX_AGE_LIMIT = 1e10
MIN_EVENTS_PER_NODE = 50


@frozen(eq=False)
class LogProfile:
    """The properties of a training log with actors that presets depend on. `arrivals` are its unmasked `events`."""

    events: Events
    arrivals: Events
    has_fixed_routes: bool
    has_named_actors: bool


type ActorPreset = Callable[[Training, LogProfile], Training]
"""Adapts the `actor` family's default sizes to a log."""


def choose_settings(
    events: Events, ticks_per_second: int, max_gap: float, preset: ActorPreset, *, has_named_actors: bool
) -> Settings:
    """Return the default settings for training `events`. `has_named_actors` says whether any query names an actor."""
    settings = Settings()
    arrivals = events[~events.masked] if events.masked.any() else events
    origin_rows, destination_rows = find_actor_transitions(arrivals)
    if not len(destination_rows):
        return evolve(settings, memory=choose_memory_training(settings, events))
    hop_seconds = (arrivals.time[destination_rows] - arrivals.time[origin_rows]) / ticks_per_second
    location = compute_sort_key(arrivals.node, arrivals.category)
    has_fixed_routes = compute_modal_share(location[origin_rows], location[destination_rows]) >= FIXED_ROUTE_SHARE
    profile = LogProfile(events, arrivals, has_fixed_routes, has_named_actors)
    max_age = choose_max_age(profile, hop_seconds, max_gap)
    return evolve(settings, max_age=max_age, actor=preset(settings.actor, profile))


def choose_memory_training(settings: Settings, events: Events) -> Training:
    """Return the `memory` family's sizes for `events` with no actors: larger ones if nodes change category often."""
    node_sequences = Sequences.from_events(events, events.node)
    previous_rows = node_sequences.get_previous_rows(len(events))
    change_count = (events.category[previous_rows] != events.category)[previous_rows != NULL_INDEX].sum()
    if change_count <= (1 - FIXED_ROUTE_SHARE) * len(events):
        return settings.memory
    bptt_length = choose_bptt_length(node_sequences)
    return evolve(settings.actor, hidden=HIDDEN_SIZE // 2, embedding_spread=1.0, window=bptt_length)


def choose_max_age(profile: LogProfile, hop_seconds: FloatArray, max_gap: float) -> float | None:
    """Return the seconds for which an idle actor stays in memory, or None for the reach relation's default."""
    if profile.has_named_actors:
        if max_gap <= MAX_AGE_LIMIT:
            return max_gap
        return min(max(MAX_AGE_FACTOR * float(hop_seconds.max()), 1.0), MAX_AGE_LIMIT)
    if profile.has_fixed_routes or not hop_seconds.any():
        return None
    return float(max(np.quantile(hop_seconds, 0.99), MAX_AGE_IN_HOPS * np.median(hop_seconds[hop_seconds > 0])))


def apply_node_preset(training: Training, profile: LogProfile) -> Training:
    """Adapt `training` to labels at nodes. Sizes stay small, since each sample replays a node and its candidates."""
    if profile.has_fixed_routes:
        return training
    hidden_size = HIDDEN_SIZE // 2 if profile.has_named_actors else training.hidden
    bptt_length = min(choose_actor_bptt_length(profile.arrivals), 2 * MIN_BPTT_LENGTH)
    return evolve(training, hidden=hidden_size, embedding_spread=1.0, window=bptt_length)


def apply_wait_preset(training: Training, profile: LogProfile) -> Training:
    """Adapt `training` to waits, which need a wider head on fixed routes."""
    if profile.has_fixed_routes:
        return evolve(training, widths=WAIT_WIDTHS, hidden=HIDDEN_SIZE // 2, embedding=EMBEDDING_SIZE)
    return apply_node_preset(training, profile)


def apply_arrival_preset(training: Training, profile: LogProfile) -> Training:
    """Adapt `training` to arrivals. With few events for each node, embeddings would overfit the anchor's errors."""
    event_count = len(profile.events)
    if event_count < MIN_EVENTS_PER_NODE * len(np.unique(profile.events.node)):
        return evolve(training, widths=(8,), embedding=0, weight_decay=10.0)
    weight_decay = min(10 * WEIGHT_DECAY_EVENTS / event_count, 10.0)
    return evolve(training, hidden=HIDDEN_SIZE // 2, embedding=EMBEDDING_SIZE, weight_decay=weight_decay)


def apply_next_step_preset(training: Training, profile: LogProfile) -> Training:
    """Adapt `training` to labels about an actor's next event."""
    event_count = len(profile.events)
    return evolve(
        training,
        hidden=HIDDEN_SIZE,
        embedding=EMBEDDING_SIZE,
        embedding_spread=1.0,
        window=MIN_BPTT_LENGTH if profile.has_fixed_routes else choose_actor_bptt_length(profile.arrivals),
        steps=int(np.clip(NEXT_STEP_EPOCHS * event_count // training.batch, *STEP_RANGE)),
        checkpoints=20,
        weight_decay=min(WEIGHT_DECAY_EVENTS / event_count, 1.0),
    )


def compute_modal_share(origin: Int64Array, destination: Int64Array) -> float:
    """Return the share of transitions that go to the most frequent `destination` of their `origin`.

    >>> compute_modal_share(np.array([0, 0, 0, 1]), np.array([1, 1, 2, 0]))
    0.75
    """
    pair_keys = compute_sort_key(origin, destination)
    order = np.argsort(pair_keys)
    pair_starts, pair_counts = get_run_bounds(mark_run_starts(pair_keys[order]))
    origin_starts, _ = get_run_bounds(mark_run_starts(origin[order[pair_starts]]))
    return float(np.maximum.reduceat(pair_counts, origin_starts).sum() / len(origin))


def choose_actor_bptt_length(events: Events) -> int:
    """Return `choose_bptt_length` for the actors' sequences in `events`."""
    return choose_bptt_length(Sequences.from_events(events, events.actor, events.actor != NULL_INDEX))


def choose_bptt_length(sequences: Sequences) -> int:
    """Return the power of two that covers the full history of 90% of the events in `sequences`, within the limits."""
    depth = np.quantile(sequences.compute_depths()[:-1], 0.9)
    return int(np.clip(2 ** np.ceil(np.log2(depth)), MIN_BPTT_LENGTH, MAX_BPTT_LENGTH))
