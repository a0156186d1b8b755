"""Guards for tinygrad's global state."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tinygrad import Tensor
from tinygrad.helpers import Context

TINYGRAD_LOCK = threading.RLock()
"""Held while tinygrad builds tensors, compiles or drives a GPU. None of these is thread-safe."""


@contextmanager
def isolate_context(seed: int = 0, *, training: bool = False) -> Iterator[None]:
    """Lock tinygrad, select the CPU and seed its generator with `seed`. Restore the caller's generator on exit."""
    with TINYGRAD_LOCK, Context(DEV="CPU", CACHELEVEL=0, PARALLEL=0, CAPTURING=0, TRAINING=int(training)):
        rng_state = Tensor._seed, Tensor._device_seeds, Tensor._device_rng_counters
        Tensor.manual_seed(seed)
        try:
            yield
        finally:
            Tensor._seed, Tensor._device_seeds, Tensor._device_rng_counters = rng_state


@contextmanager
def substitute_placeholders(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Replace the contents of `tensors` with empty placeholders until exit, and yield the placeholders by name."""
    original_uops = [tensor.uop for tensor in tensors.values()]
    placeholders = {name: Tensor.empty(tensor.shape) for name, tensor in tensors.items()}
    try:
        for name, tensor in tensors.items():
            tensor.replace(placeholders[name])
        yield placeholders
    finally:
        for tensor, uop in zip(tensors.values(), original_uops, strict=True):
            tensor.uop = uop
