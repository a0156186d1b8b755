"""Share a CUDA device between tinygrad and PyTorch, and capture CUDA graphs."""

import ctypes
import functools
from collections.abc import Callable

lazy import torch
lazy from tinygrad.runtime.autogen import cuda as driver

from tinymesh.shell.runtime.device import select_device

USE_CUDA = select_device().name in ("CUDA", "NV")
WARMUP_COUNT = 3


@functools.cache
def get_primary_context() -> object:
    """Return the primary context of device 0, in which PyTorch allocates."""
    context = driver.CUcontext()
    if status := driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise RuntimeError(f"cannot retain the primary CUDA context: status {status}")
    return context


def activate_primary_context() -> None:
    """Make PyTorch's context current. tinygrad's CUDA device leaves a separate context current after each call."""
    if USE_CUDA:
        driver.cuCtxSetCurrent(get_primary_context())


def synchronize_device() -> None:
    """Block until PyTorch's kernels have finished."""
    if USE_CUDA:
        torch.cuda.synchronize()


def capture_cuda_graph[Outputs](function: Callable[[], Outputs]) -> Callable[[], Outputs]:
    """Run `function` `WARMUP_COUNT` times, capture its kernels, and return a function that replays them."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(WARMUP_COUNT):
            function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function()

    def replay_graph() -> Outputs:
        graph.replay()
        return outputs

    return replay_graph
