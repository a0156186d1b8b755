"""Batch inference on the inputs that a source has read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.status import mask_unavailable_forecasts
from tinymesh.fold.index.columns import Events, Queries
from tinymesh.fold.targets.label_builder import compute_outcomes
from tinymesh.fold.task import Task
from tinymesh.shell.forecasts.predictions import Predictions
from tinymesh.shell.inference.model import Model
from tinymesh.shell.inference.predictor import Predictor, recode_inputs
from tinymesh.shell.runtime.device import select_device
from tinymesh.tasks.inference_inputs import InferenceInputs
from tinymesh.tasks.io.ticks import create_local_clock


def create_predictor(model: Model, inputs: InferenceInputs, device: str | None) -> tuple[Predictor, Queries]:
    """Replay `inputs.events` through `model`. Return the predictor, and `inputs.queries` in the model's codes."""
    model = evolve(model, feature_spec=model.feature_spec.rescale_ticks(inputs.ticks_per_second))
    training_nodes = model.feature_spec.vocabulary.nodes
    input_nodes = inputs.events.names.nodes
    if set(training_nodes).isdisjoint(input_nodes):
        raise InputError(
            f"the model knows none of these nodes: expected ids such as {training_nodes[0]!r}, got {input_nodes[0]!r}"
        )
    events, queries = recode_inputs(model, inputs.events, inputs.queries)
    clock = create_local_clock(model.feature_spec.schema)
    return Predictor.from_events(model, select_device(device), events, clock), queries


def create_predictions(
    predictor: Predictor, queries: Queries, inputs: InferenceInputs, task: Task | None
) -> Predictions:
    """Forecast `queries`, which `create_predictor` encoded from `inputs`. `task` is the origin of `inputs`, if any."""
    forecast = predictor.predict_queries(queries)
    names = predictor.replay.events.names
    actor_codes = queries.actor if inputs.actor_codes is None else inputs.actor_codes
    return Predictions.from_forecast(
        predictor.model,
        # Every query of a task has a label, so it keeps its fallback forecast.
        mask_unavailable_forecasts(forecast) if task is None else forecast,
        np.array([*names.nodes, None], object)[predictor.resolve_nodes(queries)],
        queries.cutoff.copy(),
        np.array([*names.actors, None], object)[actor_codes],
        inputs.row_indices,
        episode=None if names.episodes == (None,) else np.array(names.episodes, object)[queries.episode],
        ahead=queries.ahead.copy() if queries.ahead.any() else None,
        masks=inputs.masks,
        load_query_table=inputs.read_query_table,
        compute_outcomes=create_label_getter(predictor, queries, task),
    )


def create_label_getter(predictor: Predictor, queries: Queries, task: Task | None) -> Callable[[], NDArray[Any]] | None:
    """Return a function that computes the labels of `queries`, or None if neither `task` nor the events have them."""
    if task is not None:
        return partial(task.label_type.format_labels, task.target, task.class_names)
    feature_spec = predictor.model.feature_spec
    if feature_spec.schema.queries is not None:
        return None
    return partial(compute_labels, feature_spec, predictor.replay.events, queries)


def compute_labels(feature_spec: FeatureSpec, events: Events, queries: Queries) -> NDArray[Any]:
    """Return the label of each of `queries` that `events` determine, else NaN or None."""
    if queries.ahead.any():
        queries = evolve(queries, cutoff=queries.cutoff + queries.ahead - 1)
    labels = compute_outcomes(feature_spec.label_definition, events, queries, feature_spec.schema.ticks_per_second)
    return feature_spec.distribution.label_type.format_labels(labels, events.names.nodes)
