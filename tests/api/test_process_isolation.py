"""Results do not depend on threads, processes or hash seeds, and fitting does not change the caller's process."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from tinygrad.helpers import PARALLEL, Context

import tinymesh
from tests.api.conftest import FAST_TRAINING, OPTIONS


def test_study_output_is_byte_identical_for_any_thread_count(csv, tmp_path):
    def run_study(thread_count):
        output_directory = tmp_path / str(thread_count)
        # A batch of 1000 is large enough to be divided among threads.
        arguments = "--arms", "actor/true", "--seeds", "0", "--set", "steps=60", "--set", "batch=1000", "--test"
        subprocess.run(
            [sys.executable, "-m", "tinymesh", "study", csv, *OPTIONS, *arguments, "--out", output_directory],
            env={**os.environ, "NUM_CPU_THREADS": str(thread_count)},
            capture_output=True,
            check=True,
        )
        return {path.name: path.read_bytes() for path in output_directory.iterdir()}

    expected, *other_outputs = map(run_study, (1, 2, 3))
    assert {"test.json", "model.safetensors"} < set(expected)
    assert [name for output in other_outputs for name in expected if output[name] != expected[name]] == []


def test_format_1_file_loads_with_another_hash_seed():
    path = Path(__file__).parents[1] / "stored/format-1-memory.safetensors"
    program = "import sys, tinymesh; tinymesh.load(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, path], env={**os.environ, "PYTHONHASHSEED": "0"}, check=True)


def test_tasks_and_models_can_be_sent_to_a_process_pool(task, model):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        model_future = pool.submit(tinymesh.fit, task, **FAST_TRAINING)
        predictions_future = pool.submit(model.predict, task)
        np.testing.assert_equal(dict(model_future.result().weights), dict(model.weights))
        np.testing.assert_array_equal(predictions_future.result().quantiles, model.predict(task).quantiles)


def test_fit_preserves_environment_and_tinygrad_context_variables(task):
    environment = dict(os.environ)
    with Context(PARALLEL=5):
        tinymesh.fit(task, "topology/true", steps=0, head=tinymesh.nn.MLP)
        assert PARALLEL.value == 5
        assert dict(os.environ) == environment
