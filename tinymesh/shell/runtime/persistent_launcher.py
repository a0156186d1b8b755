"""Run many short launches in sequence.

On the host a persistent dispatch kernel makes the calls, as waking a thread takes about as long as one launch.
"""

import ctypes
import os
import platform
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched

import numpy as np
from attrs import frozen
from tinygrad import dtypes
from tinygrad.uop.ops import Ops

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.kernel_builder import KernelBuilder
from tinymesh.shell.compiler.kernel_values import Value
from tinymesh.shell.runtime.device import DeviceArray
from tinymesh.shell.runtime.launcher import KernelArgument, Launcher
from tinymesh.shell.runtime.thread_pool import KERNEL_THREAD_COUNT, run_workers

CALL_RECORD_SIZE = 32
"""The 64-bit words in a call record: a function's address, followed by its arguments."""

COUNTER_STRIDE = 32
"""The distance between the workers' int32 barrier counters, which prevents false sharing."""

EXITED_COUNTER = 2**31 - 1
"""A counter value that releases every barrier."""

SUPPORTS_SPIN_BARRIER = platform.machine() == "x86_64" and hasattr(os, "sched_yield")
"""The barrier has no memory fence, so it needs x86's store ordering."""

MIN_PARALLEL_STEP_FLOPS = 200_000
"""The multiply-adds in a step below which synchronizing workers costs more time than it saves."""

MAX_STEPS_PER_DISPATCH = 32
MAX_FLOPS_PER_DISPATCH = 10**10
"""Control returns to Python at either limit, to handle signals and to detect contention for the cores."""

MIN_CPU_SHARE = 0.6
BACKOFF_FACTOR = 20


class WorkerPool:
    """Exclusive access to the kernel threads: two dispatches that shared them would deadlock at their barriers.

    Spinning is slow on contended cores. If a worker's CPU time is below `MIN_CPU_SHARE` of the elapsed time, the
    pool is unavailable for `BACKOFF_FACTOR` times the difference.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backoff_deadline = 0.0

    def try_run_workers(
        self, run_worker: Callable[[int], None], worker_count: int, on_exit: Callable[[], object]
    ) -> bool:
        """Call `run_workers` and return True, or return False if the pool is unavailable."""
        start_time = time.monotonic()
        if start_time < self._backoff_deadline or not self._lock.acquire(blocking=False):
            return False
        cpu_times: list[float] = []

        def run_timed_worker(worker_index: int) -> None:
            start_cpu_time = time.thread_time()
            run_worker(worker_index)
            cpu_times.append(time.thread_time() - start_cpu_time)

        try:
            run_workers(run_timed_worker, worker_count, on_exit)
        finally:
            self._lock.release()
        end_time = time.monotonic()
        elapsed_time = end_time - start_time
        if min(cpu_times) < MIN_CPU_SHARE * elapsed_time:
            self._backoff_deadline = end_time + BACKOFF_FACTOR * (elapsed_time - min(cpu_times))
        return True


WORKER_POOL = WorkerPool()


@frozen(eq=False)
class LaunchSeries:
    """One kernel's launch in each step: fixed `arrays`, and a row of `integers` for each step."""

    launcher: Launcher
    arrays: Sequence[KernelArgument]
    integers: Int64Array

    def encode_calls(self, worker_index: int, worker_count: int) -> Int64Array:
        """Return one host worker's call records, with shape `[steps, CALL_RECORD_SIZE]`."""
        arrays = [self.launcher.scratch[worker_index], *self.arrays]
        addresses = [self.launcher.kernel.program.addr, *(array.host.ctypes.data for array in arrays)]
        integer_end = len(addresses) + self.integers.shape[1]
        records = np.zeros((len(self.integers), CALL_RECORD_SIZE), np.int64)
        records[:, : len(addresses)] = addresses
        records[:, len(addresses) : integer_end] = self.integers
        records[:, integer_end : integer_end + 2] = worker_count, worker_index
        return records


def emit_dispatch_loop(builder: KernelBuilder) -> None:
    """Emit a loop over `call_count` of each worker's call records, with a spin barrier after each call.

    Record 0 holds the address of `sched_yield`.
    """
    records = builder.declare_array(dtypes.long)
    counters = builder.declare_array(dtypes.int, volatile=True)
    first_call, call_count = builder.declare_integers(2)
    with builder.emit_loop(call_count) as iteration:
        offset = ((first_call + iteration) * builder.worker_count + builder.worker_index + 1) * CALL_RECORD_SIZE
        builder.emit_call(*(records.load(offset + word) for word in range(CALL_RECORD_SIZE)))
        counters.store(builder.worker_index * COUNTER_STRIDE, iteration + 1)
        with builder.emit_loop(builder.worker_count) as other_worker:

            def poll_counter() -> Value:
                counter = counters.load(other_worker * COUNTER_STRIDE).to_index()
                is_pending = counter.apply_binary_op(Ops.CMPLT, iteration + 1)
                with builder.emit_loop(is_pending.to_index()):
                    builder.emit_call(records.load(0))
                return is_pending

            builder.emit_do_while(poll_counter)


class PersistentLauncher:
    """Launches each of `series` in order in every step. The number of threads never changes the results."""

    def __init__(self, series: Sequence[LaunchSeries], flops_per_step: int) -> None:
        self._series = series
        self._flops_per_step = flops_per_step
        self._device = series[0].launcher.device
        # Each worker needs a dedicated thread, as it waits for all the others.
        max_worker_count = min(KERNEL_THREAD_COUNT + 1, *(launches.launcher.worker_count for launches in series))
        self._worker_count = max_worker_count if flops_per_step >= MIN_PARALLEL_STEP_FLOPS else 1
        self._call_tables: dict[int, DeviceArray[np.int64]] = {}

    def run_steps(self, steps: range) -> None:
        """Run the consecutive `steps`, which index the rows of each series' `integers`."""
        if self._device.is_host and SUPPORTS_SPIN_BARRIER:
            self._dispatch_steps(steps)
            return
        for step in steps:
            for index, launches in enumerate(self._series):
                flop_count = self._flops_per_step if index == 0 else 0
                launches.launcher(launches.arrays, launches.integers[step].tolist(), flop_count)

    def _dispatch_steps(self, steps: range) -> None:
        chunk_size = max(min(MAX_STEPS_PER_DISPATCH, MAX_FLOPS_PER_DISPATCH // (self._flops_per_step + 1)), 1)
        for chunk in batched(steps, chunk_size, strict=False):
            call_range = chunk[0] * len(self._series), len(chunk) * len(self._series)
            if self._worker_count == 1 or not WORKER_POOL.try_run_workers(
                self._prepare_dispatch(call_range, self._worker_count), self._worker_count, self._release_barriers
            ):
                self._prepare_dispatch(call_range, 1)(0)

    def _prepare_dispatch(self, call_range: tuple[int, int], worker_count: int) -> Callable[[int], None]:
        """Reset the barrier, and return the worker function for `call_range`, which is `(first_call, call_count)`."""
        if worker_count not in self._call_tables:
            self._call_tables[worker_count] = self._build_call_table(worker_count)
        self._counters.host[:] = 0
        arrays: list[KernelArgument] = [self._call_tables[worker_count], self._counters]
        return self._dispatcher.create_worker_function(arrays, call_range, worker_count)

    def _build_call_table(self, worker_count: int) -> DeviceArray[np.int64]:
        """Return the `sched_yield` record, followed by the call records ordered by step, series and worker."""
        records = np.array(
            [[launches.encode_calls(index, worker_count) for index in range(worker_count)] for launches in self._series]
        )
        yield_record = np.full(CALL_RECORD_SIZE, ctypes.cast(ctypes.pythonapi.sched_yield, ctypes.c_void_p).value)
        return DeviceArray(self._device, np.append(yield_record, records.transpose(2, 0, 1, 3)))

    def _release_barriers(self) -> None:
        # Set every counter: a KeyboardInterrupt may have arrived before every worker was submitted.
        self._counters.host[:] = EXITED_COUNTER

    @cached_property
    def _counters(self) -> DeviceArray[np.int32]:
        return DeviceArray.create_zeros(self._device, (self._worker_count, COUNTER_STRIDE), np.int32)

    @cached_property
    def _dispatcher(self) -> Launcher:
        return Launcher(self._device, emit_dispatch_loop, job_count=self._worker_count)
