"""The label kinds of `from_queries`."""

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.targets.helpers import PROCESS_COLUMNS
from tests.synthetic_logs import simulate_cases
from tinymesh import InputError
from tinymesh.fold.evaluation.splits import TEST


def create_task(compute_labels, **options):
    """Return a task with a query after each `check` event, labeled from the activity three events earlier."""
    table = pd.DataFrame(simulate_cases())
    checks = table.query("stop == 'check'")
    labels = compute_labels(table.stop[checks.index - 3].to_numpy())
    queries = checks.assign(cutoff=checks.time + 1, label_time=checks.time + 9, label=labels)
    columns = {"cutoff": "cutoff", "node": "stop", "actor": "trip", "label": "label", "label_time": "label_time"}
    return tinymesh.from_queries(tinymesh.read_events(table, **PROCESS_COLUMNS), queries, **columns, **options)


@pytest.mark.parametrize(
    ("compute_labels", "options", "expected_kind", "expected_classes"),
    [
        (lambda activity: activity, {}, "class", ("a", "b", "c")),
        (lambda activity: activity == "a", {}, "class", ("false", "true")),
        (lambda activity: np.where(activity == "a", 1.0, 0.0), {}, "class", ("0", "1")),
        (lambda activity: np.where(activity == "a", 1, 0), {"kind": "value"}, "value", ()),
        (lambda activity: np.where(activity == "a", 2, 0), {}, "value", ()),
        (lambda activity: np.where(activity == "a", 2, 0), {"kind": "class"}, "class", ("0", "2")),
        (lambda activity: np.where(activity == "a", 2, 0), {"kind": "count"}, "count", ()),
    ],
)
def test_label_kind_is_inferred_unless_specified(compute_labels, options, expected_kind, expected_classes):
    task = create_task(compute_labels, **options)
    assert task.label_definition.name == expected_kind
    assert task.classes == expected_classes


@pytest.mark.parametrize(
    ("compute_labels", "kind", "message"),
    [
        (lambda activity: np.where(activity == "a", 0, -1), "duration", "is negative"),
        (lambda activity: np.where(activity == "a", 0.5, 0), "count", "no whole number"),
        (lambda activity: np.where(np.arange(len(activity)) == 7, "12x", "5"), None, "'12x' is not a finite number"),
        (lambda activity: np.full(len(activity), "x"), None, "at least two classes"),
        (lambda activity: activity, "text", "kind must be one of"),
    ],
)
def test_labels_incompatible_with_kind_are_rejected(compute_labels, kind, message):
    with pytest.raises(InputError, match=message):
        create_task(compute_labels, kind=kind)


def test_binary_study_reports_classification_metrics(tmp_path):
    task = create_task(lambda activity: np.where(activity == "a", 1, 0))
    task = task.with_arm("uniform", np.full(len(task.target), 0.5), baseline=True)
    study = tinymesh.study(task, arms="actor/true", seeds=[0], test=True, out=tmp_path)
    assert study.promoted
    assert study.score("actor/true", "auc", "test") > 0.99
    assert study.score("uniform") == pytest.approx(np.log(2))
    assert study.score("uniform", "auc") == 0.5
    rows = pd.read_parquet(tmp_path / "predictions.parquet").query("arm == 'actor/true' and split == 'test'")
    assert -np.log(rows.target_probability).mean() == pytest.approx(study.score("actor/true", split="test"))
    assert (rows.target == rows.prediction).mean() == study.score("actor/true", "accuracy", "test")
    assert set(rows.target) == {"0", "1"}
    assert "AUC" in repr(study)
    assert "The commonest classes" in study.report()


def test_duration_quantiles_are_nonnegative():
    task = create_task(lambda activity: np.where(activity == "a", 500.0, 0.0), kind="duration")
    predictions = tinymesh.fit(task).predict(task)
    assert predictions.quantiles.min() == 0
    assert np.abs(predictions.prediction - task.target)[task.split == TEST].mean() < 25


def test_count_quantiles_are_integers():
    task = create_task(lambda activity: np.random.default_rng(0).poisson(4, len(activity)), kind="count")
    predictions = tinymesh.fit(task, "topology/true", steps=0).predict(task)
    assert np.median(predictions.quantiles, 0).tolist() == [2, 4, 7]
