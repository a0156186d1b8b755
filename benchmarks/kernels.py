"""The fused kernels against PyTorch and JAX, on the device that `DEV` names."""

from collections.abc import Iterator

from benchmarks.scans import compare_scans
from benchmarks.timing import Result
from benchmarks.training_steps import compare_actor_steps, compare_head_steps

TARGETS_BY_HIDDEN_SIZE = frozendict({4: 8.0, 32: 2.5, 64: 2.5})


def benchmark_replay() -> Iterator[Result]:
    """Time the forward scan."""
    for cell_name, hidden_size in ("GRU", 4), ("GRU", 32), ("GRU", 64), ("LSTM", 4), ("LSTM", 32):
        yield compare_scans(cell_name, hidden_size, TARGETS_BY_HIDDEN_SIZE[hidden_size], backward=False)


def benchmark_gradient() -> Iterator[Result]:
    """Time `MemoryLayer`'s forward and backward passes through whole sequences."""
    for cell_name, hidden_size in ("GRU", 4), ("GRU", 32), ("LSTM", 4), ("LSTM", 32):
        yield compare_scans(cell_name, hidden_size, TARGETS_BY_HIDDEN_SIZE[hidden_size], backward=True)


def benchmark_head() -> Iterator[Result]:
    """Time one training step of a small head and of a larger one."""
    yield compare_head_steps(27, 16, target=2.5)
    yield compare_head_steps(64, 128, target=2.5)


def benchmark_actor() -> Iterator[Result]:
    """Time one training step of the whole `actor` model."""
    yield compare_actor_steps(target=3.0)
