"""Launch a compiled kernel on a device's workers."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tinymesh.shell.compiler.kernel_builder import WORK_GROUP_SIZE
from tinymesh.shell.compiler.tinygrad_context import TINYGRAD_LOCK
from tinymesh.shell.runtime.device import Device, DeviceArray
from tinymesh.shell.runtime.kernel_cache import KernelEmitter, load_kernel
from tinymesh.shell.runtime.thread_pool import run_workers

type KernelArgument = DeviceArray[np.float32] | DeviceArray[np.int32] | DeviceArray[np.int64]

MIN_PARALLEL_FLOPS = 4_000_000
"""The multiply-add count below which waking another thread costs more time than it saves."""

MAX_GPU_SCRATCH_FLOATS = 2**28
"""The scratch memory of all work groups of a launch. A kernel that would need more runs in fewer work groups."""


@functools.cache
def get_empty_array(device: Device) -> DeviceArray[np.float32]:
    """Return the scratch argument of kernels that need none. It is shared, because freeing GPU memory synchronizes."""
    return DeviceArray.create_zeros(device, (0,), np.float32)


class Launcher:
    """The kernel that `emitter(builder, *arguments)` emits, with scratch memory for up to `job_count` workers."""

    def __init__(self, device: Device, emitter: KernelEmitter, *arguments: Hashable, job_count: int) -> None:
        with TINYGRAD_LOCK:
            self.kernel = load_kernel(device, emitter, *arguments)
        self.device = device
        scratch_floats = self.kernel.scratch_size * device.vector_width
        if device.is_host:
            self.worker_count = max(min(device.worker_count, job_count), 1)
            self.scratch = [
                DeviceArray.create_zeros(device, (scratch_floats,), np.float32) for _ in range(self.worker_count)
            ]
            return
        workers_per_group = WORK_GROUP_SIZE if self.kernel.threads_per_worker == 1 else 1
        max_group_count = min(device.worker_count, MAX_GPU_SCRATCH_FLOATS // (scratch_floats * workers_per_group + 1))
        group_count = max(min(-(-job_count // workers_per_group), max_group_count), 1)
        self.worker_count = group_count * workers_per_group
        self._grid = (group_count, 1, 1)
        self._work_group = (workers_per_group * self.kernel.threads_per_worker, 1, 1)
        self.scratch = [
            DeviceArray.create_zeros(device, (scratch_floats * self.worker_count,), np.float32)
            if scratch_floats
            else get_empty_array(device)
        ]

    def __call__(self, arrays: Sequence[KernelArgument], integers: Sequence[int], flop_count: int = 0) -> None:
        """Launch the kernel. `flop_count` decides whether the host uses threads, which never changes the result."""
        self.bind_arguments(arrays, integers, flop_count)()

    def bind_arguments(
        self, arrays: Sequence[KernelArgument], integers: Sequence[int], flop_count: int = 0
    ) -> Callable[[], None]:
        """Return a function that launches the kernel with these arguments, for repeated launches."""
        if not self.device.is_host:
            return functools.partial(self._launch_on_gpu, arrays, integers)
        worker_count = self.worker_count if flop_count >= MIN_PARALLEL_FLOPS else 1
        run_worker = self.create_worker_function(arrays, integers, worker_count)
        if worker_count == 1:
            return functools.partial(run_worker, 0)
        return functools.partial(run_workers, run_worker, worker_count)

    def create_worker_function(
        self, arrays: Sequence[KernelArgument], integers: Sequence[int], worker_count: int
    ) -> Callable[[int], None]:
        """Return a function that runs one of `worker_count` host workers, given its index."""
        kernel_function = self.kernel.program.fxn
        c_arguments = *(array.handle for array in arrays), *map(ctypes.c_int64, (*integers, worker_count))

        # The default argument keeps `arrays` alive for as long as their addresses may be used.
        def run_worker(worker_index: int, _arrays: object = arrays) -> None:
            kernel_function(self.scratch[worker_index].handle, *c_arguments, worker_index)

        return run_worker

    def _launch_on_gpu(self, arrays: Sequence[KernelArgument], integers: Sequence[int]) -> None:
        with TINYGRAD_LOCK:
            self.kernel.program(
                *(array.handle for array in (*self.scratch, *arrays)),
                vals=(*integers, self.worker_count, 0),
                global_size=self._grid,
                local_size=self._work_group,
            )
