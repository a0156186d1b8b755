"""The process's thread pools. Kernels and large NumPy calls release the GIL, so they run in parallel."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Thread

from tinygrad.helpers import NUM_CPU_THREADS

CORE_COUNT = NUM_CPU_THREADS.value
KERNEL_THREAD_COUNT = max(CORE_COUNT - 1, 1)
"""The background threads that run kernel workers. The calling thread runs worker 0."""

type CompletionQueue = SimpleQueue[BaseException | None]
type WorkItem = tuple[Callable[[int], object], int, CompletionQueue]
"""A worker function, the worker index to call it with, and the queue that receives its exception or None."""


@functools.cache
def get_executor(process_id: int) -> ThreadPoolExecutor:
    """Return the executor for array work. It is cached by `process_id`, as threads do not survive a fork."""
    return ThreadPoolExecutor(CORE_COUNT, f"tinymesh-arrays-{process_id}")


def map_parallel[Item, Result](function: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]:
    """Map `function` over `items` on all cores. `function` may launch kernels, but must not call `map_parallel`."""
    items = list(items)
    return get_executor(os.getpid()).map(function, items) if len(items) > 1 else map(function, items)


def run_concurrently[First, Second](first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """Run two functions concurrently and return both results. Only `first` may call `map_parallel`."""
    future = get_executor(os.getpid()).submit(second)
    return first(), future.result()


def run_work_item(function: Callable[[int], object], worker_index: int, completions: CompletionQueue) -> None:
    """Call `function(worker_index)`, and put its exception or None on `completions`."""
    try:
        function(worker_index)
    except BaseException as error:
        completions.put(error)
    else:
        completions.put(None)


@functools.cache
def get_work_queue(process_id: int) -> SimpleQueue[WorkItem]:
    """Start the kernel threads and return their queue. Futures have too much overhead for one training step."""
    work_queue = SimpleQueue[WorkItem]()

    def consume_work_items() -> None:
        while True:
            run_work_item(*work_queue.get())

    for _ in range(KERNEL_THREAD_COUNT):
        Thread(target=consume_work_items, name=f"tinymesh-kernels-{process_id}", daemon=True).start()
    return work_queue


def run_workers(
    function: Callable[[int], object], worker_count: int, on_exit: Callable[[], object] = lambda: None
) -> None:
    """Call `function` with each index in `range(worker_count)` in parallel, index 0 on the calling thread.

    `on_exit` runs when worker 0 returns or raises, and must release any worker that is waiting for it.
    """
    work_queue = get_work_queue(os.getpid())
    completions = SimpleQueue[BaseException | None]()
    submitted_count = 0
    try:
        while submitted_count < worker_count - 1:
            work_queue.put((function, submitted_count + 1, completions))
            submitted_count += 1
        function(0)
    finally:
        on_exit()
        # Wait on KeyboardInterrupt too: the other workers still write to memory that the caller is about to free.
        errors = [completions.get() for _ in range(submitted_count)]
    if (error := next(filter(None, errors), None)) is not None:
        raise error
