"""`MemoryLayer` against reference loops over the events."""

import functools
from itertools import pairwise
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from tinygrad import Tensor, TinyJit, nn
from tinygrad.helpers import Context

import tinymesh
from tinymesh.fold import InputError
from tinymesh.nn import GRU, MinGRU
from tinymesh.shell.layers import memory_index, memory_layer
from tinymesh.shell.runtime import custom_op, launcher
from tinymesh.shell.runtime.device import select_device

TIME = np.array([5, 1, 3, 3, 2, 4, 3])
NODE = np.array([0, 0, 1, 0, 2, 0, 0])
EPISODE = np.array([0, 0, 0, 0, 0, 1, 0])
QUERIES = tuple(np.array([[1, 3, 4, 9, 9, 9, 9], [0, 0, 1, 0, 2, 0, 3], [0, 0, 0, 0, 0, 1, 0]]))
EDGES = [(0, 1, 2.0), (2, 1, 1.0), (1, 0, 1.0)]
INDEX_ARGUMENTS = {"time": TIME, "node": NODE, "episode": EPISODE, "queries": QUERIES, "edges": EDGES}
HIDDEN_SIZE = 3


def sample_tensor(rng, *shape):
    return Tensor(rng.normal(size=shape).astype(np.float32))


def randomize_weights(module, rng):
    for weight in nn.state.get_parameters(module):
        weight.replace(Tensor(rng.uniform(-1, 1, weight.shape).astype(np.float32)))
    return module


def compute_reference_reads(cell, x):
    """Fold each query's earlier events in plain tinygrad. Node 0's two events at time 3 apply in input order."""
    sorted_rows = sorted(range(len(TIME)), key=lambda row: (TIME[row], x.tolist()[row]))
    zeros = Tensor.zeros(1, HIDDEN_SIZE)
    has_tuple_state = isinstance(cell, nn.LSTMCell)

    @functools.cache
    def fold_rows(rows):
        if not rows:
            return (zeros, zeros) if has_tuple_state else zeros
        return cell(x[rows[-1] : rows[-1] + 1], fold_rows(rows[:-1]))

    def find_rows(cutoff, node, episode):
        return tuple(row for row in sorted_rows if TIME[row] < cutoff and (NODE[row], EPISODE[row]) == (node, episode))

    def read_state(rows):
        return fold_rows(rows)[0] if has_tuple_state else fold_rows(rows)

    reads = []
    for cutoff, node, episode in zip(*(column.tolist() for column in QUERIES), strict=True):
        sources = [(weight, find_rows(cutoff, source, episode)) for source, target, weight in EDGES if target == node]
        total_weight = sum(weight for weight, rows in sources if rows) or 1
        mean_state = sum((read_state(rows) * (weight / total_weight) for weight, rows in sources), zeros)
        reads.append(read_state(find_rows(cutoff, node, episode)).cat(mean_state, dim=1))
    return Tensor.cat(*reads)


def compute_reads_and_gradients(cell_class, read_function):
    """Return the result of `read_function(cell, x)`, and the gradients of `x` and of each weight."""
    rng = np.random.default_rng(0)
    cell = randomize_weights(cell_class(2, HIDDEN_SIZE), rng)
    x = sample_tensor(rng, len(TIME), 2)
    reads = read_function(cell, x)
    (reads * sample_tensor(rng, *reads.shape)).sum().backward()
    weight_gradients = [weight.grad for weight in nn.state.get_parameters(cell)]
    tensors = [tensor.contiguous() for tensor in (reads, x.grad, *weight_gradients)]
    Tensor.realize(*tensors)
    return [tensor.numpy() for tensor in tensors]


@functools.cache
def compute_reference_results(cell_class):
    with Context(NOOPT=1):
        return compute_reads_and_gradients(cell_class, compute_reference_reads)


@pytest.mark.parametrize("cell_class", [MinGRU, nn.LSTMCell])
def test_reads_and_gradients_equal_plain_tinygrad(cell_class, device):
    results = compute_reads_and_gradients(
        cell_class, lambda cell, x: tinymesh.MemoryLayer(cell, HIDDEN_SIZE, device=device)(x, **INDEX_ARGUMENTS)
    )
    for actual, expected in zip(results, compute_reference_results(cell_class), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_index_is_independent_of_query_chunking(monkeypatch):
    def build_gather_arrays():
        index = tinymesh.MemoryLayer.index(**INDEX_ARGUMENTS)
        return [tensor.numpy() for tensor in (*index.forward_gather, *index.backward_gather)]

    expected = build_gather_arrays()
    query_slices = [slice(start, stop) for start, stop in pairwise([0, 2, 3, 7])]
    monkeypatch.setattr(memory_index, "partition_queries", lambda *_: query_slices)
    np.testing.assert_equal(build_gather_arrays(), expected)


class UnevenSequences:
    """A `MinGRU` on 1,500 events in up to 400 sequences of very different lengths."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.nodes = (rng.random(1500) ** 3 * 400).astype(int)
        self.cell = randomize_weights(MinGRU(4, 4), rng)
        self.tensors = [sample_tensor(rng, 1500, 4), *nn.state.get_parameters(self.cell)]
        self.read_gradient = rng.normal(size=(1500, 4))
        self.index = tinymesh.MemoryLayer.index(time=np.arange(1500), node=self.nodes)

    def run_layer(self, **device_overrides):
        """Return the reads, followed by the gradient of each of `tensors`."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launcher, "MIN_PARALLEL_FLOPS", 0)
            patch.setattr(
                memory_layer, "select_device", lambda _: attrs.evolve(select_device("CPU"), **device_overrides)
            )
            reads = tinymesh.MemoryLayer(self.cell, 4)(self.tensors[0], self.index)
            gradients = reads.gradient(*self.tensors, gradient=Tensor(self.read_gradient.astype(np.float32)))
            return [tensor.numpy() for tensor in (reads, *gradients)]

    def compute_reference_reads(self, x, gate_weight, gate_bias, candidate_weight, candidate_bias):
        states = np.zeros((400, 4))
        gates = 1 / (1 + np.exp(-x @ gate_weight.T - gate_bias))
        reads = []
        for node, gate, candidate in zip(self.nodes, gates, x @ candidate_weight.T + candidate_bias, strict=True):
            reads.append(states[node].copy())
            states[node] += gate * (candidate - states[node])
        return np.array(reads)

    def estimate_derivative(self, arrays, array_index, direction):
        """Return the loss's central difference along `direction` in `arrays[array_index]`."""
        upper, lower = (
            self.compute_reference_reads(
                *arrays[:array_index], arrays[array_index] + step * direction, *arrays[array_index + 1 :]
            )
            for step in (1e-6, -1e-6)
        )
        return ((upper - lower) * self.read_gradient).sum() / 2e-6


@pytest.fixture(scope="module")
def problem():
    return UnevenSequences()


@pytest.mark.parametrize(("worker_count", "vector_width"), [(1, 8), (2, 16)])
def test_uneven_sequences_match_float64_reads_and_finite_differences(problem, worker_count, vector_width):
    rng = np.random.default_rng(1)
    reads, *gradients = problem.run_layer(worker_count=worker_count, vector_width=vector_width)
    arrays = [tensor.numpy().astype(np.float64) for tensor in problem.tensors]
    np.testing.assert_allclose(reads, problem.compute_reference_reads(*arrays), atol=1e-5)
    for array_index, gradient in enumerate(gradients):
        direction = rng.normal(size=gradient.shape)
        expected = problem.estimate_derivative(arrays, array_index, direction)
        assert (gradient * direction).sum() == pytest.approx(expected, abs=1e-3)


def test_results_are_bitwise_independent_of_worker_count(problem):
    serial, parallel = (problem.run_layer(worker_count=count, vector_width=8) for count in (1, 3))
    assert [array.tobytes() for array in parallel] == [array.tobytes() for array in serial]


def test_jitted_training_loop_reuses_one_index():
    """The label of each query is its node's previous input, and every step has new inputs."""
    rng = np.random.default_rng(0)
    event_count = 400
    layer = tinymesh.MemoryLayer(randomize_weights(GRU(1, 4), rng), 4)
    head = randomize_weights(nn.Linear(4, 1), rng)
    index = layer.index(time=np.arange(event_count), node=np.arange(event_count) % 5)
    optimizer = nn.optim.SGD(nn.state.get_parameters([layer, head]), lr=0.2, momentum=0.8)
    assert len(optimizer.params) == 6

    @TinyJit
    def run_step(x):
        optimizer.zero_grad()
        loss = (head(layer(x, index))[5:] - x[:-5]).square().mean().backward()
        return loss.realize(*optimizer.schedule_step())

    with Context(TRAINING=1):
        losses = [run_step(sample_tensor(rng, event_count, 1)).item() for _ in range(120)]
    assert losses[0] > 0.5
    assert losses[-1] < 0.03


def test_cell_without_weights_accepts_an_unaligned_slice():
    x = Tensor([[9.0], [1.0], [2.0], [4.0]]).realize()[1:]
    reads = tinymesh.MemoryLayer(lambda x, state: state + x, 1)(x, time=[1, 2, 3], node=[0, 0, 0])
    assert reads.tolist() == [[0], [1], [3]]


def test_queries_without_earlier_events_read_zeros():
    reads = tinymesh.MemoryLayer(lambda x, state: state + x, 1)(Tensor([[1.0]]), time=[1], node=[0])
    assert reads.tolist() == [[0]]


def test_jitted_gradients_follow_new_inputs(device):
    layer = tinymesh.MemoryLayer(lambda x, state: state + x * x, 1, device=device)
    index = layer.index(time=[1, 2, 3], node=[0, 0, 0])

    @TinyJit
    def compute_gradient(x):
        return layer(x, index).gradient(x, gradient=x)[0].contiguous().realize()

    gradients = [compute_gradient(Tensor([[1.0], [2.0], [last]], device=device)).tolist() for last in (1.0, 2.0, 3.0)]
    assert gradients == [[[6], [4], [0]], [[8], [8], [0]], [[10], [12], [0]]]


def test_custom_ops_are_excluded_from_device_graphs():
    class GraphRunner:
        supports_uop = staticmethod(lambda _devices, _call: True)

    custom_op.exclude_from_graphs(GraphRunner)
    program = custom_op.register_program(select_device("CPU"), print, 0, ())
    assert not GraphRunner.supports_uop([], SimpleNamespace(src=[program]))
    assert GraphRunner.supports_uop([], SimpleNamespace(src=[object()]))


def test_cell_class_is_rejected():
    with pytest.raises(InputError, match="cell must be a module instance"):
        tinymesh.MemoryLayer(GRU, 3)


def test_missing_index_is_rejected():
    with pytest.raises(InputError, match="pass either index"):
        tinymesh.MemoryLayer(GRU(2, 3), 3)(Tensor.ones(7, 2))


@pytest.mark.parametrize(("shape", "message"), [((3, 2), "a row for each event"), ((7, 3), "cannot be traced")])
def test_input_with_wrong_shape_is_rejected(shape, message):
    with pytest.raises(InputError, match=message):
        tinymesh.MemoryLayer(GRU(2, 3), 3)(Tensor.ones(*shape), time=TIME, node=NODE)


def test_cell_with_cross_sample_dependence_is_rejected():
    layer = tinymesh.MemoryLayer(lambda x, state: state + x.mean(), 3)
    with pytest.raises(InputError, match="mixes samples"):
        layer(Tensor.ones(7, 2), time=TIME, node=NODE)
