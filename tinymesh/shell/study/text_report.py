"""The results of a study or a backtest as text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from toolz import groupby

from tinymesh.fold.evaluation import splits
from tinymesh.fold.evaluation.metrics import Gain
from tinymesh.fold.evaluation.model_selection import Comparison, Decision
from tinymesh.fold.task import Task
from tinymesh.shell.forecasts.formatting import format_counts, format_percentage, format_table
from tinymesh.shell.forecasts.units import DisplayUnit
from tinymesh.shell.study.results import BacktestResult, SplitResult, StudyResult
from tinymesh.shell.study.tables import METRIC_NAMES, create_arm_table, create_backtest_tables

SIMULATED_NOTICE = "SIMULATED DATA: these figures show that the software runs, and say nothing of real accuracy."


def format_study(result: StudyResult) -> str:
    """Return the tables, the warnings and the decision of `result`."""
    task = result.task
    lines = [task.title]
    if task.simulated:
        lines.append(SIMULATED_NOTICE)
    lines.append(format_row_accounting(task))
    for split in result.scored_splits:
        lines += ["", format_split_title(result, split), format_table(create_arm_table(result, split), 2)]
    lines.append("")
    lines += [f"{arm} is unavailable: {reason}." for arm, reason in result.unavailable.items()]
    lines += [*list_warnings(result), *list_control_findings(result), format_test_status(result)]
    return "\n".join([*lines, f"Decision: {format_verdict(result)}"])


def format_backtest(result: BacktestResult) -> str:
    """Return the tables and the warnings of `result`."""
    task = result.outcomes[0].task
    lines = [f"{task.title}: a backtest"]
    if task.simulated:
        lines.append(SIMULATED_NOTICE)
    for title, table in create_backtest_tables(result).items():
        lines += ["", title, format_table(table, 1)]
    return "\n".join([*lines, *list_backtest_warnings(result)])


def format_split_title(result: StudyResult, split: SplitResult) -> str:
    """Return the name of `split`, its label count, any censored share, and the unit of its errors."""
    unit_suffix = f", errors in {result.unit.name}" if result.unit.name else ""
    censored_share = float(np.isnan(result.task.target[split.rows]).mean())
    censored_suffix = f", {format_percentage(censored_share)} censored" if censored_share else ""
    return f"{split.name.capitalize()}: {len(split.rows):,} targets{censored_suffix}{unit_suffix}"


def format_row_accounting(task: Task) -> str:
    """Return how many rows of `task` are in each split, and how many were excluded for each reason."""
    masks = task.facts.get("masks")
    counts = {**(masks if isinstance(masks, Mapping) else {}), "targets_across_a_boundary": task.facts["straddling"]}
    split_sizes = ", ".join(f"{name} {count:,}" for name, count in splits.count_splits(task.split).items())
    exclusions = format_counts(counts) or "nothing"
    return f"{len(task.events):,} events give the targets: {split_sizes}. Also counted: {exclusions}."


def format_mean_error(result: StudyResult, split: SplitResult, arm: str) -> str:
    """Return the mean selection criterion of `arm` on `split`, with its unit."""
    return result.unit.format_quantity(split.compute_mean(arm, result.criterion))


def format_gain_interval(gain: Gain, unit: DisplayUnit) -> str:
    """Return the confidence interval of `gain`."""
    return f"95% interval {unit.format_value(gain.low)} to {unit.format_value(gain.high)}"


def format_seed_qualifier(result: StudyResult, arm: str) -> str:
    """Return the words " in every seed" if `arm` has several seeds."""
    return " in every seed" if len(result.validation.entries[arm]) > 1 else ""


def format_verdict(result: StudyResult) -> str:
    """Return the decision as a sentence, from validation results only."""
    decision = result.decision
    subject = f"On simulated data, {decision.selected}" if result.task.simulated else decision.selected
    selected_error = format_mean_error(result, result.validation, decision.selected)
    errors = f"validation {METRIC_NAMES[result.criterion]} {selected_error}"
    if decision.incumbent is None or decision.gain is None:
        return f"{subject} is the best arm that ran ({errors}); no challenger ran, so none is promoted."
    errors += f" against {format_mean_error(result, result.validation, decision.incumbent)} for {decision.incumbent}"
    if not decision.promoted:
        reasons = format_rejection(decision, result.unit)
        return f"{subject} is the best challenger ({errors}) but is not promoted: {reasons}."
    qualifier = format_seed_qualifier(result, decision.selected)
    gain = f"gain {result.unit.format_quantity(decision.gain.mean)}, {format_gain_interval(decision.gain, result.unit)}"
    return f"{subject} is promoted: it beats every baseline and the incumbent{qualifier}, with {errors} ({gain})."


def format_rejection(decision: Decision, unit: DisplayUnit) -> str:
    """Return the reasons why the selected arm is not promoted."""
    failures = [format_failure(comparison) for comparison in decision.comparisons if not comparison.passed]
    if failures or decision.least_gain is None:
        return "; ".join(failures)
    interval = format_gain_interval(decision.least_gain, unit)
    return f"its gain over {decision.least_gain.over} could be chance ({interval})"


def format_failure(comparison: Comparison) -> str:
    """Return the condition of `comparison` that does not hold."""
    condition = "in every seed" if comparison.on_average else "on average"
    return f"it does not beat {comparison.rival} on {METRIC_NAMES[comparison.metric]} {condition}"


def format_test_status(result: StudyResult) -> str:
    """Return the test errors, or the reason why the test split is sealed."""
    decision = result.decision
    is_rejected = decision.has_challenger and not decision.promoted
    if result.test is None:
        reason = "the gate failed" if result.is_test_requested or is_rejected else "it was not requested"
        return f"The test stays sealed, because {reason}."
    errors = ", ".join(f"{arm} {format_mean_error(result, result.test, arm)}" for arm in result.test.entries)
    suffix = f" It stays sealed for {decision.selected}, because the gate failed." if is_rejected else ""
    return f"Test {METRIC_NAMES[result.criterion]}: {errors}.{suffix}"


def list_control_findings(result: StudyResult) -> list[str]:
    """Return, for each arm that has controls, a sentence that says whether it beats them."""
    comparisons_by_arm = groupby(lambda comparison: comparison.arm, result.decision.controls)
    return [format_control_finding(result, arm, comparisons) for arm, comparisons in comparisons_by_arm.items()]


def format_control_finding(result: StudyResult, arm: str, comparisons: Sequence[Comparison]) -> str:
    """Return whether `arm` passes all of `comparisons` with its controls, or else which it fails."""
    failed_metrics = defaultdict(list)
    for comparison in comparisons:
        if not comparison.passed:
            failed_metrics[comparison.rival].append(METRIC_NAMES[comparison.metric])
    if failed_metrics:
        failures = ", ".join(f"{rival} ({', '.join(metrics)})" for rival, metrics in failed_metrics.items())
        return f"{arm} does not beat these controls in every seed: {failures}."
    metric_names = " and ".join(METRIC_NAMES[metric] for metric in result.task.selection_criteria.control_metrics)
    return f"{arm} beats each of its controls{format_seed_qualifier(result, arm)}, also on {metric_names}."


def list_warnings(result: StudyResult) -> list[str]:
    """Return each arm's training warnings, with the seeds that they apply to."""
    seeds_by_warning = defaultdict(list)
    for (arm, seed), run in result.runs.items():
        for warning in run.warnings:
            seeds_by_warning[arm, warning].append(str(seed))
    return [f"{arm} (seed {', '.join(seeds)}) {warning}." for (arm, warning), seeds in seeds_by_warning.items()]


def list_backtest_warnings(result: BacktestResult) -> list[str]:
    """Return the training warnings of every fold."""
    return [
        f"In fold {fold_index}, {warning}"
        for fold_index, fold_result in enumerate(result.outcomes)
        for warning in list_warnings(fold_result)
    ]
