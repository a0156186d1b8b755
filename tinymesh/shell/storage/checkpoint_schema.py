"""The stored keys of a stream's checkpoint in format 2."""

import numpy as np

from tinymesh.fold.evaluation.conformal import ConformalState
from tinymesh.fold.memory import MemoryEntry, Snapshot
from tinymesh.fold.records import Arrival, Event
from tinymesh.shell.storage.codecs import (
    BOOLEAN,
    COUNT,
    FLOAT,
    FLOATS,
    ID,
    INTEGER,
    STRINGS,
    Codec,
    declare_converted,
    declare_fixed_tuple,
    declare_mapping,
    declare_optional,
    declare_record,
    declare_scalar_or_tuple,
    declare_tuple,
    store_as,
)
from tinymesh.shell.streaming.checkpoint import StreamCheckpoint
from tinymesh.shell.streaming.model_fold import CellState

OPTIONAL_ID = declare_optional(ID)
OPTIONAL_INTEGER = declare_optional(INTEGER)
LOCATION = declare_fixed_tuple(ID, STRINGS)
# A stream has too many small vectors to store each as a tensor.
INLINE_VECTOR = Codec(
    lambda array, path, tensors: array.tolist(),
    lambda document, tensors: np.array(FLOATS.decode(document, tensors), np.float32),
)

EVENT = declare_record(Event)(
    time=store_as("time", INTEGER),
    node=store_as("node", ID),
    value=store_as("value", declare_scalar_or_tuple(FLOAT)),
    actor=store_as("actor", OPTIONAL_ID),
    category=store_as("category", STRINGS),
    episode=store_as("episode", OPTIONAL_ID),
    known_at=store_as("known_at", OPTIONAL_INTEGER),
    masked=store_as("masked", BOOLEAN),
)
EVENTS = declare_tuple(EVENT)
CELL_STATE = declare_record(CellState)(
    event_count=store_as("count", COUNT),
    first_time=store_as("began", INTEGER),
    last_time=store_as("reached", INTEGER),
    hidden=store_as("hidden", INLINE_VECTOR),
    inputs=store_as("inputs", INLINE_VECTOR),
    measurement=store_as("measured", declare_converted(FLOAT, float, float)),
)
ARRIVAL = declare_record(Arrival)(
    gap=store_as("gap", OPTIONAL_INTEGER),
    tied=store_as("tied", BOOLEAN),
    after_tie=store_as("after_tie", BOOLEAN),
    hop=store_as("hop", OPTIONAL_INTEGER),
    origin=store_as("origin", declare_optional(LOCATION)),
    event=store_as("event", EVENT),
)
MEMORY_ENTRY = declare_record(MemoryEntry)(
    updated=store_as("updated", OPTIONAL_INTEGER),
    serial=store_as("serial", INTEGER),
    state=store_as("state", CELL_STATE),
    last=store_as("last", ARRIVAL),
)
VISITS = declare_tuple(declare_fixed_tuple(ID, INTEGER))
SNAPSHOT = declare_record(Snapshot)(
    visits=store_as("visits", declare_tuple(declare_fixed_tuple(LOCATION, VISITS))),
    time=store_as("time", OPTIONAL_INTEGER),
    seen=store_as("seen", COUNT),
    episode=store_as("episode", OPTIONAL_ID),
    finished=store_as("finished", declare_tuple(OPTIONAL_ID)),
    nodes=store_as("nodes", declare_tuple(MEMORY_ENTRY)),
    actors=store_as("actors", declare_tuple(MEMORY_ENTRY)),
)
CONFORMAL_STATE = declare_record(ConformalState)(
    scales=store_as("factors", FLOATS),
    pending=store_as("pending", declare_tuple(declare_fixed_tuple(ID, FLOATS))),
    previous_scales=store_as("earlier", FLOATS),
)
TRANSITION_HISTORY = declare_tuple(declare_fixed_tuple(INTEGER, FLOATS))

ENGINE_KEYS = frozendict(
    memory=store_as("memory", SNAPSHOT),
    pending_events=store_as("held", EVENTS),
    conformal_state=store_as("bands", declare_optional(CONFORMAL_STATE)),
    transition_history=store_as("notes", TRANSITION_HISTORY),
    recent_events=store_as("taken", EVENTS),
    mean_step=store_as("mean_step", declare_optional(FLOAT), omit_if=None),
)
CHECKPOINT_BEFORE_JUMP = declare_record(StreamCheckpoint)(
    **ENGINE_KEYS, poll_times=store_as("polled", declare_mapping(INTEGER), omit_if={})
)
STREAM_CHECKPOINT = declare_record(StreamCheckpoint)(
    lateness=store_as("lateness", COUNT),
    **ENGINE_KEYS,
    before_jump=store_as("before_leap", declare_optional(CHECKPOINT_BEFORE_JUMP)),
    jump_events=store_as("leap", EVENTS),
    reapplied_indices=store_as("reapplied", declare_tuple(COUNT), omit_if=[]),
    parked_events=store_as("parked", EVENTS),
    poll_times=store_as("polled", declare_mapping(INTEGER)),
)
