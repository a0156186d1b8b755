"""The scores and files of a study with censored labels."""

import json

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.durations.conftest import DAY, SMALL_MODEL


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.fixture(scope="module")
def result(ticket_task, output_directory):
    return tinymesh.study(ticket_task, arms="actor/true", seeds=[0], out=output_directory, **SMALL_MODEL)


@pytest.fixture(scope="module")
def rows(result, output_directory):
    return pd.read_parquet(output_directory / "predictions.parquet").query("arm == 'actor/true'")


def test_censored_rows_have_a_censoring_time_instead_of_a_target(result, rows):
    assert (rows.target.isna() == rows.censored_at.notna()).all()
    assert result.score("actor/true", "censored_share") == pytest.approx(rows.target.isna().mean())
    assert result.score("actor/true") == pytest.approx((rows.prediction - rows.target).abs().mean())


def test_log_likelihood_matches_the_survival_curves(result, ticket_task):
    table = pd.DataFrame(ticket_task.table())
    forecast = result.model.predict(ticket_task)
    half_width = 1800
    duration = table.target.fillna(table.censored_at).to_numpy()
    before, after = (
        forecast.compute_survival(np.maximum(duration + offset, 0)) for offset in (-half_width, half_width)
    )
    likelihood = np.where(table.target.isna(), forecast.compute_survival(duration), (before - after) / (2 * half_width))
    expected = np.log(likelihood[table.split == "validation"]).mean()
    assert result.score("actor/true", "log_likelihood") == pytest.approx(expected, abs=0.01)


def test_forecasts_are_calibrated_at_each_horizon(result, output_directory):
    calibration = pd.DataFrame(json.loads((output_directory / "validation.json").read_text())["calibration_by_horizon"])
    assert len(calibration) >= 5
    assert calibration.observed.max() > 0.25
    np.testing.assert_allclose(calibration.forecast, calibration.observed, atol=0.05)


def test_reports_show_days_and_the_censored_share(result):
    assert "censored, errors in days" in str(result)
    assert f"{result.score('actor/true', 'censored_mae') / DAY:.3f} days" in str(result)
    assert "Calibration by horizon" in result.report()
