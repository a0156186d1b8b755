"""Arm selection, the sealed test split and the result files of a study."""

import json

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import FAST_TRAINING, OPTIONS, fill_censored
from tests.api.studies.helpers import list_entries, read_files
from tinymesh.fold import InputError

TRAINING_OPTIONS = "--seeds", "0,1", "--set", "steps=300", "--set", "batch=256"


def assert_predictions_match_results(directory):
    predictions = pd.read_parquet(directory / "predictions.parquet")
    protocol = json.loads((directory / "protocol.json").read_text())
    test_results = json.loads((directory / "test.json").read_text())
    assert list(predictions) == [
        *("split", "arm", "seed", "node", "cutoff", "target", "prediction", "q10", "q50", "q90"),
        *("censored_at", "event_probability"),
    ]
    assert set(test_results["arms"]) == {"actor/true", "topology/true"}
    assert set(predictions[predictions.split == "test"].arm) == set(test_results["arms"])
    assert set(predictions[predictions.seed.isna()].arm) == {"persistence", "temporal"}
    assert set(predictions[predictions.q10.notna()].arm) == {"actor/true", "topology/true"}
    test_rows = predictions.query("split == 'test' and arm == 'actor/true'")
    assert len(test_rows) == 2 * protocol["splits"]["test"]
    mae = (test_rows.prediction - test_rows.target).abs().mean()
    assert mae == pytest.approx(test_results["arms"]["actor/true"]["mean"]["mae"])


def test_sealed_study_scores_its_test_split_exactly_once(command, cli_error, csv, tmp_path):
    directory = tmp_path / "out"
    arguments = "study", csv, *OPTIONS, *TRAINING_OPTIONS, "--arms", "actor/true", "--out", directory
    status, stdout, _ = command(*arguments)
    assert status == 0
    assert "actor/true is promoted" in stdout.splitlines()[-1]
    expected_names = {"protocol.json", "validation.json", "model.safetensors", "predictions.parquet", "report.html"}
    assert list_entries(directory) == expected_names
    assert set(pd.read_parquet(directory / "predictions.parquet").split) == {"validation"}

    assert command(*arguments, "--test")[0] == 0
    assert_predictions_match_results(directory)

    files = read_files(directory)
    assert "already opened" in cli_error(*arguments, "--test")
    assert "already opened" in cli_error(*arguments)
    assert "different study (the protocols differ in seeds)" in cli_error(*arguments, "--seeds", "5")
    assert read_files(directory) == files
    assert list_entries(directory) == set(files)
    assert str(tmp_path).encode() not in files["protocol.json"]


def test_failed_gate_exits_with_zero_and_keeps_test_split_sealed(command, csv, tmp_path):
    options = "--arms", "memory/true", "--set", "steps=0", "--test", "--out", tmp_path / "out"
    status, stdout, _ = command("study", csv, *OPTIONS, *options)
    assert status == 0
    assert "not promoted" in stdout
    assert "stays sealed, because the gate failed" in stdout
    assert not (tmp_path / "out/test.json").exists()


def test_best_baseline_is_tested_without_a_challenger(task):
    outcome = tinymesh.study(task, arms=["persistence", "temporal"], test=True).outcome
    assert list(outcome.validation.entries) == ["persistence", "temporal"]
    assert list(outcome.test.entries) == ["temporal"]


def test_user_predictions_compete_as_a_challenger(task):
    result = tinymesh.study(
        task.with_arm("oracle", fill_censored(task) + 2), arms="temporal", seeds=[0], test=True, **FAST_TRAINING
    )
    assert result.selected == "user/oracle"
    assert result.promoted
    assert result.score("user/oracle", split="test") == 2


def test_user_baseline_can_block_promotion(task):
    result = tinymesh.study(
        task.with_arm("oracle", fill_censored(task), baseline=True), arms="actor/true", seeds=[0], **FAST_TRAINING
    )
    comparisons = result.outcome.decision.comparisons
    assert [comparison.rival for comparison in comparisons if not comparison.passed] == ["oracle"]


def test_user_predictions_of_wrong_length_are_rejected(task):
    with pytest.raises(InputError, match="one prediction for each"):
        task.with_arm("short", [1.0])


def test_user_predictions_with_nan_are_rejected(task):
    with pytest.raises(InputError, match="finite"):
        task.with_arm("partial", np.where(task.target > 400, np.nan, task.target))
