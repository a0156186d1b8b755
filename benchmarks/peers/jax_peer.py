"""JAX variants: `lax.scan` under `jit`, over time steps or over training steps."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers.cuda import USE_CUDA, activate_primary_context
from benchmarks.peers.models import (
    CELLS,
    COMPARED_SEQUENCE_STRIDE,
    Array,
    ArrayLibrary,
    ArraysByName,
    ModelFunction,
    ScanVariant,
    State,
    TrainerVariant,
)
from tinymesh.shell.kernels.adam import BETAS, EPSILON

type OptimizerState = tuple[ArraysByName, ArraysByName, ArraysByName, Array]
"""The weights, Adam's first and second moments, and the number of the next step."""

# JAX shares the GPU's memory with PyTorch and tinygrad, and its results are checked at float32 precision.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_default_matmul_precision", "highest" if USE_CUDA else None)
jax.config.update("jax_platforms", "cuda" if USE_CUDA else "cpu")

JAX = ArrayLibrary(
    namespace=jnp,
    sigmoid=jax.nn.sigmoid,
    relu=jax.nn.relu,
    softmax=jax.nn.softmax,
    detach=jax.lax.stop_gradient,
    linear=lambda inputs, weight, bias: inputs @ weight.T if bias is None else inputs @ weight.T + bias,
    split=jnp.split,
    take_rows=lambda table, rows: table.at[rows].get(mode="promise_in_bounds"),
)


def scan_batch(
    cell_name: str, feature_axis: int, weights: ArraysByName, inputs: Array, state_gradient: Array = None
) -> tuple[Array, ArraysByName]:
    """Return one batch's hidden states, and the weight gradients if there is a `state_gradient`."""
    apply_cell, state_member_count = CELLS[cell_name]
    hidden_size = weights["weight_hh"].shape[1]
    state_shape = (inputs.shape[1], hidden_size) if feature_axis else (hidden_size, inputs.shape[2])

    def compute_states(weights: ArraysByName) -> Array:
        def advance_state(state: State, step_inputs: Array) -> tuple[State, Array]:
            next_state = apply_cell(JAX, weights, step_inputs, state, feature_axis)
            return next_state, next_state[0]

        return jax.lax.scan(advance_state, (jnp.zeros(state_shape),) * state_member_count, inputs)[1]

    if state_gradient is None:
        return compute_states(weights), {}
    states, compute_vjp = jax.vjp(compute_states, weights)
    return states, compute_vjp(state_gradient)[0]


def create_scan_variant(
    cell_name: str, weights: ArraysByName, arrays: list[np.ndarray], batch_size: int, feature_axis: int
) -> ScanVariant:
    """Return a variant that maps `scan_batch` over batches of `arrays`: the inputs, and any state gradient."""

    def split_into_batches(array: np.ndarray) -> Array:
        batches = array.reshape(len(array), -1, batch_size, array.shape[2])
        return jnp.asarray(np.ascontiguousarray(np.moveaxis(batches, (1, 3), (0, 2 + feature_axis))))

    @jax.jit
    def scan_batches(weights: ArraysByName, batches: list[Array]) -> tuple[Array, ArraysByName]:
        return jax.lax.map(lambda batch: scan_batch(cell_name, feature_axis, weights, *batch), batches)

    batches = [split_into_batches(array) for array in arrays]

    def run_scan() -> tuple[Array, ArraysByName]:
        activate_primary_context()
        return jax.block_until_ready(scan_batches(weights, batches))

    def compute_outputs() -> tuple[np.ndarray, ArraysByName]:
        states, gradients = jax.device_get(run_scan())
        samples = np.moveaxis(states, 2 + feature_axis, 3)[:, :, ::COMPARED_SEQUENCE_STRIDE]
        return np.hstack(samples), {name: gradient.sum(0) for name, gradient in gradients.items()}

    return ScanVariant(run_scan, compute_outputs)


def create_scan_variants(
    cell_name: str, weights: ArraysByName, inputs: np.ndarray, state_gradient: np.ndarray | None
) -> Iterator[tuple[str, ScanVariant]]:
    """Yield the labeled variants of a scan over `inputs`, `[time, sequences, inputs]`, in both axis orders."""
    device_weights = jax.device_put(dict(weights))
    arrays = [inputs] if state_gradient is None else [inputs, state_gradient]
    for batch_count in (1,) if USE_CUDA else (1, 5, 25):
        batch_size = inputs.shape[1] // batch_count
        for name, feature_axis in ("JAX", 1), ("JAX with the batch last", 0):
            variant = create_scan_variant(cell_name, device_weights, arrays, batch_size, feature_axis)
            yield f"{name}, batches of {batch_size}", variant


def run_adam_step(
    model: ModelFunction, learning_rate: float, tables: ArraysByName, state: OptimizerState, sample_rows: Array
) -> OptimizerState:
    """Return `state` after one step on `sample_rows`."""
    weights, means, squares, step = state
    gradients = jax.grad(lambda weights: model(JAX, weights, tables, sample_rows)[1])(weights)
    means = jax.tree.map(lambda mean, gradient: BETAS[0] * mean + (1 - BETAS[0]) * gradient, means, gradients)
    squares = jax.tree.map(
        lambda square, gradient: BETAS[1] * square + (1 - BETAS[1]) * gradient**2, squares, gradients
    )
    mean_correction, square_correction = (1 - beta**step for beta in BETAS)

    def update_weight(weight: Array, mean: Array, square: Array) -> Array:
        return weight - learning_rate * mean / mean_correction / (jnp.sqrt(square / square_correction) + EPSILON)

    return jax.tree.map(update_weight, weights, means, squares), means, squares, step + 1


def create_trainer_variant(
    update_state: Callable[[OptimizerState, np.ndarray], OptimizerState], weights: ArraysByName
) -> TrainerVariant:
    """Return a variant that starts from `weights`, and passes its batches to `update_state`."""
    zeros = {name: np.zeros_like(weight) for name, weight in weights.items()}
    state = jax.tree.map(jnp.array, (dict(weights), zeros, zeros, np.float32(1)))

    def run_steps(batches: np.ndarray) -> None:
        nonlocal state
        activate_primary_context()
        state = jax.block_until_ready(update_state(state, batches.astype(np.int32)))

    return TrainerVariant(run_steps, lambda: jax.device_get(state[0]))


def create_trainer_variants(
    model: ModelFunction, weights: ArraysByName, tables: ArraysByName, learning_rate: float, _batch_size: int
) -> Iterator[tuple[str, TrainerVariant]]:
    """Yield the labeled variants that train `model` with Adam."""
    device_tables = jax.device_put(dict(tables))
    run_step = partial(run_adam_step, model, learning_rate)
    run_jitted_step = jax.jit(run_step, donate_argnums=1)

    def loop_over_steps(state: OptimizerState, batches: np.ndarray) -> OptimizerState:
        for sample_rows in batches:
            state = run_jitted_step(device_tables, state, sample_rows)
        return state

    @partial(jax.jit, donate_argnums=1)
    def scan_over_steps(tables: ArraysByName, state: OptimizerState, batches: Array) -> OptimizerState:
        return jax.lax.scan(lambda state, sample_rows: (run_step(tables, state, sample_rows), None), state, batches)[0]

    yield "JAX, a call for each step", create_trainer_variant(loop_over_steps, weights)
    yield "JAX, a scan over steps", create_trainer_variant(partial(scan_over_steps, device_tables), weights)
