"""The selection and promotion of a challenger."""

import numpy as np
import pytest

from tinymesh.fold.evaluation.metrics import Forecast, SelectionCriteria, Slicing
from tinymesh.fold.evaluation.model_selection import SeedResult, select_model
from tinymesh.fold.evaluation.numeric_metrics import score_numbers

LABELS = np.zeros(4)
SLICINGS = {"category": Slicing(np.array([0, 0, 0, 1]), ("a", "b", "absent"))}
DEFAULT_CRITERIA = SelectionCriteria()
SERIES_CRITERIA = SelectionCriteria(("rmse", "mae"), incumbent=None)


def create_result(arm, seed, errors):
    forecast = Forecast(np.broadcast_to(np.array(errors, float), len(LABELS)))
    return SeedResult(arm, seed, forecast, score_numbers(forecast, LABELS, SLICINGS, "category"))


def select_from_errors(errors_by_arm, criteria=DEFAULT_CRITERIA):
    """Run model selection. Each arm has an entry for each seed: one error for all queries, or one for each."""
    results = {
        arm: [create_result(arm, seed, errors) for seed, errors in enumerate(seed_errors)]
        for arm, seed_errors in errors_by_arm.items()
    }
    return select_model(results, LABELS, criteria)


def test_best_challenger_is_promoted_and_controls_are_only_compared():
    decision = select_from_errors(
        {"temporal": [9], "topology/true": [5, 5], "memory/true": [4, 4], "actor/true": [3, 2], "actor/reverse": [1, 9]}
    )
    assert decision.selected == "actor/true"
    assert decision.promoted
    assert decision.testable_arms == ("actor/true", "topology/true")
    assert [(comparison.on_average, comparison.every_seed) for comparison in decision.controls] == [(True, False)] * 3


@pytest.mark.parametrize(
    "rivals",
    [
        {"topology/true": [9, 3]},
        {"topology/true": [4, 4]},
        {"topology/true": [9, 9], "plan": [[0.5, np.nan, np.nan, np.nan]]},
    ],
    ids=["one seed", "tie", "baseline with partial coverage"],
)
def test_failed_comparison_prevents_promotion_and_testing(rivals):
    decision = select_from_errors({"memory/true": [1, 4], **rivals})
    assert not decision.promoted
    assert decision.testable_arms == ()


def test_baseline_is_compared_only_on_the_queries_it_covers():
    errors_by_arm = {"memory/true": [[1, 9, 9, 9]], "topology/true": [10], "plan": [[2, np.nan, np.nan, np.nan]]}
    assert select_from_errors(errors_by_arm).promoted


def test_incumbent_baseline_must_be_beaten_on_both_criteria_and_is_always_testable():
    decision = select_from_errors({"zero": [5], "weekly": [[0, 0, 0, 4]], "delayed/true": [1.5]}, SERIES_CRITERIA)
    assert decision.incumbent == "weekly"
    assert not decision.promoted
    assert decision.testable_arms == ("weekly",)


def test_second_criterion_applies_only_to_the_best_baseline_with_full_coverage():
    decision = select_from_errors(
        {"zero": [[0, 0, 0, 4]], "daily": [1.9], "weekly": [[1.6, np.nan, np.nan, np.nan]], "delayed/true": [1.5]},
        SERIES_CRITERIA,
    )
    assert decision.incumbent == "daily"
    assert decision.promoted


def test_ties_are_broken_by_mae_and_then_by_order():
    decision = select_from_errors({"zero": [1], "daily": [[0, 0, 0, 2]], "weekly": [[2, 0, 0, 0]]}, SERIES_CRITERIA)
    assert decision.selected == "daily"
