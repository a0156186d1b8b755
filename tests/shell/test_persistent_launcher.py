"""Determinism and interruption of multithreaded training steps."""

import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from tests.shell.problems import SAMPLE_COUNT, get_builtin_problem
from tinymesh.shell.runtime import persistent_launcher, thread_pool
from tinymesh.shell.runtime.launcher import Launcher


def create_train_step(worker_count):
    problem = get_builtin_problem("pinball")
    train_step, compute_outputs = problem.create_executors("CPU", worker_count=worker_count, vector_width=8)
    compute_outputs()
    return train_step


def train_weights(worker_count):
    train_step = create_train_step(worker_count)
    batches = np.random.default_rng(0).integers(SAMPLE_COUNT, size=(70, 600))
    train_step.run_steps(batches, np.full(70, 0.01), weight_decay=0.1)
    return train_step.weights.copy_to_host()


def force_multithreading(monkeypatch):
    monkeypatch.setattr(persistent_launcher, "WORKER_POOL", persistent_launcher.WorkerPool())
    monkeypatch.setattr(persistent_launcher, "MIN_PARALLEL_STEP_FLOPS", 0)


@pytest.mark.parametrize(
    ("min_cpu_share", "use_spin_barrier"),
    [(0, True), (2, True), (0, False)],
    ids=["spin barrier", "contended cores", "separate launches"],
)
def test_weights_are_identical_in_every_launch_mode(min_cpu_share, use_spin_barrier, monkeypatch):
    expected = train_weights(worker_count=1)
    force_multithreading(monkeypatch)
    monkeypatch.setattr(persistent_launcher, "MIN_CPU_SHARE", min_cpu_share)
    if not use_spin_barrier:
        monkeypatch.setattr(persistent_launcher, "SUPPORTS_SPIN_BARRIER", False)
    np.testing.assert_array_equal(train_weights(worker_count=2), expected)


def test_interrupt_releases_workers_from_the_barrier(monkeypatch):
    train_step = create_train_step(worker_count=2)
    create_worker_function = Launcher.create_worker_function

    def create_interrupting_function(*arguments):
        run_worker = create_worker_function(*arguments)
        return lambda worker_index: run_worker(worker_index) if worker_index else signal.raise_signal(signal.SIGINT)

    force_multithreading(monkeypatch)
    monkeypatch.setattr(Launcher, "create_worker_function", create_interrupting_function)
    with pytest.raises(KeyboardInterrupt):
        train_step.run_steps(np.zeros((3, 600), int), np.full(3, 0.01), weight_decay=0)


def test_interrupt_during_submission_cancels_submitted_workers(monkeypatch):
    cancelled = threading.Event()
    work_queue = thread_pool.get_work_queue(os.getpid())

    def submit_and_interrupt(work_item):
        work_queue.put(work_item)
        raise KeyboardInterrupt

    monkeypatch.setattr(thread_pool, "get_work_queue", lambda _: SimpleNamespace(put=submit_and_interrupt))
    with pytest.raises(KeyboardInterrupt):
        thread_pool.run_workers(lambda _: cancelled.wait(5), 3, cancelled.set)
    assert cancelled.is_set()
