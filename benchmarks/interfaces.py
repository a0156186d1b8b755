"""The public API against a TGN memory in PyTorch.

The two are different models, so tinymesh's outputs are checked against the pure fold and the batch path instead.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import tinymesh
from benchmarks.peers.tgn_memory import TgnMemory
from benchmarks.synthetic_logs import simulate_arrays, simulate_trips
from benchmarks.timing import Result, assert_close, compare_with_peers
from tinymesh.fold import Event, Fold, Query, Relation

EVENT_COUNT = 1_000_000
NODE_COUNT = 1000
HIDDEN_SIZE = 4
TGN_BATCH_SIZE = 200
STREAMED_EVENT_COUNT = 2000


def benchmark_bulk() -> Iterator[Result]:
    """Time the path from unsorted arrays to each event's node state and mean neighbor state."""
    time, node, values, (source, destination) = simulate_arrays(EVENT_COUNT, NODE_COUNT)
    memory = tinymesh.GruMemory(3, HIDDEN_SIZE)
    compute_reads = partial(memory.reads, time, node, values, edges=(source, destination))
    peer = TgnMemory(NODE_COUNT, 3, HIDDEN_SIZE)
    read_nodes = torch.tensor(np.column_stack([np.arange(NODE_COUNT), source.reshape(NODE_COUNT, 3)]))

    @torch.inference_mode()
    def compute_peer_reads() -> np.ndarray:
        peer.reset_states()
        order = torch.from_numpy(time).argsort()
        columns = (torch.from_numpy(column)[order].split(TGN_BATCH_SIZE) for column in (node, time, values))
        batch_states = []
        for batch_nodes, batch_times, batch_values in zip(*columns, strict=True):
            batch_states.append(peer.states.index_select(0, read_nodes.index_select(0, batch_nodes).view(-1)))
            peer.observe_batch(batch_nodes, batch_times, batch_values)
        states = torch.cat(batch_states).view(EVENT_COUNT, -1, HIDDEN_SIZE)
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1).numpy()

    early_rows = np.argsort(time)[:5000]
    events = [Event(int(time[row]), int(node[row]), tuple(values[row].tolist())) for row in early_rows]
    fold = Fold(memory.cell(), Relation.of(zip(source.tolist(), destination.tolist(), strict=True)))
    expected_means = [
        np.average([message.state for message in read.messages], 0, [message.weight for message in read.messages])
        for read in fold.reads(events, [Query(event.time, event.node) for event in events[-200:]])
    ]
    assert_close(compute_reads().neighbours[early_rows[-200:]], expected_means)
    peer_variants = {f"TGN memory, batches of {TGN_BATCH_SIZE}": compute_peer_reads}
    yield compare_with_peers("Arrays to neighbor reads, 1M events", compute_reads, peer_variants, round_count=3)


def stream_forecasts(model: tinymesh.Forecaster, rows: list[tuple]) -> list[float]:
    """Observe each `(time, node, actor)` in `rows` in a new stream, and return the forecast for its node."""
    stream = model.stream()
    forecasts = []
    for time, node, actor in rows:
        stream.observe(time, node, actor=actor)
        forecasts.append(stream.predict(node).prediction[0])
    return forecasts


def assert_stream_matches_batch(model: tinymesh.Forecaster, rows: list[tuple]) -> None:
    """Assert that the streamed forecast after the last event at each time equals `model.predict`'s."""
    time, stop, trip = map(np.array, zip(*rows, strict=True))
    last_rows = np.flatnonzero(np.diff(time))
    queries = {"cutoff": time[last_rows] + 1, "stop": stop[last_rows]}
    expected = model.predict({"time": time, "stop": stop, "trip": trip}, queries).prediction
    assert_close(np.array(stream_forecasts(model, rows))[last_rows], expected)


def benchmark_stream() -> Iterator[Result]:
    """Time one event and one forecast. The events follow the training period, so prediction intervals adapt."""
    log = tinymesh.read_events(simulate_trips(50_000), time="time", node="stop", actor="trip")
    task = tinymesh.next_gap(log)
    streamed_events = log.events[-2 * STREAMED_EVENT_COUNT : -STREAMED_EVENT_COUNT]
    rows = [(event.time, event.node, event.actor) for event in streamed_events.records()]
    peer = TgnMemory(NODE_COUNT, 1, HIDDEN_SIZE)
    head = torch.nn.Sequential(torch.nn.Linear(2 * HIDDEN_SIZE, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    @torch.inference_mode()
    def stream_peer_forecasts() -> None:
        peer.reset_states()
        values = torch.ones(1, 1)
        for time, node, _ in rows:
            # The head reads two adjacent rows: the states of the upstream stop and of this one.
            node_index = int(node) + 1
            peer.observe_event(node_index, time, values)
            head(peer.states[node_index - 1 : node_index + 1].view(1, -1)).item()

    for arm in "memory/true", "actor/true":
        model = tinymesh.fit(task, arm, steps=100)
        assert_stream_matches_batch(model, rows)
        yield compare_with_peers(
            f"One streamed event and forecast, {arm}",
            partial(stream_forecasts, model, rows),
            {"TGN memory, one event at a time": stream_peer_forecasts},
            operation_count=STREAMED_EVENT_COUNT,
        )
