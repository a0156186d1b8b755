"""Migration of format 1 files, whose weights are one flat buffer and whose features have no names."""

from typing import Any

import numpy as np
from toolz import keymap

from tinymesh.fold.evaluation.metrics import DEFAULT_QUANTILE_LEVELS
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.fitting import select_features
from tinymesh.shell.inference.model import Model
from tinymesh.shell.nn.heads import Head
from tinymesh.shell.storage.checkpoint_schema import STREAM_CHECKPOINT
from tinymesh.shell.storage.codecs import BOOLEAN, COUNT, STRING, Tensors
from tinymesh.shell.storage.feature_schema import FEATURE_SPEC
from tinymesh.shell.storage.network_v1 import migrate_network
from tinymesh.shell.storage.schema import FORMAT_1_OPTIONS, FORMAT_2_FEEDBACK, TABLES, StoredModel
from tinymesh.shell.streaming.checkpoint import StreamCheckpoint

type Document = dict[str, Any]

RENAMED_KEYS = frozendict(prior="anchor", warp="link", values="value_scale", inputs="known_scale", habit="time_of_day")


def migrate_model(record: Document, tensors: Tensors, head: Head | None) -> StoredModel:
    """Convert a format 1 `record`. A model with a custom head needs that `head`, in order to trace it."""
    document = record["model"]
    feature_spec = migrate_feature_spec(document["features"], tensors)
    network, weights, parameter_count = migrate_network(document, tensors, feature_spec, head)
    model = Model(
        arm=STRING.decode(document["arm"], tensors),
        seed=COUNT.decode(document["seed"], tensors),
        title=STRING.decode(document["title"], tensors),
        simulated=BOOLEAN.decode(document["simulated"], tensors),
        feature_spec=feature_spec,
        network=network,
        weights=weights,
        quantile_levels=() if document["network"]["objective"] == "huber" else DEFAULT_QUANTILE_LEVELS,
        dispersion=np.array([] if document["dispersion"] is None else [document["dispersion"]], np.float64),
        feedback_names=tuple(FORMAT_2_FEEDBACK),
        options=FORMAT_1_OPTIONS,
        parameter_count=parameter_count,
        tables=TABLES.decode(document["tables"], tensors),
    )
    return StoredModel(model, None if record["progress"] is None else migrate_checkpoint(record["progress"]))


def migrate_feature_spec(document: Document, tensors: Tensors) -> FeatureSpec:
    """Convert the `features` entry, and name the features that format 1 implied."""
    label_definition = {"name": document["quantity"]["kind"], "max_gap": document["quantity"]["max_gap"]}
    renamed_document = keymap(lambda key: RENAMED_KEYS.get(key, key), document | {"quantity": label_definition})
    spec: FeatureSpec = FEATURE_SPEC.decode(renamed_document, tensors)
    day_count = None if document["habit"] is None else len(tensors[document["habit"]["days"]])
    return select_features(spec, infer_feature_names(spec, document["family"], day_count))


def infer_feature_names(spec: FeatureSpec, family_name: str, day_count: int | None) -> dict[str, tuple[str, ...]]:
    """Return the features that format 1 computed, by registry. Only actor models have a training `day_count`."""
    reads_actors = day_count is not None
    is_used_by_registry = {
        "events": {
            "gap": True,
            "gap_linear": reads_actors,
            "hop": reads_actors,
            "delay": bool(spec.schema.events and spec.schema.events.known_at),
            "values": len(spec.value_scaler.center) > 0,
        },
        "queries": {
            "baselines": True,
            "weekend": reads_actors,
            "day_of_week": not reads_actors,
            "hour": day_count is None or day_count > 2,
            "categories": True,
            "known": len(spec.covariate_scaler.center) > 0,
            "anchor": spec.link_function.offset is None,
            "age": spec.schema.queries is not None,
            "time_of_day": reads_actors,
            "latest": reads_actors,
            "upstream": family_name == "topology",
            "upstream_age": not reads_actors,
        },
        "candidates": dict.fromkeys(("guess", "timing", "reach", "standing", "latest"), reads_actors),
    }
    return {
        registry_name: tuple(name for name, is_used in is_used_by_name.items() if is_used)
        for registry_name, is_used_by_name in is_used_by_registry.items()
    }


def migrate_checkpoint(document: Document) -> StreamCheckpoint:
    """Convert the `progress` entry."""
    memory = document["memory"]
    entries = {key: [migrate_memory_entry(entry) for entry in memory[key]] for key in ("nodes", "actors")}
    checkpoint: StreamCheckpoint = STREAM_CHECKPOINT.decode(document | {"memory": memory | entries}, {})
    return checkpoint


def migrate_memory_entry(entry: Document) -> Document:
    """Name the three parts of a state, which format 1 stored as a list."""
    return entry | {"state": dict(zip(("hidden", "inputs", "measured"), entry["state"], strict=True))}
