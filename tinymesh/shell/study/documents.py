"""The content of `validation.json`, `test.json` and `backtest.json`. The keys are part of the file format."""

import json

from toolz import unique, valmap

from tinymesh.fold.common.json_types import Json
from tinymesh.fold.evaluation import splits
from tinymesh.fold.evaluation.class_metrics import ClassScores, SliceLoss
from tinymesh.fold.evaluation.metrics import Gain
from tinymesh.fold.evaluation.model_selection import Comparison, SeedResult
from tinymesh.fold.evaluation.numeric_metrics import Scores, SliceError
from tinymesh.shell.study.horizon_calibration import calibrate_by_horizon
from tinymesh.shell.study.protocol import FORMAT_VERSION
from tinymesh.shell.study.results import BacktestResult, SplitResult, StudyResult
from tinymesh.shell.study.text_report import format_verdict

SCORE_KEYS: frozendict[type, tuple[str, ...]] = frozendict(
    {
        Scores: (
            *("targets", "covered", "coverage", "mae", "rmse", "median_error", "p90_error", "macro_mae"),
            *("non_positive", "slices", "q50_mae", "band_coverage", "censored_share", "censored_mae", "log_likelihood"),
        ),
        ClassScores: (
            *("targets", "covered", "coverage", "log_loss", "accuracy", "macro_log_loss", "slices", "auc"),
            *("censored_share", "censored_log_loss", "log_likelihood"),
        ),
        SliceError: ("count", "mae", "band_coverage"),
        SliceLoss: ("count", "log_loss", "accuracy"),
    }
)
"""The stored keys of each record of scores. Metric names are public, so they are also the attribute names."""

METRICS = tuple(key for key in unique([*SCORE_KEYS[Scores], *SCORE_KEYS[ClassScores]]) if key != "slices")
CENSORED_METRICS = "censored_share", "censored_mae", "censored_log_loss", "log_likelihood"
AVERAGED_METRICS = (
    *("mae", "rmse", "median_error", "p90_error", "macro_mae", "coverage", "q50_mae", "band_coverage"),
    *("log_loss", "accuracy", "auc", "macro_log_loss"),
    *CENSORED_METRICS,
)


def encode_json(document: Json) -> bytes:
    """Return `document` as strict JSON, with null for each non-finite number."""
    finite_document = json.loads(json.dumps(document), parse_constant=lambda constant: None)
    return (json.dumps(finite_document, indent=1) + "\n").encode()


def serialize_backtest(result: BacktestResult) -> dict[str, Json]:
    """Return the content of `backtest.json`."""
    folds: list[Json] = [
        {
            "fold": fold_index,
            "boundaries": fold_result.task.boundaries,
            "splits": splits.count_splits(fold_result.task.split),
            **{split.name: serialize_split(fold_result, split) for split in fold_result.scored_splits},
        }
        for fold_index, fold_result in enumerate(result.outcomes)
    ]
    return {"format_version": FORMAT_VERSION, "simulated": result.outcomes[0].task.simulated, "folds": folds}


def serialize_split(result: StudyResult, split: SplitResult) -> dict[str, Json]:
    """Return the content of `validation.json` or `test.json`."""
    decision = result.decision
    labels = result.task.target[split.rows]
    document: dict[str, Json] = {
        "format_version": FORMAT_VERSION,
        "split": split.name,
        "simulated": result.task.simulated,
        "targets": len(labels),
        "zero_fraction": float((labels == 0).mean()),
        "decision": {
            "selected": decision.selected,
            "incumbent": decision.incumbent,
            "promoted": decision.promoted,
            "verdict": format_verdict(result),
        },
        "gain": serialize_gain(split.gain),
        "arms": {arm: serialize_arm(result, split, arm) for arm in split.entries},
    }
    if calibration := calibrate_by_horizon(result, split):
        document["calibration_by_horizon"] = [
            {"horizon": row.horizon, "count": row.count, "forecast": row.forecast, "observed": row.observed}
            for row in calibration
        ]
    if split is result.validation:
        document["unavailable"] = result.unavailable
        document["least_gain"] = serialize_gain(decision.least_gain)
        document["gate"] = [serialize_comparison(comparison) for comparison in decision.comparisons]
        document["controls"] = [serialize_comparison(comparison) for comparison in decision.controls]
    return document


def serialize_arm(result: StudyResult, split: SplitResult, arm: str) -> Json:
    """Return the role, the mean metrics and the results by seed of `arm`."""
    entries = split.entries[arm]
    metrics = [metric for metric in AVERAGED_METRICS if getattr(entries[0].scores, metric, None) is not None]
    return {
        "role": result.get_role(arm),
        "mean": {metric: split.compute_mean(arm, metric) for metric in metrics},
        "seeds": [serialize_seed(result, split, entry) for entry in entries],
    }


def serialize_seed(result: StudyResult, split: SplitResult, entry: SeedResult) -> Json:
    """Return the scores of `entry`, with the metadata of its baseline or, on validation, of its training run."""
    document: dict[str, Json] = {"seed": entry.seed, **serialize_scores(entry.scores)}
    document["slices"] = {name: valmap(serialize_scores, scores) for name, scores in entry.scores.slices.items()}
    if entry.seed is None:
        return {**document, **result.task.baseline_forecasts[entry.arm].metadata}
    if split is not result.validation:
        return document
    run = result.runs[entry.arm, entry.seed]
    return {**document, **run.metadata, "doubts": run.warnings, "curve": run.model.curve}


def serialize_scores(scores: object) -> dict[str, Json]:
    """Return the metrics of a record in `SCORE_KEYS`, without the censored ones that it lacks."""
    metrics = {key: getattr(scores, key) for key in SCORE_KEYS[type(scores)]}
    return {key: value for key, value in metrics.items() if value is not None or key not in CENSORED_METRICS}


def serialize_gain(gain: Gain | None) -> Json:
    """Return a `gain` or `least_gain` entry."""
    if gain is None:
        return None
    return {"over": gain.over, "criterion": gain.criterion, "mean": gain.mean, "low": gain.low, "high": gain.high}


def serialize_comparison(comparison: Comparison) -> Json:
    """Return one item of `gate` or `controls`."""
    return {
        "arm": comparison.arm,
        "rival": comparison.rival,
        "metric": comparison.metric,
        "targets": comparison.targets,
        "arm_mean": comparison.arm_mean,
        "rival_mean": comparison.rival_mean,
        "on_average": comparison.on_average,
        "every_seed": comparison.every_seed,
        "passed": comparison.passed,
    }
