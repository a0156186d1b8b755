"""The content of `protocol.json`: everything that determines a study's results.

A hash of the file names the default output directory, so its keys and their order never change. A new option is
written only when it differs from its default.
"""

import hashlib
from collections.abc import Mapping

import numpy as np

from tinymesh.fold.common.array_ops import mask_to_indexer
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.config.arms import Arm
from tinymesh.fold.config.schema import Schema
from tinymesh.fold.config.settings import Settings, Training
from tinymesh.fold.evaluation import splits
from tinymesh.fold.index.columns import Names
from tinymesh.fold.targets import LabelDefinition
from tinymesh.fold.task import Task
from tinymesh.shell.runtime.device import select_device
from tinymesh.shell.storage.feature_schema import DATA_SCHEMA, LABEL_DEFINITION
from tinymesh.shell.study.plan import StudyPlan

FORMAT_VERSION = 3

type StudyProtocol = Mapping[str, Json]


def create_protocol(plan: StudyPlan) -> StudyProtocol:
    """Return the protocol of `plan`. It contains no paths or timings."""
    task = plan.task
    criteria = task.selection_criteria
    custom_options = {label: serialize_custom_options(arm) for label, arm in plan.learned_arms.items()}
    return {
        "format_version": FORMAT_VERSION,
        "title": task.title,
        "simulated": task.simulated,
        **task.facts,
        "splits": splits.count_splits(task.split),
        "censored": splits.count_splits(task.split[np.isnan(task.target)]),
        "edges": {"count": len(task.relation), "total_affinity": float(task.relation.weight.sum())},
        "content_sha256": compute_content_hash(task),
        "schema": serialize_schema(task.schema),
        "quantity": serialize_label_definition(task.label_definition),
        "rules": {"criteria": criteria.criteria, "incumbent": criteria.incumbent, "macro": criteria.macro_slicing},
        "arms": plan.arm_labels,
        "seeds": plan.seeds,
        "settings": serialize_settings(plan.settings),
        "own_parts": {label: options for label, options in custom_options.items() if options},
        "device": plan.device,
        "vector_width": select_device(plan.device).vector_width,
    }


def serialize_schema(schema: Schema) -> Json:
    """Return the `schema` entry."""
    document = DATA_SCHEMA.encode(schema, "", {})
    return {key: document[key] for key in ("reader", "rate", "spelling", "events", "queries", "series_time")}


def serialize_label_definition(definition: LabelDefinition) -> Json:
    """Return the `quantity` entry, which omits fitted routes."""
    document = LABEL_DEFINITION.encode(definition, "", {})
    document.pop("learned", None)
    return {"kind": document.pop("name"), **document}


def serialize_settings(settings: Settings) -> Json:
    """Return the `settings` entry."""
    return {
        "topology": serialize_training(settings.topology),
        "memory": serialize_training(settings.memory),
        "actor": serialize_training(settings.actor),
        "candidates": settings.candidates,
        "max_age": settings.max_age,
    }


def serialize_training(training: Training) -> Json:
    """Return the settings of one family."""
    document: dict[str, Json] = {
        "widths": training.widths,
        "hidden": training.hidden,
        "window": training.window,
        "steps": training.steps,
        "checkpoints": training.checkpoints,
        "batch": training.batch,
        "learning_rate": training.learning_rate,
        "weight_decay": training.weight_decay,
        "embedding": training.embedding,
        "embedding_spread": training.embedding_spread,
        "anneal": training.anneal,
        "activation": training.activation,
    }
    if training.pretrain is not None:
        document["pretrain"] = training.pretrain
    return document


def serialize_custom_options(arm: Arm) -> dict[str, Json]:
    """Return how `arm` differs from a built-in arm. Parts are identified by their qualified names."""
    options: dict[str, Json] = {
        name: getattr(part, "__qualname__", type(part).__name__) for name, part in arm.custom_parts.items()
    }
    if arm.name != arm.like:
        options["like"] = arm.like
    if arm.distribution is not None:
        options["distribution"] = f"{type(arm.distribution).__qualname__}({arm.distribution.parameter_count})"
    if arm.selection_metric is not None:
        options["selection_metric"] = arm.selection_metric
    if arm.quantiles is not None:
        options["quantiles"] = arm.quantiles
    return options | {name: str(value) for name, value in arm.settings.items()}


def serialize_vocabulary(names: Names) -> bytes:
    """Return the bytes of `names` that the content hash covers."""
    return (
        f"Names(nodes={names.nodes!r}, actors={names.actors!r}, "
        f"categories={names.categories!r}, episodes={names.episodes!r})"
    ).encode()


def compute_content_hash(task: Task) -> str:
    """Return the SHA-256 of the arrays of `task`, which identifies data that has no source file.

    It omits the rows that are censored because a split or the log ends, since releases before 0.3.0 had none.
    """
    events = task.events
    is_resolved = ~np.isnan(task.target)
    rows = mask_to_indexer(is_resolved)
    queries = task.queries[rows]
    arrays = [events.time, events.node, events.actor, events.category, events.episode, events.delay, events.values]
    arrays += [queries.cutoff, queries.node, queries.actor, queries.episode, queries.known, task.target[rows]]
    if task.censoring is not None and task.schema.queries is not None:
        arrays.append(task.censoring.limit[~is_resolved & ~np.isin(task.label_time + 1, task.boundaries)])
    if task.timetable is not None:
        arrays.append(queries.plan)
    arrays += [task.relation.source, task.relation.target, task.relation.weight]
    arrays += [task.baseline_forecasts[label].table[rows] for label in task.user_arms]
    checksum = hashlib.sha256(serialize_vocabulary(events.names))
    for array in arrays:
        checksum.update(np.ascontiguousarray(array).data)
    return checksum.hexdigest()
