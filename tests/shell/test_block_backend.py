"""The work-group kernels, compared with the CPU's at geometries that small inputs do not otherwise select."""

import numpy as np
import pytest
from tinygrad import Tensor

import tinymesh
from tests.shell.problems import get_builtin_problem
from tinymesh.nn import GRU
from tinymesh.shell.compiler.cell_tracing import TracedCell
from tinymesh.shell.compiler.geometry import TileGeometry, choose_block_geometry
from tinymesh.shell.compiler.thread_block import look_up_row
from tinymesh.shell.compiler.tracing import get_parameters
from tinymesh.shell.kernels import scan_ops


@pytest.fixture
def gpu(devices):
    if len(devices) == 1:
        pytest.skip("no GPU or OpenCL device is usable")
    return devices[-1]


def force_geometry(monkeypatch, geometry):
    monkeypatch.setattr(scan_ops, "choose_block_geometry", lambda *_: geometry)


def test_training_with_tiles_in_global_memory_matches_the_cpu_and_is_reproducible(gpu, monkeypatch):
    """With a row stride of 1,028 floats, only the smallest tiles fit in shared memory."""
    force_geometry(monkeypatch, TileGeometry(lane_count=32, row_stride=1028, thread_count=96))
    monkeypatch.setattr(scan_ops, "MAX_GPU_SHARD_COUNT", 2)
    problem = get_builtin_problem("poisson")
    expected_outputs, expected_gradients = problem.run_kernels("CPU")
    outputs, gradients = problem.run_kernels(gpu)
    _, repeated_gradients = problem.run_kernels(gpu)
    np.testing.assert_allclose(outputs, expected_outputs, atol=1e-5)
    for name, expected in expected_gradients.items():
        np.testing.assert_allclose(gradients[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
        np.testing.assert_array_equal(repeated_gradients[name], gradients[name], err_msg=name)


def test_resident_weights_and_gradients_match_the_cpu_across_several_tiles(gpu, monkeypatch):
    force_geometry(monkeypatch, TileGeometry(lane_count=16, row_stride=20, thread_count=64))
    monkeypatch.setattr(scan_ops, "MAX_GPU_SHARD_COUNT", 2)
    rng = np.random.default_rng(0)
    cell = GRU(3, 8)
    x = Tensor(rng.standard_normal((300, 3), np.float32))
    upstream = Tensor(rng.standard_normal((300, 8), np.float32))
    nodes = rng.integers(70, size=300)

    def compute_reads_and_gradients(device):
        reads = tinymesh.MemoryLayer(cell, 8, device=device)(x, time=np.arange(300), node=nodes)
        results = [reads, *reads.gradient(x, *get_parameters(cell).values(), gradient=upstream)]
        Tensor.realize(*results)
        return np.concatenate([result.numpy().ravel() for result in results])

    np.testing.assert_allclose(compute_reads_and_gradients(gpu), compute_reads_and_gradients("CPU"), atol=1e-4)


@pytest.mark.parametrize(
    ("sequence_count", "shared_memory_bytes", "expected_lane_count"),
    [(100, 2**15, 4), (5000, 2**15, 16), (10**6, 2**15, 32), (10**6, 2**11, 8), (10**6, 2**6, 4)],
)
def test_lane_count_is_limited_by_parallelism_and_shared_memory(
    sequence_count, shared_memory_bytes, expected_lane_count
):
    graph = TracedCell(GRU(3, 4), 3, 4).cell_graph.step
    assert choose_block_geometry(graph, sequence_count, shared_memory_bytes).lane_count == expected_lane_count


def test_row_lookup_enumerates_a_nested_table():
    table = np.array([[row * 10 + column, column * 3] for row in range(3) for column in range(4)])
    assert [look_up_row(table, index) for index in range(len(table))] == table.tolist()
