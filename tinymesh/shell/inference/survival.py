"""Evaluating forecast survival curves at any horizon, with the traced graph of a model's distribution."""

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import Float32Array, FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.distributions.survival import MAX_RESIDUAL
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.tiles import CHUNK_SIZE
from tinymesh.shell.inference.executors import ForwardExecutor, SampleTables
from tinymesh.shell.inference.model import Model
from tinymesh.shell.runtime.device import DeviceArray, select_device

HORIZON_LEVEL = 0.9
HORIZON_RANGE = (1e-3, 1e10)


def compute_survival(model: Model, forecast: Forecast, horizon: FloatArray | float) -> FloatArray:
    """Return the probability of no event within `horizon` of each cutoff, under the `forecast` of `model`."""
    if forecast.event_probability is None or forecast.curve_origins is None or forecast.curve_parameters is None:
        raise InputError(
            "the model has no survival curve: that requires a duration or next_node target, the built-in loss, "
            "and a fit with release 0.3.0 or later"
        )
    spec = model.feature_spec
    anchor, elapsed = forecast.curve_origins.T
    end = elapsed + np.minimum(horizon, np.finfo(np.float32).max)
    shift = forecast.curve_parameters[:, 0]
    points = [
        np.minimum(spec.distribution.locate_duration(durations, anchor, spec.link_function), MAX_RESIDUAL) - shift
        for durations in (elapsed, end)
    ]
    columns = np.column_stack([*points, forecast.curve_parameters[:, 1:]]).astype(np.float32)
    log_origin, log_end = run_survival_graph(model, columns).T.astype(np.float64)
    event_fraction: FloatArray = np.where(np.isinf(horizon), 1, -np.expm1(np.minimum(log_end - log_origin, 0)))
    return 1 - forecast.event_probability * event_fraction


def compute_survival_curves(model: Model, forecast: Forecast, horizons: FloatArray) -> FloatArray:
    """Return `[queries, horizons]`: `compute_survival` of each query at each of `horizons`."""
    query_count = len(forecast.prediction)
    repeated = forecast[np.repeat(np.arange(query_count), len(horizons))]
    return compute_survival(model, repeated, np.tile(horizons, query_count)).reshape(query_count, len(horizons))


def find_horizon(model: Model, forecast: Forecast) -> float:
    """Return about the time by which `HORIZON_LEVEL` of the expected events of `forecast` have occurred."""
    horizons = np.geomspace(*HORIZON_RANGE, 150)
    expected_counts = np.nansum(1 - compute_survival_curves(model, forecast, horizons), 0)
    return float(horizons[np.argmax(expected_counts >= HORIZON_LEVEL * expected_counts[-1])])


def run_survival_graph(model: Model, columns: Float32Array) -> Float32Array:
    """Return `[rows, 2]`: the log survival at the first two `columns`, given the parameters in the others."""
    assert model.survival_graph is not None
    device = select_device("CPU")
    row_count = round_up(len(columns), CHUNK_SIZE)
    context = DeviceArray.create_zeros(device, (row_count, round_up(columns.shape[1])), np.float32)
    context.host[: len(columns), : columns.shape[1]] = columns
    unused = DeviceArray.create_zeros(device, (row_count, 0), np.float32)
    tables = SampleTables(
        len(columns), context, unused, unused, DeviceArray.create_zeros(device, (row_count, 0), np.int32)
    )
    network = evolve(model.network, head=model.survival_graph, memories=(), embedding_size=0)
    weights = DeviceArray(device, network.flatten_weights({name: model.weights[name] for name, _ in network.shapes}))
    return ForwardExecutor(device, network, weights, tables, {})()
